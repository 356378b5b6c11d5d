"""The cost is known first: plans, budgets and limits."""

import json
import subprocess
import sys

import pytest

from mirada import LLM, SamplingParams
from mirada.checkpoint.weights import StoredWeights
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError, SettingError
from mirada.media.image.item import ImageItem
from mirada.media.video.file import VideoFile
from mirada.prompt.frontend import Frontend
from mirada.prompt.media.budget import largest_item
from tests.samples.clips import clip
from tests.support.driving import noise, png
from tests.support.prompting import QWEN, frames, tiny_folder

ONE = SamplingParams(max_tokens=1)
PHOTO, CLIP = png(noise(0, 300, 200)), clip(200, 10)


@pytest.fixture(scope="module", params=["smolvlm", *QWEN])
def folder(request, tmp_path_factory):
    return tiny_folder(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder) as llm:
        yield llm


def image(data=PHOTO, **options):
    return {"type": "image", "image": data, **options}


def video(data=CLIP, **options):
    return {"type": "video", "video": data, **options}


def chat(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]


def billed(llm, messages, **options):
    """The plan, once the answer has borne it out."""
    plan, [output] = llm.plan(messages, **options), llm.chat(messages, ONE, **options)
    assert plan["prompt_tokens"] == len(output.prompt_token_ids) and plan["fits"]
    assert plan["media"] == [{k: v for k, v in item.items() if k != "units_encoded"} for item in output.media]
    media_ids = llm.engine.prompts.media_ids
    assert sum(item["tokens"] for item in plan["media"]) == sum(map(output.prompt_token_ids.count, media_ids))
    return plan


def test_planned_tokens_are_billed_tokens(llm):
    for parts in [(), (image(),), (image(detail="low"), video(fps=0.5), image(png(noise(1, 9, 400))))]:
        assert len(billed(llm, chat(*parts))["media"]) == len(parts)


def test_a_plan_decodes_no_pixels(llm, monkeypatch):
    monkeypatch.delattr(ImageItem, "decode")
    monkeypatch.delattr(VideoFile, "frames")
    plan = llm.plan(chat(image(png(noise(5, 77, 55))), video(clip(31, 10)), image(noise(6, 20, 30))))
    assert [item["source_size"] for item in plan["media"][::2]] == [[77, 55], [20, 30]]
    assert json.loads(json.dumps(plan)) == plan


def test_lists_of_prompts_and_of_conversations(llm):
    assert [plan["prompt_tokens"] for plan in llm.plan(["abc", {"prompt_token_ids": [1, 2]}])] == [3, 2]
    assert llm.plan([chat(), chat(image())]) == [llm.plan(chat()), llm.plan(chat(image()))]
    with pytest.raises(RequestError, match=r"prompt 1: .*not an image"):
        llm.plan([chat(), chat(image(b"text"))])


def test_a_prompt_that_does_not_fit_is_planned_and_not_refused(llm):
    plan = llm.plan("a" * 50_000)
    assert (plan["prompt_tokens"], plan["fits"]) == (50_000, False) and plan["max_model_len"] < 50_000


def test_boxes(llm, folder):
    [item] = llm.plan(chat(image()))["media"]
    expected = {"smolvlm": None, "qwen2_vl": [1000, 1000], "qwen2_5_vl": item["size"], "qwen3_vl": [1000, 1000]}
    assert item.get("box_scale") == expected[folder.name.removeprefix("shared_")]


@pytest.mark.parametrize("given", [False, True], ids=["file", "frames"])
def test_start_and_end_keep_true_times(llm, given):
    data = (frames(200), {"fps": 10}) if given else CLIP
    [whole] = llm.plan(chat(video(data, fps=2, max_frames=100)))["media"]
    [part] = billed(llm, chat(video(data, fps=2, start=12, end=16)))["media"]
    assert part["timestamps"][0] == 12 and 15.4 < part["timestamps"][-1] < 16 and len(part["timestamps"]) == 8
    assert part.get("temporal_factor") == pytest.approx(whole.get("temporal_factor"))
    [between] = llm.plan(chat(video(data, start=3.01, end=3.02)))["media"]
    assert set(between["timestamps"]) == {3.0}  # the frame that is on screen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": 20}, "before the end of the clip, at 20 seconds"),
        ({"start": 5, "end": 5}, "start must be before end"),
        ({"end": -1}, "end must be a number"),
        ({"max_media_tokens": 0}, "a number of tokens or 'fit'"),
        ({"max_media_tokens": "all"}, "a number of tokens or 'fit'"),
        ({"max_media_token": 5}, "unknown processor option"),
    ],
)
def test_bad_options(llm, options, message):
    with pytest.raises(RequestError, match=message):
        llm.plan(chat(video()), mm_processor_kwargs=options)


