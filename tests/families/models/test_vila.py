"""NVILA-Lite's tiles, frames and line ends. tests/recorded/vila.json says where the expected values come from."""

import shutil

import numpy as np
import pytest
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import ImageProbe, Size, VideoProbe
from mirada.families.vila.layout import VilaLayout
from mirada.media.dummy import dummy_image, dummy_video
from mirada.prompt.inputs import Chat
from mirada.verify.cases import ask
from mirada.verify.run import verify
from tests import tiny
from tests.recorded import assert_as_recorded, recorded, scores
from tests.samples.listings import PUBLISHED, needs_published
from tests.support.prompting import builder, tiny_folder, with_video

RECORDED = recorded("vila")
PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)
WIDE = dummy_image(Size(128, 64))
FULL_TILE = {"vision_config": {"image_size": 448, "patch_size": 14}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("vila", tmp_path_factory)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32", device="cpu", threads=1, max_num_batched_tokens=37) as llm:
        yield llm


def with_images(images, text="<image>", **options):
    return {"prompt": text, "multi_modal_data": {"image": images}, "mm_processor_kwargs": options}


def normalised(tiles):
    return ((np.stack(tiles) / 255 - [0.4, 0.5, 0.6]) / [0.3, 0.25, 0.2]).transpose(0, 3, 1, 2)


def test_only_the_second_line_end_merges_with_text_in_chunks(llm):
    assert_as_recorded(llm, ask(dummy_image(Size(50, 47)), "\nAnd this one?"), RECORDED["line ends"])


@pytest.mark.parametrize("published", [False, pytest.param(True, marks=needs_published)])
def test_tiles_equal_the_reference(published, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    if published:
        shutil.copy(PUBLISHED / "NVILA" / "preprocessor_config.json", tmp_path)
    layout = VilaLayout(Checkpoint(str(tmp_path), overrides=FULL_TILE))
    for width, height, columns, rows, units in RECORDED["tiles"]:
        plan = layout.plan_image(ImageProbe(Size(width, height)), layout.default_options)
        assert (plan.size, plan.units, plan.tokens) == ((448 * columns, 448 * rows), units, 121 * units)


@pytest.mark.parametrize(("count", "indices"), RECORDED["frames"])
def test_frames_equal_the_reference(count, indices, folder):
    options, probe = builder(folder).options, VideoProbe(Size(9, 9), np.arange(count) / 4, count / 4)
    assert options.layout.plan_video(probe, options.processor).timestamps == tuple(np.divide(indices, 4))


def test_options_and_other_images_decide_the_tiles(folder):
    def units(*parts, **options):
        chat = Chat(messages=ask(*parts).messages, mm_processor_kwargs=options)
        return [item["units"] for item in builder(folder).plan(chat)["media"]]

    assert units(WIDE) == [3]
    assert units(WIDE, WIDE) == [1, 1]
    assert units(WIDE, WIDE, max_tiles=2) == [3, 3]
    assert units({"type": "image", "image": WIDE, "detail": "low"}) == [1]
    assert units(dummy_image(Size(256, 192)), max_media_tokens=7 * 121) == [7]
    assert units({"type": "video", "video": dummy_video(Size(9, 9), 9, 1)}, max_media_tokens=400) == [3]
    with pytest.raises(RequestError, match="max_tiles"):
        units(WIDE, max_tiles=10**6)


@pytest.mark.parametrize("count", [1, 2])
def test_token_ids_are_taken_bare_or_expanded(count, folder):
    prompts, request = builder(folder), with_images([WIDE] * count, "<image>a" * count)
    expanded = prompts.build(request).token_ids
    for ids in (expanded, prompts.tokenizer.encode(request["prompt"])):
        assert prompts.build({**request, "prompt": None, "prompt_token_ids": ids}).token_ids == expanded


def test_processed_pixels_equal_raw_media(llm):
    left, right, whole = WIDE[:, :64], WIDE[:, 64:], Image.fromarray(WIDE).resize((64, 64))
    pairs = [
        (with_images(WIDE), with_images({"pixel_values": normalised([left, right, whole])})),
        (with_images(left), with_images({"pixel_values": normalised([left])})),
        (
            with_images([left, right], "<image><image>"),
            with_images({"pixel_values": normalised([left, right]), "num_patches": [1, 1]}, "<image><image>"),
        ),
        (
            with_video((np.stack([left, right]), {"fps": 1}), "<vila/video>"),
            with_video({"pixel_values_videos": normalised([left, right])}, "<vila/video>"),
        ),
    ]
    for raw, processed in pairs:
        assert scores(llm, processed) == pytest.approx(scores(llm, raw), abs=1e-4)
    with pytest.raises(RequestError, match="num_patches must be"):
        llm.generate(with_images({"image_embeds": np.ones((242, 64)), "num_patches": [1]}))


def test_a_cached_prefix_gives_the_same_answer(llm):
    prompt = with_images(WIDE, "Again: <image>")
    whole = scores(llm, prompt)
    assert scores(llm, prompt) == pytest.approx(whole, abs=1e-4)
    assert llm.generate(prompt, PARAMS)[0].num_cached_tokens > 300


def test_verify_says_that_there_is_no_reference_before_it_needs_weights(folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    with pytest.raises(CheckpointError, match="has no NVILALiteForConditionalGeneration to compare with"):
        verify(str(tmp_path))


def test_a_tower_saved_without_vision_model_in_its_names_loads_alike(llm, tmp_path):
    def rename(weights):
        for name in list(weights):
            weights[name.replace("vision_model.", "")] = weights.pop(name)

    with LLM(tiny.build("vila", tmp_path, edit=rename), dtype="float32", device="cpu", threads=1) as other:
        assert scores(other, with_images(WIDE)) == pytest.approx(scores(llm, with_images(WIDE)), abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"architectures": ["NVILAForConditionalGeneration"]}, r"architecture \['NVILAForConditionalGeneration"),
        ({"architectures": ["LlavaLlamaModel"]}, r"architecture \['LlavaLlamaModel"),
        ({"text_config": {"model_type": "llama"}}, "model_type must be qwen2"),
        (FULL_TILE, "size.height must be the tower's 448"),
    ],
)
def test_another_variant_is_refused_by_name(overrides, named, folder):
    with pytest.raises(CheckpointError, match=named):
        LLM(folder, hf_overrides=overrides)
