"""Keye-VL-1.5's slow and fast frames. tests/recorded/keye.json says where the expected values come from."""

import re
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import ImageProbe, Size
from mirada.families.keye.inputs import IsFast
from mirada.media.dummy import dummy_image
from mirada.prompt.frontend import Frontend
from mirada.verify.cases import VideoClip, ask
from tests import tiny
from tests.media.video.test_video_damage import INTRA, wiped
from tests.recorded import assert_as_recorded, recorded, scores
from tests.samples import clips
from tests.support.prompting import IMAGE, VIDEO, builder, tiny_folder, with_video

RECORDED = recorded("keye")
PARAMS = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True)


def scenes(size, count, seed=0):
    """Between black bars, a block of another colour grows over the picture by steps. Now and then there is a cut."""
    random, frames = np.random.default_rng(seed), np.zeros((count, size.height, size.width, 3), np.uint8)
    bar, covered, scene = size.height // 4, 0, 0
    for frame in frames:
        covered, scene = (0, scene + 1) if random.random() < 0.15 else (covered + size.width // 25, scene)
        frame[bar:-bar] = dummy_image(size, scene)[bar:-bar] // (1 + 7 * (scene % 2))
        frame[bar:-bar, :covered] = (200, 199, 200) if scene % 2 else (20, 0, 0)
    return frames


def clip(size, count, rate):
    return VideoClip(
        scenes(size, count), {"fps": rate, "total_num_frames": count, "frames_indices": list(range(count))}
    )


SIZE = Size(400, 260)
CASES = {"slow and fast": ask(dummy_image(Size(70, 60)), "and", clip(SIZE, 6, 1.5), "What changes?")}
CLIPS = {
    "sampled": (SIZE, 50, 5, {}),
    "nine of ten": (Size(268, 202), 26, 2, {}),
    "strict": (SIZE, 12, 20, {"fps": 20, "min_frame_similarity": 0.99}),
    "within a total": (Size(640, 360), 10, 2, {"video_total_pixels": 700_000}),
    "capped by a total": (SIZE, 20, 2, {"video_total_pixels": 200_000}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("keye", tmp_path_factory)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, dtype="float32", device="cpu", threads=1, max_num_batched_tokens=37) as llm:
        yield llm


@pytest.fixture
def comparisons(monkeypatch):
    """Gets an entry each time that frames are decoded in order to be compared."""
    seen, compare = [], IsFast.__call__
    monkeypatch.setattr(IsFast, "__call__", lambda self, frames: seen.append(self) or compare(self, frames))
    return seen


def patches(pixels):
    """As the processor gives them for [height, width, 3]: normalised, row by row."""
    values = torch.tensor((pixels / 255 - [0.4, 0.5, 0.6]) / 0.3).float()
    return values.unfold(0, 14, 14).unfold(1, 14, 14).flatten(0, 1)


def test_frames_of_two_sizes_equal_the_reference_in_chunks(llm):
    assert_as_recorded(llm, CASES["slow and fast"], RECORDED["slow and fast"])


@pytest.mark.parametrize("name", CLIPS)
def test_frames_types_and_sizes_equal_the_reference(name, folder):
    (size, count, rate, options), expected = CLIPS[name], RECORDED[name]
    prompts, request = builder(folder), with_video(clip(size, count, rate), do_sample_frames=True, **options)
    prompt = prompts.build(request)
    frames = re.findall(r"<\|frame\|>([\d.]+)(<\|fast_start)?", prompts.tokenizer.decode(prompt.token_ids))
    assert " ".join(time for time, _ in frames) == expected["times"]
    assert "".join("SF"[bool(fast)] for _, fast in frames) == expected["types"]
    sizes = [list(placement.unit.data.shape[2:0:-1]) for placement in prompt.placements]
    assert sizes == [expected["sizes"][kind == "F"] for kind in expected["types"]]
    assert prompts.plan(request)["prompt_tokens"] == len(prompt.token_ids)
    as_ids = {**request, "prompt": None, "prompt_token_ids": prompt.token_ids}
    assert prompts.build(as_ids).token_ids == prompt.token_ids


@pytest.mark.parametrize("sides", RECORDED["image sizes"])
def test_image_sizes_equal_the_reference(sides, folder):
    options = builder(folder).options
    assert list(options.layout.plan_image(ImageProbe(Size(*sides[:2])), options.processor).size) == sides[2:]


def test_an_image_is_resized_bilinearly_where_the_processor_names_no_filter(folder, tmp_path):
    copy, image = shutil.copytree(folder, tmp_path / "copy"), dummy_image(Size(90, 50))
    tiny.edit_json(copy / "preprocessor_config.json", lambda processor: processor.pop("resample"))
    [placement] = builder(copy).build({"prompt": IMAGE, "multi_modal_data": {"image": image}}).placements
    assert np.array_equal(placement.unit.data[0], Image.fromarray(image).resize((84, 56), Image.Resampling.BILINEAR))


def test_black_frames_are_fast_and_a_similarity_above_one_looks_at_none(folder, comparisons):
    black = np.zeros((3, 60, 60, 3), np.uint8), {"fps": 1}
    assert builder(folder).build(with_video(black, min_frame_similarity=2)).media[0].fast == (False,) * 3
    assert not comparisons
    assert builder(folder).build(with_video(black)).media[0].fast == (False, True, True)
    assert len(comparisons) == 1


def test_a_known_file_is_compared_once_for_each_similarity(llm, comparisons):
    data = clips.clip(12, 2)
    plans = [llm.plan(with_video(data, min_frame_similarity=least)) for least in (0, 1, 0, 1)]
    assert len(comparisons) == 2
    assert plans[:2] == plans[2:]
    assert plans[0] != plans[1]


def test_damage_that_the_comparison_meets_is_in_the_plan(folder):
    request = with_video(wiped(clips.clip(20, 2, options=INTRA), {7}))
    [planned], prompt = builder(folder).plan(request)["media"], builder(folder).build(request)
    assert planned == prompt.media[0].report()
    assert planned["warnings"]
    assert 3.5 not in planned["timestamps"]


@pytest.mark.parametrize("budget", [1, 30, 200, 700])
def test_a_budget_is_kept_with_few_comparisons(budget, folder, comparisons):
    [plan] = builder(folder).build(with_video(clip(SIZE, 16, 2), max_media_tokens=budget)).media
    assert 0.7 * budget < plan.tokens <= budget
    assert len(comparisons) <= 5


@pytest.mark.parametrize("rate", [0.4, 0.99])
def test_pruning_takes_frames_of_two_sizes(rate, folder):
    prompts, request = Frontend(str(folder), Settings(video_pruning_rate=rate)).prompts, with_video(clip(SIZE, 6, 2))
    prompt = prompts.build(request)
    slow, fast = 14 * 9, 8 * 5
    whole = 3 * slow + 3 * fast
    assert sum(placement.length for placement in prompt.placements) == max(whole - int(rate * whole), slow)
    assert prompts.plan(request)["prompt_tokens"] == len(prompt.token_ids)


def test_processed_pixels_equal_raw_media(llm):
    video, image = clip(SIZE, 4, 2), dummy_image(Size(84, 56))
    sizes = [(392, 252), (224, 140), (392, 252), (392, 252)]
    frames = [Image.fromarray(frame).resize(size, 2) for frame, size in zip(video.frames, sizes, strict=True)]
    processed = {
        "image": {"pixel_values": patches(image), "image_grid_thw": [[1, 4, 6]]},
        "video": {
            "pixel_values_videos": torch.cat([patches(np.asarray(frame)) for frame in frames]),
            "video_grid_thw": [[1, 18, 28], [1, 10, 16], [2, 18, 28]],
            "num_frames": [4],
            "frame_types": [0, 1, 0, 0],
            "timestamps": [0, 0.5, 1, 1.5],
        },
    }
    raw, given = (
        {"prompt": VIDEO + IMAGE, "multi_modal_data": x} for x in ({"image": image, "video": video}, processed)
    )
    assert scores(llm, given) == pytest.approx(scores(llm, raw), abs=1e-4)


def test_a_cached_prefix_gives_the_same_answer(llm):
    prompt = with_video(clip(SIZE, 3, 1), VIDEO + "Again?")
    whole = scores(llm, prompt)
    assert scores(llm, prompt) == pytest.approx(whole, abs=1e-4)
    assert llm.generate(prompt, PARAMS)[0].num_cached_tokens > 200


EMBEDDED = {
    "video_embeds": np.arange(9 * 64, dtype=np.float32).reshape(9, 64),
    "video_grid_thw": [[1, 4, 4], [1, 2, 2], [1, 4, 4]],
    "frame_types": [0, 1, 0],
    "timestamps": [0, 1, 2],
}


def test_embeddings_are_shared_out_among_videos_and_frames(folder):
    prompt = builder(folder).build(
        {"prompt": VIDEO * 2, "multi_modal_data": {"video": EMBEDDED | {"num_frames": [2, 1]}}}
    )
    assert [plan.fast for plan in prompt.media] == [(False, True), (False,)]
    assert [placement.unit.encoded.embeddings[0, 0] for placement in prompt.placements] == [0, 4 * 64, 5 * 64]


@pytest.mark.parametrize(
    "change",
    [
        {"frame_types": None},
        {"frame_types": [0, 2, 0]},
        {"timestamps": None},
        {"timestamps": [0, 2, 1]},
        {"num_frames": [2, 2]},
    ],
)
def test_a_processed_video_that_does_not_add_up_is_refused(change, folder):
    with pytest.raises(RequestError, match=min(change)):
        builder(folder).build({"prompt": VIDEO, "multi_modal_data": {"video": EMBEDDED | change}})


@pytest.mark.parametrize("option", [{"min_frame_similarity": "high"}, {"video_total_pixels": 0}, {"fast_width": 28}])
def test_a_bad_option_is_refused(option, folder):
    with pytest.raises(RequestError, match=min(option)):
        builder(folder).plan(with_video(clip(SIZE, 2, 2), **option))


def test_a_nested_config_and_the_names_of_the_transformers_branch_load_alike(llm, tmp_path):
    def rename(weights):
        for name in list(weights):
            new = re.sub("^model", "model.language_model", name)
            new = re.sub("^visual", "model.visual", new).replace("mlp_AR", "model.mm_projector")
            weights[new] = weights.pop(name)

    def nest(config):
        config["text_config"] = {key: config.pop(key) for key in config.keys() - {"architectures", "vision_config"}}

    tiny.edit_json(tiny.build("keye", tmp_path, edit=rename) / "config.json", nest)
    prompt = {"prompt": IMAGE, "multi_modal_data": {"image": dummy_image(Size(84, 56))}}
    with LLM(tmp_path, dtype="float32", device="cpu", threads=1) as other:
        assert scores(other, prompt) == pytest.approx(scores(llm, prompt), abs=1e-4)


def test_the_preview_is_refused_by_name(folder):
    with pytest.raises(CheckpointError, match=r"unsupported architecture \['KeyeForConditionalGeneration'"):
        LLM(folder, hf_overrides={"architectures": ["KeyeForConditionalGeneration"]})
