"""The ways in which scripts that were written for vLLM make an engine and give it media."""

import dataclasses

import numpy as np
import pytest
import torch
from PIL import Image

from mirada import LLM, AsyncLLM, EngineArgs, SamplingParams
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError, SettingError
from mirada.prompt.frontend import Frontend
from tests.support.driving import noise, png, scores, with_images
from tests.support.prompting import VIDEO, builder, frames, tiny_folder, with_video

PARAMS = SamplingParams(temperature=0, max_tokens=2, logprobs=5)


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm) as llm:
        yield llm


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return tiny_folder("qwen2_5_vl", tmp_path_factory)


@pytest.mark.parametrize(
    "make",
    [
        LLM.from_engine_args,
        AsyncLLM.from_engine_args,
        lambda arguments: LLM(**vars(arguments)),
        lambda arguments: LLM(**dataclasses.asdict(arguments)),
    ],
    ids=["from_engine_args", "async", "vars", "asdict"],
)
def test_settings_that_are_gathered_first_and_changed_later(tiny_smolvlm, make):
    arguments = EngineArgs(model=tiny_smolvlm, max_model_len=99, runner="generate")
    arguments.limit_mm_per_prompt = {"video": 0, "vision_chunk": 0} | (arguments.limit_mm_per_prompt or {})
    with make(arguments) as engine:
        assert engine.settings == Settings(max_model_len=99, runner="generate", limit_mm_per_prompt={"video": 0})


def test_a_misspelt_argument_is_refused_whenever_it_was_given(tiny_smolvlm):
    with pytest.raises(SettingError, match="did you mean 'seed'"):
        EngineArgs(tiny_smolvlm, sed=1)
    arguments = EngineArgs(tiny_smolvlm)
    arguments.sed = 1
    with pytest.raises(SettingError, match="did you mean 'seed'"):
        LLM.from_engine_args(arguments)


def test_runner_must_be_the_models_own(tiny_smolvlm, tmp_path_factory):
    clip = tiny_folder("clip", tmp_path_factory)
    assert Frontend(str(clip), Settings(runner="pooling")).layout.embeds
    for folder, asked, own in ((clip, "generate", "pooling"), (tiny_smolvlm, "pooling", "generate")):
        with pytest.raises(SettingError, match=f"runs only as {own}"):
            LLM(folder, runner=asked)


def test_an_adapter_may_be_mentioned_without_enable_lora(llm):
    for call, prompt in ((llm.generate, "a"), (llm.chat, [{"role": "user", "content": "a"}])):
        assert call(prompt, PARAMS, lora_request=None)[0].finished
        with pytest.raises(RequestError, match="must be a LoRARequest"):
            call(prompt, PARAMS, lora_request=object())


def test_an_item_that_is_left_out_needs_a_uuid(llm):
    with pytest.raises(RequestError, match=r"image\[0\]: it is None, and has no uuid"):
        llm.generate(with_images("<image>", None))


def laid_out(prompt):
    return prompt.token_ids, prompt.positions.prompt.tolist(), [placed.unit.key for placed in prompt.placements]


@pytest.mark.parametrize("form", [np.asarray, list, lambda clip: torch.from_numpy(clip).permute(0, 3, 1, 2).float()])
@pytest.mark.parametrize("options", [{"fps": 0.5}, {"fps": [3.0], "do_sample_frames": False}])
def test_bare_frames_are_at_the_rate_that_the_options_state(qwen, form, options):
    rate = float(np.ravel(options["fps"])[0])
    bare = builder(qwen).build(with_video(form(frames(6)), **options))
    assert laid_out(bare) == laid_out(builder(qwen).build(with_video((frames(6), {"fps": rate}))))
    assert bare.media[0].timestamps == pytest.approx(np.arange(6) / rate)
    assert f"fps, {rate:g}, is taken as their rate" in " ".join(bare.media[0].warnings)


def test_the_nearest_stated_rate_wins_and_metadata_wins_over_all(qwen):
    prompts = Frontend(str(qwen), Settings(mm_processor_kwargs={"fps": 1})).prompts

    def times(video, **options):
        return prompts.plan(with_video(video, VIDEO, **options))["media"][0]["timestamps"]

    assert times(frames(4)) == [0, 1, 2, 3]
    assert times(frames(4), fps=4) == [0, 0.25, 0.5, 0.75]
    assert times((frames(4), {"fps": 0.5, "do_sample_frames": False})) == [0, 2, 4, 6]


@pytest.mark.parametrize("form", [png, lambda picture: picture], ids=["file", "picture"])
def test_the_colour_behind_transparent_pixels(llm, form):
    clear = noise(0).convert("RGBA")
    clear.paste((9, 9, 9, 0), (0, 0, clear.width // 2, clear.height))
    for colour in (None, [0, 0, 255], (0, 0, 0)):  # one engine, so that a cache could mix them up
        flat = Image.alpha_composite(Image.new("RGBA", clear.size, tuple(colour or [255] * 3)), clear).convert("RGB")
        options = {"image": {"rgba_background_color": colour}}
        ours = llm.generate(with_images("<image>", form(clear), media_io_kwargs=options), PARAMS)[0]
        assert scores(ours) == scores(llm.generate(with_images("<image>", flat), PARAMS)[0])
    with pytest.raises(RequestError, match="three integers from 0 to 255"):
        llm.plan("a", media_io_kwargs={"image": {"rgba_background_color": [0, 0, 256]}})