@pytest.mark.parametrize("parts", [(image(),), (video(),), (image(), video(), image(detail="low"))], ids=len)
def test_max_media_tokens_bounds_the_prompt_and_is_not_wasted(llm, parts):
    asked = sum(item["tokens"] for item in llm.plan(chat(*parts))["media"])
    for budget in (asked - 1, max(27, asked * 2 // 3), max(27, asked // 4)):
        media = billed(llm, chat(*parts), mm_processor_kwargs={"max_media_tokens": budget})["media"]
        tokens = sum(item["tokens"] for item in media)
        in_tiles = len(parts) == 1 and media[0]["type"] == "image" and "box_scale" not in media[0]
        assert tokens == 9 if in_tiles else budget / 3 <= tokens <= budget  # five tiles were asked; next is one
        assert any("max_media_tokens chose" in warning for item in media for warning in item["warnings"])
    assert llm.plan(chat(*parts), mm_processor_kwargs={"max_media_tokens": asked}) == llm.plan(chat(*parts))


def test_max_media_tokens_on_a_part_and_below_the_least(llm):
    first, second = llm.plan(chat(image(max_media_tokens=9), image()))["media"]
    assert first["tokens"] <= 9 < second["tokens"]
    with pytest.raises(RequestError, match=r"max_media_tokens must be at least \d+ for this prompt's media, not 2"):
        llm.plan(chat(image(), image(), image()), mm_processor_kwargs={"max_media_tokens": 2})


def test_fit_leaves_room_for_an_answer(folder):
    messages = chat(video(do_sample_frames=False), image())
    with LLM(folder, max_model_len=320) as llm:
        assert not llm.plan(messages)["fits"]
        assert 120 < billed(llm, messages, mm_processor_kwargs={"max_media_tokens": "fit"})["prompt_tokens"] <= 240


def test_no_item_costs_more_than_the_largest(folder, llm):
    largest = largest_item(Frontend(str(folder), Settings()).prompts.options)
    items = [image(noise(0, 1500, 1500)), image(noise(0, 3000, 200)), video((frames(900), {"fps": 1}), fps=2)]
    assert largest / 20 < max(item["tokens"] for item in llm.plan(chat(*items))["media"]) <= largest


def test_a_tower_is_not_read_when_its_modalities_are_limited_to_0(folder, llm, monkeypatch):
    read, names = StoredWeights.read, []
    monkeypatch.setattr(StoredWeights, "read", lambda self, name, shape: names.append(name) or read(self, name, shape))
    params = SamplingParams(temperature=0, logprobs=1)
    with LLM(folder, limit_mm_per_prompt={"image": 0, "video": 0}) as blind:
        assert names and not [name for name in names if "vis" in name or "connector" in name]
        assert blind.generate("Hello", params)[0].outputs == llm.generate("Hello", params)[0].outputs
        with pytest.raises(RequestError, match="limit_mm_per_prompt allows 0"):
            blind.chat(chat(image()))
    with LLM(folder, limit_mm_per_prompt={"video": 0}) as seeing:
        billed(seeing, chat(image()))


def test_the_smaller_limit_holds(tiny_smolvlm, monkeypatch):
    monkeypatch.setattr("mirada.families.smolvlm.layout.SmolVlmLayout.most_items", {"image": 2})
    with LLM(tiny_smolvlm, limit_mm_per_prompt={"image": 3, "video": 1}, media_limits={"items": 4}) as llm:
        assert llm.plan(chat(image(), image(), video()))["fits"]
        for parts, message in [
            ([image()] * 3, "the model allows 2"),
            ([video()] * 2, "limit_mm_per_prompt allows 1"),
            ([image()] * 5, "media_limits.items"),
        ]:
            with pytest.raises(RequestError, match=message):
                llm.plan(chat(*parts))
    with pytest.raises(SettingError, match="did you mean 'pixels'"):
        LLM(tiny_smolvlm, media_limits={"pixel": 5})


def test_the_command_needs_neither_weights_nor_torch(tiny_smolvlm, tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for path in tiny_smolvlm.iterdir():
        if path.suffix != ".safetensors":
            (model / path.name).write_bytes(path.read_bytes())
    (tmp_path / "a.png").write_bytes(PHOTO)
    (tmp_path / "b.mp4").write_bytes(CLIP)
    command = [sys.executable, "-X", "importtime", "-m", "mirada.cli", "plan", "What is it?", "a.png", "b.mp4"]

    def run(*flags):
        return subprocess.run([*command, "--model", model, *flags], cwd=tmp_path, capture_output=True, text=True)

    result = run("--json")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "numpy" in imported and "torch" not in imported
    with LLM(tiny_smolvlm) as llm:
        assert json.loads(result.stdout) == (plan := billed(llm, chat(image(), video())))
    (tmp_path / "c.txt").write_text("no media")
    assert run("c.txt").stderr.splitlines()[-1].startswith("mirada: 'c.txt': not an image")
    lines = run().stdout.splitlines()
    assert lines[0].startswith("a.png: image, 300x200") and f"{plan['prompt_tokens']} tokens, which fits" in lines[-1]
