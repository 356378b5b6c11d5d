"""Which frames a model sees, at what size and under which labels."""

import random
import re
import shutil
from fractions import Fraction

import numpy as np
import pytest
from PIL import Image
from transformers.video_utils import VideoMetadata

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError
from mirada.core.media import Size, VideoProbe
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.media.video.test_video_damage import INTRA, wiped
from tests.samples.clips import clip, number_of, numbered
from tests.support.driving import noise, with_images
from tests.support.prompting import (
    IMAGE,
    QWEN,
    VIDEO,
    builder,
    frames,
    grid,
    processor,
    reference_video,
    tiny_folder,
    with_video,
)

ONE = SamplingParams(max_tokens=1, temperature=0, logprobs=0)
RATES = [1, 2, 5, Fraction(25, 2), 24, 25, Fraction(30000, 1001), 30, 60, Fraction(2, 3)]


@pytest.fixture(params=QWEN)
def qwen(request, tmp_path_factory):
    return tiny_folder(request.param, tmp_path_factory)


@pytest.fixture
def qwen3(tmp_path_factory):
    return tiny_folder("qwen3_vl", tmp_path_factory)


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    with LLM(tiny_folder("qwen2_5_vl", tmp_path_factory)) as engine:
        yield engine


def seen(prompt):
    """The number of each frame in the prompt's units."""
    return [number_of(Image.fromarray(frame)) for placed in prompt.placements for frame in placed.unit.data]


def labels(folder, prompt):
    text = processor(folder).tokenizer.decode(prompt.token_ids)
    return re.findall(r"<([\d.]+) seconds>", text) or re.findall(r"\nFrame from (\d+:\d+):", text)


