"""Whatever stands in a message, a prompt, an option or a setting, it is used or refused in one line of ours."""

import contextlib
import dataclasses
import random

import pytest

from mirada import MiradaError, SamplingParams
from mirada.core.config.settings import Settings
from mirada.prompt.inputs import Chat
from mirada.tasks.transcription.records import TranscriptionOptions
from tests.samples.mutating import ROUNDS, mutated
from tests.support.driving import noise, png
from tests.support.prompting import IMAGE, VIDEO, builder, frames, tiny_folder

fuzzed = pytest.mark.parametrize("rounds", ROUNDS)

PHOTO, CLIP = png(noise(0)), (frames(4), {"fps": 2})
CALL = {"id": "c", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
OPTIONS = {
    "mm_processor_kwargs": {"max_pixels": 9000, "fps": 1, "max_media_tokens": 500, "start": 0, "end": 9},
    "media_io_kwargs": {
        "image": {"rgba_background_color": [0, 0, 0]},
        "video": {"num_frames": 4, "fps": 2},
        "audio": {"start": 0},
        "file": {"pages": "1-2", "dpi": 72},
    },
    "cache_salt": "salt",
}
CHAT = {
    "messages": [
        {"role": "system", "content": "Be brief.", "name": "n"},
        {
            "role": "user",
            "content": [
                {"type": "text", "text": "What?"},
                {"type": "image_url", "image_url": {"url": PHOTO, "detail": "low"}, "uuid": "u"},
                {"type": "video", "video": CLIP, "max_frames": 4},
            ],
        },
        {"role": "assistant", "content": "", "reasoning": "Hm", "refusal": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": [{"type": "text", "text": "1"}]},
    ],
    "tools": [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}],
    "add_generation_prompt": False,
    "continue_final_message": True,
    "chat_template_kwargs": {"enable_thinking": False},
    **OPTIONS,
}
PROMPT = {
    "prompt": IMAGE + VIDEO,
    "prompt_token_ids": None,
    "multi_modal_data": {"image": [PHOTO], "video": [CLIP]},
    "multi_modal_uuids": {"image": ["u"]},
    **OPTIONS,
}
SETTINGS = {
    **dataclasses.asdict(Settings()),
    "limit_mm_per_prompt": {"image": {"count": 1}, "vision_chunk": 0},
    "media_limits": {"pages": 3},
    "allowed_media_domains": ["example.org"],
    "speculative_config": {"method": "ngram", "model": None, "prompt_lookup_max": 3, "parallel_drafting": False},
    "eplb_config": {"window_size": 5, "initial_record": None},
}
SAMPLING = {
    **vars(SamplingParams(stop=["a"], logit_bias={"1": 1}, allowed_token_ids=[1], bad_words=["b"])),
    "structured_outputs": {"json": {"type": "object"}, "choice": None, "whitespace_pattern": " ?"},
    "repetition_detection": {"max_pattern_size": 2, "min_count": 2},
}


def used_or_refused(read, good, count):
    read(good)
    rng, used = random.Random(0), 0
    for _ in range(count):
        given = mutated(good, rng)
        with contextlib.suppress(MiradaError), one_line():
            read(given)
            used += 1
    assert 0 < used < count


@contextlib.contextmanager
def one_line():
    try:
        yield
    except MiradaError as error:
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 2000
        raise


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return builder(tiny_folder("qwen2_5_vl", tmp_path_factory))


@fuzzed
def test_chats(prompts, rounds):
    def read(given):
        known = {name: value for name, value in given.items() if name in CHAT}
        prompts.plan(Chat(**{"messages": None, **known}))

    used_or_refused(read, CHAT, 300 * rounds)


@fuzzed
def test_prompts(prompts, rounds):
    used_or_refused(prompts.plan, PROMPT, 300 * rounds)


@fuzzed
def test_settings(rounds):
    used_or_refused(lambda given: Settings.from_keywords(given).limits, SETTINGS, 400 * rounds)


@fuzzed
def test_sampling_params(rounds):
    def read(given):
        params = SamplingParams(**{name: value for name, value in given.items() if name in SAMPLING})
        assert params.clone() == params

    used_or_refused(read, SAMPLING, 400 * rounds)


@fuzzed
def test_transcription_options(rounds):
    used_or_refused(TranscriptionOptions.from_keywords, vars(TranscriptionOptions()), 200 * rounds)


def test_token_ids_that_every_step_reads_are_kept_once():
    params = SamplingParams(stop_token_ids=[7, 3] * 1000, allowed_token_ids=[5] * 1000)
    assert (params.stop_token_ids, params.allowed_token_ids) == ([7, 3], [5])


def test_an_error_shows_little_of_a_large_value():
    with pytest.raises(MiradaError, match="stop must be"), one_line():
        SamplingParams(stop=[[[["a" * 300] * 9] * 9] * 9] * 9)
