"""`mirada verify` passes a sound engine, and names what is wrong with a broken one."""

import dataclasses
import functools
import gc
import re
import sys

import av
import pytest

from mirada.checkpoint.formats.codes import Fp8
from mirada.cli.main import run
from mirada.core.media import Size
from mirada.fallback.model import FallbackModel
from mirada.families.qwen2_5_vl.layout import Qwen25VlLayout
from mirada.families.qwen2_vl.layout import Qwen2VlLayout
from mirada.families.qwen3_vl.layout import Qwen3VlLayout
from mirada.families.smolvlm.layout import SmolVlmLayout
from mirada.layers.decoder import Decoder
from mirada.media.dummy import dummy_video
from mirada.prompt.media.stages.readers import AudioReader
from mirada.verify import run as verifier
from tests import tiny
from tests.samples.recordings import tones, wav
from tests.support.driving import noise
from tests.tiny import generic

PROMPTS = ["text", "image", "two images", "video", "image and video"]
WITH_VIDEO = PROMPTS[3:]

pytestmark = pytest.mark.filterwarnings("ignore:Passing `min_pixels`:FutureWarning")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @functools.cache
    def build(name, variant=None):
        return tiny.build(name, tmp_path_factory.mktemp(name), **tiny.RECIPES[name].variants.get(variant, {}))

    return build


@pytest.fixture
def verify(capsys):
    """Gives the exit status, the table by prompt and heading, and all that was written."""

    def verify(*arguments):
        capsys.readouterr()
        status = run(["verify", *map(str, arguments), "--device", "cpu"])
        out, err = capsys.readouterr()
        headings, *rows = (re.split(r"  +", line) for line in out.partition("\n\n")[0].split("\n"))
        return status, {row[0]: dict(zip(headings, row, strict=True)) for row in rows}, out + err

    return verify


def having(table, heading, value):
    return [prompt for prompt, row in table.items() if row[heading] == value]


def alter(monkeypatch, owner, name, change):
    """Passes the function's results through `change`."""
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: change(function(*arguments)))


@pytest.mark.parametrize(
    ("name", "variant", "prompts", "note"),
    [
        ("qwen2", None, ["text"], "at most 0.001"),
        ("smolvlm", None, PROMPTS, "timed images"),
        ("qwen2_5_vl", "fp8", PROMPTS, "dequantised"),
        ("qwen3_moe", "fp8", ["text"], "dequantised"),
        ("qwen3_vl", "fp8-tied-with-a-head", PROMPTS, "Not compared: how files are decoded"),
        ("qwen3_vl_moe", "fp8-published", PROMPTS, "dequantised"),
        ("qwen3_5", "fp8", PROMPTS, "dequantised"),
    ],
)
def test_a_sound_model_passes(name, variant, prompts, note, built, verify):
    status, table, text = verify(built(name, variant))
    assert status == 0, text
    assert list(table) == having(table, "result", "ok") == having(table, "positions", "equal") == prompts
    assert note in text


def test_wrong_ids_fail(built, verify, monkeypatch):
    alter(monkeypatch, Qwen3VlLayout, "expand", lambda text: text.replace("0.3 seconds", "0.4 seconds"))
    status, table, text = verify(built("qwen3_vl"))
    assert status == 1
    assert having(table, "ids", "differ") == having(table, "result", "MISMATCH") == WITH_VIDEO
    assert having(table, "logprobs", "not compared") == WITH_VIDEO
    assert "Mismatch in video, ids: token" in text


def test_wrong_positions_fail_whatever_the_tolerance(built, verify, monkeypatch):
    alter(monkeypatch, Qwen25VlLayout, "temporal_factor", lambda factor: factor / 2)
    status, table, _ = verify(built("qwen2_5_vl"), "--tolerance", 1000)
    assert status == 1
    assert having(table, "positions", "differ") == having(table, "result", "MISMATCH") == WITH_VIDEO


def test_wrong_positions_of_decoded_tokens_fail(built, verify, monkeypatch):
    alter(monkeypatch, Qwen2VlLayout, "positions", lambda positions: dataclasses.replace(positions, offset=0))
    status, table, text = verify(built("qwen2_vl"))
    assert status == 1
    assert having(table, "positions", "differ") == PROMPTS[1:]
    assert f"image, positions: token {table['image']['tokens']} is at" in text


def test_wrong_weights_fail(built, verify, monkeypatch):
    alter(monkeypatch, Fp8, "row_scales", lambda scales: scales * 1.01)
    status, table, _ = verify(built("qwen2_5_vl", "fp8"))
    assert status == 1
    assert having(table, "result", "MISMATCH") == having(table, "positions", "equal") == PROMPTS


def test_a_wrong_frame_size_fails(built, verify, monkeypatch):
    alter(monkeypatch, Qwen2VlLayout, "plan_video", lambda plan: dataclasses.replace(plan, size=Size(*plan.size[::-1])))
    status, table, _ = verify(built("qwen2_vl"))
    assert status == 1
    assert having(table, "resizing", "differs") == having(table, "result", "MISMATCH") == WITH_VIDEO