def draw_options(draw, total):
    sampling = [
        {},
        {"fps": draw.choice([0.5, 1, 3, 7.5, 100])},
        {"fps": draw.choice([2, 10]), "max_frames": draw.randint(2, 15)},
        {"num_frames": draw.randint(2, min(total // 2 * 2, 40))},
        {"do_sample_frames": False},
    ]
    least, most = draw.randint(1000, 6000), int(6000 * 200 ** draw.random())
    sizes = [{}, {"size": {"shortest_edge": least, "longest_edge": most}}, {"min_pixels": least, "max_pixels": most}]
    return draw.choice(sampling) | draw.choice(sizes)


def as_the_reference_takes(options, folder, count, monkeypatch):
    """Qwen3-VL's reads its frame limit from itself, and knows pixel bounds only as a size for all frames."""
    options = {"do_sample_frames": True, "fps": None if "num_frames" in options else 2, **options}
    monkeypatch.setattr(processor(folder).video_processor, "max_frames", options.pop("max_frames", 768))
    if "max_pixels" in options:
        least, most = options.pop("min_pixels"), options.pop("max_pixels")
        if "qwen3" in folder.name:
            total = processor(folder).video_processor.size.longest_edge
            least, most = least * count, min(most * count, total)
        options["size"] = {"shortest_edge": least, "longest_edge": most}
    return options


def test_frames_sizes_and_ids_equal_the_references(qwen, monkeypatch):
    draw, patch = random.Random(str(processor(qwen).__class__)), processor(qwen).video_processor.patch_size
    for case in range(40):
        total, rate = int(2 * 60 ** draw.random()), draw.choice(RATES)
        pixels, options = frames(total, (2 * draw.randint(8, 70), 2 * draw.randint(8, 50))), draw_options(draw, total)
        given = (pixels, {"fps": float(rate), "do_sample_frames": True})
        video = given if case % 2 else clip(list(map(Image.fromarray, pixels)), rate)
        prompt, where = builder(qwen).build(with_video(video, f"a{VIDEO}b", **options)), (case, total, rate, options)
        taken = as_the_reference_takes(options, qwen, len(seen(prompt)), monkeypatch)
        expected = processor(qwen)(text=[f"a{VIDEO}b"], **reference_video(pixels, float(rate), **taken))
        indices = [int(index) for index in expected["video_metadata"][0].frames_indices]
        assert seen(prompt) == indices + indices[-1:] * (len(indices) % 2), where
        assert grid(prompt.media[0], patch) == expected["video_grid_thw"][0].tolist(), where
        assert prompt.token_ids == list(expected["input_ids"][0]), where
        if "second_per_grid_ts" in expected:
            assert prompt.media[0].temporal_factor == 2 * np.float32(expected["second_per_grid_ts"][0]), where


def test_long_clips_are_sampled_as_by_the_reference(qwen):
    """Up to 16,384 frames. Past that, Qwen2-VL's float32 steps can round up to the next frame, and ours do not."""
    draw, layout = random.Random(0), builder(qwen).layout
    for _ in range(300):
        total, rate, fps = round(2 ** draw.uniform(7, 14)), float(draw.choice(RATES)), draw.choice([0.5, 1, 2, 3])
        expected = processor(qwen).video_processor.sample_frames(VideoMetadata(total, rate), fps=fps)
        expected = [int(index) for index in expected if index < total]  # its float steps may take one too many
        probe = VideoProbe(Size(64, 48), np.arange(total) / rate, total / rate)
        plan = layout.plan_video(probe, layout.override(layout.default_options, {"fps": fps}))
        assert [round(time * rate) for time in plan.timestamps[: len(expected)]] == expected, (total, rate, fps)
        assert plan.units == (len(expected) + 1) // 2


def planned(folder, size, seconds, **options):
    """For a clip at 30 frames a second."""
    layout = builder(folder).layout
    probe = VideoProbe(Size(*size), np.arange(round(30 * seconds)) / 30, seconds)
    return layout.plan_video(probe, layout.override(layout.default_options, options))


@pytest.mark.parametrize(
    ("name", "most"), [("smolvlm", 64), ("qwen2_vl", 768), ("qwen3_vl", 768), ("glm4v", 1200), ("qwen2_5_omni", 768)]
)
def test_a_cap_that_overrides_fps_gives_a_warning(name, most, tmp_path_factory):
    folder = tiny_folder(name, tmp_path_factory)
    capped = planned(folder, (64, 48), most / 2, fps=4)
    assert len(capped.timestamps) == most
    assert [f"fps is 4, but a cap on frames leaves {most}, or 2 a second" in text for text in capped.warnings] == [True]
    for seconds, options, count in [
        (most / 2, {"fps": 4, "max_frames": 2 * most}, 2 * most),
        (most / 4, {"fps": 4}, most),
        (1, {"fps": 100}, 30),
        (most, {"max_frames": 8}, 8),
    ]:
        plan = planned(folder, (64, 48), seconds, **options)
        assert (len(plan.timestamps), plan.warnings) == (count, ())


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl"])
def test_frames_are_capped_as_by_the_makers_library(name, tmp_path):
    """The sizes are those that `fetch_video` of qwen-vl-utils 0.0.14 gives, with MODEL_SEQ_LEN set to the context."""

    def with_context(context):
        size = {"shortest_edge": 3136, "longest_edge": 12845056}
        folder = tiny.build(name, tmp_path / str(context), video_processor={"size": size})
        tiny.edit_json(folder / "config.json", lambda c: c["text_config"].update(max_position_embeddings=context))
        return folder

    long, short, full_hd = with_context(128_000), with_context(32_768), (1920, 1080)
    assert planned(long, full_hd, 60).size == planned(short, full_hd, 10).size == (1008, 560)
    assert planned(long, full_hd, 600).size == (644, 336)
    assert planned(short, full_hd, 60).size == (812, 448)
    assert all(planned(short, full_hd, seconds).tokens < 32_768 for seconds in (60, 600, 6000))
    assert planned(long, full_hd, 60, max_pixels=1280 * 720).size == (1260, 700)
    assert planned(long, full_hd, 60, cap_pixels_per_frame=False).size == (1932, 1092)


def test_an_omni_models_frames_fit_its_context(tmp_path_factory):
    folder = tiny_folder("qwen2_5_omni", tmp_path_factory)
    for options in ({}, {"use_audio_in_video": True}, {"use_audio_in_video": False}):
        plan = planned(folder, (1920, 1080), 60, max_video_tokens=32_768, **options)
        assert plan.size == (812, 448)


def test_cap_pixels_per_frame_equals_the_references(qwen, tmp_path):
    draw, reference = random.Random(0), processor(qwen).video_processor
    changed = 0
    for _ in range(20):
        count, size = draw.randint(2, 20), (draw.randint(60, 300), draw.randint(60, 300))
        options = {"cap_pixels_per_frame": True, "max_video_tokens": round(2 ** draw.uniform(2, 8))}
        expected = reference([frames(count, size)], do_sample_frames=False, **options)["video_grid_thw"][0].tolist()
        plan = planned(qwen, size, count / 30, do_sample_frames=False, **options)
        assert grid(plan, reference.patch_size) == expected, (count, size, options)
        changed += plan != planned(qwen, size, count / 30, do_sample_frames=False, cap_pixels_per_frame=False)
    assert changed >= 3
    saved = tiny.build(qwen.name.removeprefix("shared_"), tmp_path, video_processor=options)
    assert planned(saved, size, count / 30, do_sample_frames=False) == plan


def test_image_sizes_and_ids_equal_the_references(qwen):
    draw, patch = random.Random(1), processor(qwen).image_processor.patch_size
    for size in [
        (1, 1),
        (14, 14),
        (42, 70),
        (48, 80),
        *((draw.randint(4, 700), draw.randint(4, 700)) for _ in range(30)),
    ]:
        options = draw.choice([{}, {"size": {"shortest_edge": draw.randint(1, 9000), "longest_edge": 30_000}}])
        expected = processor(qwen)(text=[IMAGE], images=[noise(0, *size)], **options)
        prompt = builder(qwen).build(with_images(IMAGE, noise(0, *size), mm_processor_kwargs=options))
        assert grid(prompt.media[0], patch) == expected["image_grid_thw"][0].tolist(), (size, options)
        assert prompt.token_ids == list(expected["input_ids"][0])


def test_sizes_that_the_reference_refuses_get_an_answer(qwen):
    sizes = [(1, 1), (4096, 18), (18, 4096), (3000, 1)]
    prompts = [with_images(IMAGE, noise(0, *size)) for size in sizes]
    prompts += [with_video(([noise(0, *size)], {"fps": 1})) for size in sizes]
    with LLM(qwen) as llm:
        for output, size in zip(llm.generate(prompts, ONE), sizes * 2, strict=True):
            assert output.media[0]["source_size"] == list(size)
            assert np.isfinite(output.outputs[0].cumulative_logprob)


def test_a_variable_rate_is_sampled_and_labelled_by_time(qwen, tiny_smolvlm):
    """Half of the frames are in the first of six seconds."""
    times = [number / 20 for number in range(20)] + [1 + number / 4 for number in range(20)]
    video = clip(40, 4, times=times)
    prompt = builder(qwen).build(with_video(video, fps=1, min_frames=6))
    shown = [times[number] for number in seen(prompt)]
    assert prompt.media[0].timestamps == pytest.approx(shown)
    assert np.diff(shown) == pytest.approx([1] * 5, abs=0.3)
    if "qwen3" in qwen.name:
        assert labels(qwen, prompt) == [f"{(a + b) / 2:.1f}" for a, b in zip(shown[::2], shown[1::2], strict=True)]
    prompt = builder(tiny_smolvlm).build(with_video(video, "<video>"))
    assert labels(tiny_smolvlm, prompt) == [f"00:0{int(times[number])}" for number in seen(prompt)]
    assert labels(tiny_smolvlm, prompt) == [f"00:0{second}" for second in range(6)]


@pytest.mark.parametrize(
    ("video", "options", "numbers"),
    [
        (clip(1, 25), {}, [0, 0]),
        (clip(1, 25), {"num_frames": 8}, [0, 0]),
        (clip(3, 25), {"do_sample_frames": False}, [0, 1, 2, 2]),
        (clip(4, 25), {"fps": 0.01}, [0, 1, 2, 3]),
        (clip(9, 25), {"max_frames": 1}, [0, 0]),
        ((frames(5), {"fps": 25}), {}, [0, 1, 2, 3, 4, 4]),
    ],
    ids=["one", "fewer than asked", "odd", "under a second", "one wanted", "given"],
)
def test_short_clips_fill_a_pair(qwen, video, options, numbers):
    prompt = builder(qwen).build(with_video(video, **options))
    assert seen(prompt) == numbers
    assert prompt.media[0].timestamps == pytest.approx([number / 25 for number in numbers])
    assert bool(prompt.media[0].warnings) == ("num_frames" in options)


def test_picked_frames_keep_their_times(qwen3, llm):
    picked = (frames(4), {"fps": 30, "frames_indices": [300, 315, 330, 345]})
    assert labels(qwen3, builder(qwen3).build(with_video(picked))) == ["10.2", "11.2"]
    assert llm.generate(with_video(picked), ONE)[0].media[0]["temporal_factor"] == 2
    ends_at_once = (frames(1), {"fps": 30, "frames_indices": [30], "duration": 1})
    assert labels(qwen3, builder(qwen3).build(with_video(ends_at_once, fps=2))) == ["1.0"]


@pytest.mark.parametrize(
    ("indices", "options", "numbers"),
    [
        (range(0, 120, 15), {"fps": 2}, range(8)),
        (range(0, 105, 15), {"fps": 2}, [*range(7), 6]),
        (range(0, 120, 15), {"fps": 1}, [0, 2, 4, 6]),
        ([0, 1, 2, 3, 4, 8000], {"fps": 2}, range(6)),
        ([0, 1, 2, 3, 4, 8000], {"num_frames": 4}, [0, 3, 4, 5]),
    ],
)
def test_frames_picked_from_a_part_or_unevenly_are_never_repeated(llm, indices, options, numbers):
    video = (frames(len(indices)), {"fps": 30, "frames_indices": list(indices), "total_num_frames": 9000})
    [item] = llm.generate(with_video(video, **options), ONE)[0].media
    assert item["timestamps"] == pytest.approx([indices[number] / 30 for number in numbers], abs=1e-3)
    assert bool(item["warnings"]) == (len(numbers) < len(indices))


def test_qwen3s_pixel_bounds_are_for_each_frame_within_the_total(qwen3):
    def size(**options):
        return builder(qwen3).build(with_video((frames(16, (128, 64)), {"fps": 2}), **options)).media[0].size

    roomy, tight = {"longest_edge": 10**7, "shortest_edge": 1}, {"longest_edge": 16 * 64 * 32}
    assert size(size=roomy, max_pixels=128 * 64) == (128, 64)
    assert size(size=roomy, max_pixels=64 * 32) == (64, 32)
    assert size(size=roomy, min_pixels=256 * 128) == (256, 128)
    assert size(size=tight, max_pixels=128 * 64) == size(size=tight, min_pixels=128 * 64) == (64, 32)


def test_sizes_are_kept_without_resizing(qwen, tmp_path):
    patch, options = processor(qwen).image_processor.patch_size, {"do_resize": False, "max_pixels": 1000}
    size = (8 * patch, 4 * patch)
    expected = processor(qwen)(text=[IMAGE], images=[noise(0, *size)], do_resize=False)
    prompt = builder(qwen).build(with_images(IMAGE, noise(0, *size), mm_processor_kwargs=options))
    assert prompt.token_ids == list(expected["input_ids"][0])
    assert (
        builder(qwen).build(with_video(clip(list(map(Image.fromarray, frames(2, size)))), **options)).media[0].size
        == size
    )
    folder = shutil.copytree(qwen, tmp_path / "model")
    tiny.edit_json(folder / "processor_config.json", lambda values: values["video_processor"].update(do_resize=False))
    with pytest.raises(RequestError, match="do_resize must be true for 50x40 pixels"):
        builder(folder).build(with_video((frames(2, (50, 40)), {"fps": 1})))


def test_rates_in_a_list(qwen3):
    def count(**options):
        return len(builder(qwen3).build(with_video(clip(40, 10), **options)).media[0].timestamps)

    assert (count(fps=[]), count(fps=[3.0]), count(fps=[3, 3.0])) == (count(), 12, 12)
    with pytest.raises(RequestError, match="fps must be one rate for all videos"):
        count(fps=[1, 2])


def test_a_damaged_tail_is_planned_again_with_a_warning(qwen):
    text = f"{IMAGE}a{VIDEO}b"
    damaged, short = (
        builder(qwen).build({"prompt": text, "multi_modal_data": {"image": noise(0), "video": video}})
        for video in (wiped(clip(100, options=INTRA), range(60, 100)), clip(60, options=INTRA))
    )
    assert "damaged" in damaged.media[1].warnings[0] and not short.media[1].warnings
    assert (damaged.token_ids, seen(damaged)) == (short.token_ids, seen(short))
    assert np.array_equal(damaged.positions.prompt, short.positions.prompt)


def test_the_nearest_option_wins(qwen3, tmp_path):
    folder, video = shutil.copytree(qwen3, tmp_path / "model"), clip(100, 10)
    tiny.edit_json(folder / "processor_config.json", lambda values: values["video_processor"].update(fps=0.6))

    def count(llm, part=None, capped=False, **request):
        messages = [{"role": "user", "content": [{"type": "video", "video": video, **(part or {})}]}]
        [item] = llm.chat(messages, ONE, **request)[0].media
        assert ["a cap on frames" in warning for warning in item["warnings"]] == [True] * capped
        return len(item["timestamps"])

    with LLM(folder, media_io_kwargs={"video": {"num_frames": -1}}) as llm:
        assert count(llm) == 6
        assert count(llm, mm_processor_kwargs={"fps": 1}) == 10
        assert count(llm, capped=True, media_io_kwargs={"video": {"fps": 2, "num_frames": 12}}) == 12
    with LLM(folder, media_io_kwargs={"video": {"num_frames": 4}}, mm_processor_kwargs={"fps": 0.8}) as llm:
        assert count(llm, capped=True) == 4
        assert count(llm, mm_processor_kwargs={"max_frames": 20}) == 8
        request = {"media_io_kwargs": {"video": {"num_frames": 12}}}
        assert count(llm, **request) == 12
        request["mm_processor_kwargs"] = {"fps": 1}
        assert count(llm, **request) == 10
        request["mm_processor_kwargs"] = {"fps": 1.4}
        assert count(llm, capped=True, **request) == 12
        assert count(llm, {"num_frames": 16}, **request) == 16
        assert count(llm, {"max_frames": 10}, capped=True, **request) == 10
        assert count(llm, {"fps": 2, "max_frames": 30}, mm_processor_kwargs={"do_sample_frames": False}) == 20


def test_pixel_bounds_of_a_request_and_a_part(llm):
    image, video = {"type": "image", "image": noise(0, 700, 700)}, {"type": "video", "video": clip(4)}
    parts = [image, image | {"max_pixels": 28 * 28}, image | {"detail": "low"}, video | {"max_pixels": 1000}]
    [output] = llm.chat([{"role": "user", "content": parts}], ONE, mm_processor_kwargs={"max_pixels": 10**6})
    assert [item["size"] for item in output.media] == [[700, 700], [28, 28], [504, 504], [28, 28]]


@pytest.mark.parametrize(
    ("count", "rate", "numbers"),
    [(53, 10, range(0, 53, 10)), (5, 10, [0]), (3, Fraction(1, 2), range(3)), (256, 2, range(0, 256, 4))],
)
def test_smolvlm_sees_a_frame_a_second_and_at_most_64(tiny_smolvlm, count, rate, numbers):
    prompt = builder(tiny_smolvlm).build(with_video(clip(count, rate), "<video>"))
    assert seen(prompt) == list(numbers)
    assert labels(tiny_smolvlm, prompt) == ["{:02}:{:02}".format(*divmod(n // rate, 60)) for n in numbers]


def test_smolvlms_video_is_its_frames_as_images(tiny_smolvlm):
    def chat(*parts):
        return [{"role": "user", "content": [*parts, {"type": "text", "text": "What?"}]}]

    pictures = [numbered(3), numbered(5)]
    labelled = [[{"type": "text", "text": f"\nFrame from 00:0{n}:"}, {"type": "image"}] for n in range(2)]
    text = processor(tiny_smolvlm).apply_chat_template(chat(*labelled[0], *labelled[1]), add_generation_prompt=True)
    expected = processor(tiny_smolvlm)(text=[text], images=[pictures], do_image_splitting=False)
    prompt = builder(tiny_smolvlm).build(Chat(messages=chat({"type": "video", "video": (pictures, {"fps": 1})})))
    assert prompt.token_ids == list(expected["input_ids"][0])
    images = with_images("<image><image>", *pictures, mm_processor_kwargs={"do_image_splitting": False})
    as_images = builder(tiny_smolvlm).build(images)
    assert [placed.unit.key for placed in prompt.placements] == [placed.unit.key for placed in as_images.placements]


def test_box_markers_stay_in_the_text(qwen3, tmp_path):
    folder, tokenizer = (
        shutil.copytree(qwen3, tmp_path / "model"),
        type(processor(qwen3).tokenizer).from_pretrained(qwen3),
    )
    markers = ["<|object_ref_start|>", "<|box_start|>", "<|box_end|>", "<|quad_end|>"]
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.save_pretrained(folder)
    ids = tokenizer.convert_tokens_to_ids([*markers, "<|im_start|>"])
    with LLM(folder) as llm:
        outputs = llm.generate(["a"] * len(ids), [ONE.clone(allowed_token_ids=[token]) for token in ids])
    assert [output.outputs[0].text for output in outputs] == [*markers, ""]


@pytest.mark.parametrize(
    "prompt",
    [
        with_video((np.broadcast_to(frames(1), (50_000, 48, 64, 3)), {"fps": 30}), num_frames=50_000),
        with_video((np.broadcast_to(frames(1), (5000, 48, 64, 3)), {"fps": 30}), num_frames=5000),
        with_video(([Image.new("L", (4000, 4000))], {"fps": 1}), max_pixels=2**40),
        with_video(clip(), min_pixels=2**40),
        with_images(IMAGE, noise(0), mm_processor_kwargs={"min_pixels": 2**40}),
    ],
)
def test_too_much_is_refused_before_any_pixel_is_resized(llm, prompt, monkeypatch):
    monkeypatch.setattr(Image.Image, "resize", lambda *_: pytest.fail("resized"))
    with pytest.raises(RequestError, match=r"tokens, but the context \(max_model_len\) is 8192"):
        llm.generate(prompt)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        (with_video(clip(), "a"), r"0 video placeholder.*but 1"),
        (with_video(clip(), VIDEO * 2), r"2 video placeholder.*but 1"),
        (with_video(clip(), IMAGE + VIDEO), r"1 image placeholder.*but 0"),
        (with_video(frames(2)), r"video\[0\]: video frames need metadata.*\"fps\": 30"),
        ({"prompt": VIDEO, "multi_modal_data": {"video": [numbered(0), numbered(1)]}}, "need metadata"),
        ({"prompt": VIDEO, "multi_modal_data": {"video": (frames(2), None)}}, "need metadata"),
        (with_video((frames(2), {})), "needs fps"),
        (with_video((frames(2), {"fps": 0})), "fps must be a number above 0"),
        (with_video((frames(2), {"fps": -1})), "fps must be a number above 0"),
        (with_video((frames(2), {"fps": 1, "frames_indices": [0]})), "frames_indices has 1 entries for 2 frames"),
        (with_video(clip(), fps=1, num_frames=4), "fps or num_frames, not both"),
        (with_video(clip(), num_frames=10**12), "num_frames must be"),
        (with_video(clip(), min_pixels=9, max_pixels=8), "min_pixels must be at most max_pixels"),
        (with_video(clip(), max_frame=8), "did you mean 'max_frames'"),
        ({"prompt": "a", "multi_modal_data": {"audio": b"a"}}, "takes no audio, only text and image and video"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(llm, prompt, message):
    with pytest.raises(RequestError, match=message):
        llm.generate(prompt)


def test_a_text_model_refuses_video(tiny_llama):
    with pytest.raises(RequestError, match="takes no video, only text"):
        builder(tiny_llama).build(with_video(clip()))
