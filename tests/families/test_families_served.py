"""The families with a way of their own to place tokens get the server's plans, budgets, caches and timings."""

import pytest

from tests.support.prompting import tiny_folder
from tests.support.serving import film, jpeg_frames, photo, planned, refusal, serving

MESSAGES = {"photo": photo, "film": film, "frames": lambda: jpeg_frames(5, fps=2)}


@pytest.fixture(scope="module", params=["glm4v_moe", "ernie", "keye", "vila", "smolvlm2", "qwen3_5_moe", "gemma4_moe"])
def served(request, tmp_path_factory):
    with serving(tiny_folder(request.param, tmp_path_factory)) as served:
        yield served


@pytest.mark.parametrize("kind", MESSAGES)
def test_an_answer_costs_what_was_planned_and_is_cached(served, kind):
    fields = {"messages": MESSAGES[kind](), "max_tokens": 3}
    plan, first, second = served.plan(**fields).json(), served.post(**fields).json(), served.post(**fields).json()
    assert plan["prompt_tokens"] == first["usage"]["prompt_tokens"]
    assert planned(plan["media"]) == planned(first["media"])
    assert first["choices"] == second["choices"]
    assert first["timings"]["encoder_forward_time"] > 0
    assert first["media"][0]["units_encoded"] > second["media"][0]["units_encoded"] == 0
    assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= plan["prompt_tokens"] - 32


def test_a_budget_shrinks_a_film(served):
    budget = served.plan(messages=film()).json()["media"][0]["tokens"] // 2
    reply = served.post(messages=film(), max_tokens=1, mm_processor_kwargs={"max_media_tokens": budget}).json()
    assert 0 < reply["media"][0]["tokens"] <= budget


def test_sound_and_unknown_options_are_refused_by_name(served):
    sound = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}]}]
    assert "audio" in refusal(served.post(messages=sound))["message"]
    assert "crops" in refusal(served.post(messages=photo(), mm_processor_kwargs={"crops": 2}))["message"]