def test_what_cannot_be_compared_is_not_called_ok(built, verify, monkeypatch):
    monkeypatch.setattr(SmolVlmLayout, "video_as_images", None)
    status, table, _ = verify(built("smolvlm"), "--limit-mm-per-prompt", '{"image": 1}')
    assert status == 0
    assert having(table, "result", "not compared") == PROMPTS[2:]


@pytest.mark.parametrize(
    ("name", "options"),
    [("smolvlm", '{"do_image_splitting": false, "fps": 9}'), ("qwen2_5_vl", '{"max_pixels": 5000, "num_frames": 2}')],
)
def test_processor_options_reach_both_sides(name, options, built, verify):
    _, before, _ = verify(built(name))
    status, after, text = verify(built(name), "--mm-processor-kwargs", options)
    assert status == 0, text
    assert int(after["image"]["tokens"]) < int(before["image"]["tokens"])


def test_an_option_that_the_reference_lacks_for_videos_is_no_mismatch(built, verify):
    status, _, text = verify(built("qwen3_vl"), "--mm-processor-kwargs", '{"min_pixels": 4096, "max_pixels": 9000}')
    assert status == 0, text
    assert "Not compared: the size of video frames" in text


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("frames", [5, 20])
def test_the_users_files_are_used(name, frames, built, verify, tmp_path):
    noise(0, 900, 700).save(tmp_path / "picture.png")
    with av.open(tmp_path / "clip.mp4", "w") as file:
        stream = file.add_stream("mpeg4", rate=7, width=320, height=240)
        for frame in dummy_video(Size(320, 240), frames, 7)[0]:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        file.mux(stream.encode())
    _, before, _ = verify(built(name))
    status, after, text = verify(built(name), tmp_path / "clip.mp4", tmp_path / "picture.png")
    assert status == 0, text
    assert [prompt for prompt in PROMPTS if after[prompt]["tokens"] != before[prompt]["tokens"]] == PROMPTS[1:]


def test_the_users_recording_is_used_and_wrong_samples_fail(built, verify, monkeypatch, tmp_path):
    (tmp_path / "speech").write_bytes(wav(tones(2, 8000), 8000))
    small = "--limit-mm-per-prompt", '{"image": 0, "video": 0}'
    status, table, text = verify(built("qwen3_omni"), tmp_path / "speech", *small)
    assert status == 0, text
    assert having(table, "result", "ok") == ["text", "audio"]
    alter(monkeypatch, AudioReader, "samples", lambda samples: samples[::-1])
    status, wrong, _ = verify(built("qwen3_omni"), *small)
    assert (status, having(wrong, "result", "MISMATCH")) == (1, ["audio"])
    assert int(wrong["audio"]["tokens"]) > int(table["audio"]["tokens"])


def test_the_engine_is_freed_before_the_reference_loads(built, verify, monkeypatch):
    def decoders():
        return sum(type(thing) is Decoder for thing in gc.get_objects())

    gc.collect()
    before, alive, load = decoders(), [], verifier.Reference
    monkeypatch.setattr(verifier, "Reference", lambda checkpoint: alive.append(decoders()) or load(checkpoint))
    assert verify(built("qwen3_vl"))[0] == 0
    assert alive == [before]


def test_refusals_name_their_cause(built, verify, monkeypatch, tmp_path):
    def refusal(*arguments):
        status, table, text = verify(*arguments)
        assert (status, table) == (1, {})
        return text

    noise(0).save(picture := tmp_path / "picture.png")
    assert "takes no image" in refusal(built("qwen2"), picture)
    assert "at most two pictures" in refusal(built("qwen2_vl"), *[picture] * 3)
    assert "absent.png" in refusal(built("qwen2_vl"), tmp_path / "absent.png")
    assert "tolerance must be" in refusal(built("qwen2"), "--tolerance", 0)
    monkeypatch.setattr(verifier, "total_memory", lambda: 1000)
    assert "the reference needs" in refusal(built("qwen2"))
    monkeypatch.setitem(sys.modules, "torchvision", None)
    assert "needs the verify extra: pip install num2words protobuf" in refusal(built("qwen2"))


@pytest.mark.parametrize(
    ("model_type", "path"), [("llava", "by Mirada's decoder"), ("lfm2_vl", "by transformers' language model")]
)
def test_a_model_without_a_native_family(model_type, path, tmp_path, verify, monkeypatch):
    folder = generic.build(model_type, tmp_path)
    status, table, text = verify(folder)
    assert status == 0, text
    assert having(table, "result", "ok") == PROMPTS[:3]
    assert path in text

    alter(monkeypatch, FallbackModel, "_encode_prompt", lambda parts: [rows.roll(1, dims=0) for rows in parts])
    status, table, text = verify(folder)
    assert status == 1
    assert having(table, "result", "MISMATCH") == ["image", "two images"]


def test_a_prompt_that_the_fallback_refuses_is_named(tmp_path, verify):
    """This model has no chat template either, and takes one picture."""
    status, table, text = verify(generic.build("git", tmp_path))
    assert status == 0, text
    assert having(table, "result", "ok") == ["text", "image"]
    assert "Not compared: two images, which Mirada refuses" in text


def test_a_native_family_can_be_verified_through_transformers(built, verify):
    status, table, text = verify(built("qwen2"), "--model-impl", "transformers")
    assert status == 0, text
    assert having(table, "result", "ok") == ["text"]
    assert "The text was computed by" in text
