"""The tokens of an image see each other, however the prompt is cut up, cached, pre-empted or divided."""

import pytest

from mirada import SamplingParams
from mirada.core.errors import RequestError
from mirada.ops.cpu import instruction_sets
from mirada.ops.defaults import CPU_DEFAULTS
from mirada.ops.interface import Ops
from tests.families.gemma.test_gemma3n import processed, prompt
from tests.families.gemma.test_gemma_media import IMAGE, PICTURE, check, engine, generate
from tests.support.dividing import EXPERTS, OVERLAP
from tests.support.driving import metric, noise, scores
from tests.support.prompting import tiny_folder

NAMES = ["gemma3", "gemma4_moe"]
"""In the first an image has 9 tokens. In the second it has over 60, and so more than the window of 20."""


def cases(name):
    """The first two part right after the image, so that the last block which they share ends inside it."""
    mark = PICTURE if name == "gemma3" else IMAGE
    return [
        {"text": f"look here{mark}what?", "image": noise(0, 60, 40)},
        {"text": f"look here{mark}and where is it?", "image": noise(0, 60, 40)},
        {"text": f"look here{mark}{mark}which?", "image": [noise(1, 40, 60), noise(0, 60, 40)]},
    ]


def prompts(name):
    return [prompt(**case) for case in cases(name)]


def assert_equal_the_reference(outputs, name, folder):
    for output, case in zip(outputs, cases(name), strict=True):
        check(output, folder, processed(folder, **case))


@pytest.mark.parametrize("name", NAMES)
def test_small_steps_and_a_prefix_that_ends_inside_an_image_equal_the_reference(name, tmp_path_factory):
    folder = tiny_folder(name, tmp_path_factory)
    with engine(folder, max_num_batched_tokens=5) as llm:
        outputs = [generate(llm, one)[0] for one in prompts(name)]
        [span] = llm.engine.prompts.build(prompts(name)[1]).spans
    assert span.start < outputs[1].num_cached_tokens < span.stop
    assert_equal_the_reference(outputs, name, folder)


def test_an_image_of_more_tokens_than_a_default_step_equals_the_reference(tmp_path_factory):
    folder = tiny_folder("gemma4_moe", tmp_path_factory)
    case = {"text": f"look here{IMAGE}what?", "image": noise(0, 60, 40), "max_soft_tokens": 560}
    with engine(folder) as llm:
        _, output = generate(llm, ["a stream beside it", prompt(**case)])
    assert output.media[0]["tokens"] > CPU_DEFAULTS.step_tokens
    check(output, folder, processed(folder, **case))


@pytest.mark.skipif(not instruction_sets(), reason="equal bits need the native kernels")
def test_chunks_the_prefix_cache_and_preemption_change_no_bit(tmp_path_factory, monkeypatch):
    name = "gemma4_moe"
    folder = tiny_folder(name, tmp_path_factory)
    params = SamplingParams(seed=0, max_tokens=60, allowed_token_ids=list(range(100, 200)), logprobs=2)
    with engine(folder, dtype="auto", enable_prefix_caching=False, max_num_batched_tokens=1024) as whole:
        alone = [whole.generate(one, params)[0] for one in prompts(name)]
        decoder = whole.engine.loop.runner._decoder
        token_bytes = sum(map(whole.engine.loop.runner.ops.cache_bytes_per_token, decoder.cache_kinds))
    monkeypatch.setattr(Ops, "steps_ahead", 1)
    longest = len(alone[2].prompt_token_ids) + params.max_tokens + 16
    cramped = {"max_model_len": longest, "kv_cache_memory_bytes": (longest + 48) * token_bytes}
    with engine(folder, dtype="auto", max_num_batched_tokens=13, **cramped) as llm:
        together = llm.generate(prompts(name) * 2, params)
        assert metric(llm, "num_preemptions")
    assert list(map(scores, together)) == list(map(scores, alone)) * 2


def test_a_span_longer_than_the_layout_promised_is_refused(tmp_path_factory):
    with engine(tiny_folder("gemma3", tmp_path_factory)) as llm:
        llm.engine.layout.longest_span = 8
        with pytest.raises(RequestError, match="has 9 tokens; this model takes at most 8"):
            generate(llm, prompts("gemma3")[0])


@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gemma3", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("gemma4_moe", {"pipeline_parallel_size": 3}),
        ("gemma4_moe", {"data_parallel_size": 2, **EXPERTS, **OVERLAP}),  # The middle of a step is inside an image.
        ("gemma4_unified", {"tensor_parallel_size": 2}),
        ("gemma4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),  # Its images are causal.
    ],
)
def test_several_devices_equal_the_reference(name, settings, tmp_path_factory):
    folder = tiny_folder(name, tmp_path_factory)
    with engine(folder, max_num_batched_tokens=24, **settings) as llm:
        outputs = generate(llm, prompts(name))
    assert_equal_the_reference(outputs, name, folder)
