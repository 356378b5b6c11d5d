"""However the work is cut up, shared or repeated, the result is the same: equal bits on the native kernels."""

import asyncio
import mmap
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.ops.cpu import instruction_sets
from tests.support.driving import collect, metric, noise, with_images

STORY = "Once upon a time, in a land far away, there lived a "
PROMPTS = [
    STORY + "king",
    STORY + "queen who liked tea",
    "x",
    with_images("Look: <image> What is it?", noise(1)),
    with_images("Look: <image> And <image>", noise(1), noise(2, 48, 20)),
    with_images("Look: <image> What is it?", noise(3)),
]
COMMON = {"max_tokens": 20, "ignore_eos": True, "logprobs": 3}
PARAMS = [
    SamplingParams(temperature=0, **COMMON),
    SamplingParams(seed=1, n=2, top_p=0.9, frequency_penalty=0.5, repetition_penalty=1.2, **COMMON),
    SamplingParams(seed=2, top_k=40, **COMMON),
    SamplingParams(temperature=0, prompt_logprobs=2, **COMMON),
    SamplingParams(seed=3, **COMMON),
    SamplingParams(temperature=0, **COMMON),
]
PLAIN = {"enable_prefix_caching": False, "enforce_eager": True, "max_num_batched_tokens": 1024, "threads": 1}


def numbers_of(outputs):
    """What must be equal, and the logprobs."""
    answers = [answer for output in outputs for answer in output.outputs]
    rows = [row for output in outputs for row in (output.prompt_logprobs or [])[1:]]
    rows += [row for answer in answers for row in answer.logprobs]
    exact = [(answer.token_ids, answer.text) for answer in answers], [list(row) for row in rows]
    return exact, np.array([entry.logprob for row in rows for entry in row.values()])


@dataclass
class Arithmetic:
    model: object
    dtype: str
    tolerance: float
    expected: list = field(default_factory=list)
    """Each request alone, whole, uncached, op by op, on one thread."""

    def engine(self, kind=LLM, **changes):
        precision = {"quantization" if self.dtype.startswith("int") else "dtype": self.dtype}
        return kind(self.model, device="cpu", **precision | PLAIN | changes)

    def check(self, outputs):
        (exact, values), (wanted_exact, wanted_values) = numbers_of(outputs), numbers_of(self.expected)
        assert exact == wanted_exact
        np.testing.assert_allclose(values, wanted_values, rtol=0, atol=self.tolerance)


def one_by_one(llm):
    return [llm.generate(prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


@pytest.fixture(
    scope="module", params=["native-auto", "native-int8", "native-int4", "native-float32", "reference-float32"]
)
def same(request, tiny_smolvlm):
    kernels, dtype = request.param.split("-")
    if kernels == "native" and not instruction_sets():
        pytest.skip("the native kernels were not built")
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRADA_KERNELS", instruction_sets()[0] if kernels == "native" else kernels)
        arithmetic = Arithmetic(tiny_smolvlm, dtype, 0 if kernels == "native" else 1e-4)
        with arithmetic.engine() as llm:
            arithmetic.expected = one_by_one(llm)
        yield arithmetic
    torch.set_num_threads(threads)


@pytest.mark.parametrize("size", [1, 3, 7, 16, 17, 50])
def test_chunked(same, size):
    """An image's runs are nine tokens long, so these chunks end inside them, at every offset."""
    with same.engine(max_num_batched_tokens=size) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize(
    "changes",
    [{}, {"enforce_eager": False}, {"threads": 2}, {"threads": 3}, {"block_size": 48}, {"max_num_seqs": 2}],
    ids=str,
)
def test_batched(same, changes):
    with same.engine(**changes) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))


def test_full_steps_replayed(same):
    """They have more rows than any other step that is recorded, and each differs from the one before."""
    with same.engine(max_num_batched_tokens=70, enforce_eager=False) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))
        assert ((("layers", 0), 70) in llm.engine.loop.runner._forward.replays.recorded) == (same.tolerance == 0)


def test_prefix_cached(same):
    with same.engine(enable_prefix_caching=True, enforce_eager=False) as llm:
        together = llm.generate(PROMPTS, PARAMS)
        again = one_by_one(llm)
    same.check(together)
    same.check(again)
    assert together[1].num_cached_tokens == len(STORY) // 16 * 16
    for output, params in zip(again, PARAMS, strict=True):
        whole_blocks = (len(output.prompt_token_ids) - 1) // 16 * 16
        assert output.num_cached_tokens == (0 if params.prompt_logprobs else whole_blocks)


@pytest.mark.parametrize("cached", [False, True])
def test_preempted(same, cached):
    with same.engine() as llm:
        bytes_per_token = sum(
            map(llm.engine.loop.runner.ops.cache_bytes_per_token, llm.engine.loop.runner._decoder.cache_kinds)
        )
    small = {"kv_cache_memory_bytes": 144 * bytes_per_token, "max_num_batched_tokens": 40, "enforce_eager": False}
    with same.engine(enable_prefix_caching=cached, **small) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "kv_cache_usage_perc") == 0


def test_streamed(same):
    async def run(llm):
        return await asyncio.gather(*(collect(llm.generate(*pair)) for pair in zip(PROMPTS, PARAMS, strict=True)))

    with same.engine(AsyncLLM) as llm:
        streams = asyncio.run(run(llm))
    same.check([stream[-1] for stream in streams])
    assert any(len(stream) > 1 for stream in streams)
    for stream in streams:
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
        for output in stream:
            for part, whole in zip(output.outputs, stream[-1].outputs, strict=True):
                assert whole.text.startswith(part.text)
                assert whole.token_ids[: len(part.token_ids)] == part.token_ids


def test_prefix_keys_cover_media_shapes_options_and_salt(tiny_smolvlm):
    text, flat = "<image>" + STORY, np.asarray(noise(4)).reshape(-1, 3)
    whole = {"mm_processor_kwargs": {"do_image_splitting": False}}
    prompts = [
        with_images(text, flat.reshape(48, 48, 3), **whole),
        with_images(text, noise(5), **whole),
        with_images(text, flat.reshape(24, 96, 3), **whole),
        with_images(text, noise(4), mm_processor_kwargs={"do_image_splitting": False, "size": {"longest_edge": 10}}),
        with_images(text, noise(4), cache_salt="a", **whole),
        with_images(text, noise(4), cache_salt="b", **whole),
    ]
    with LLM(tiny_smolvlm) as llm:
        first, second = (llm.generate(prompts, SamplingParams(max_tokens=1)) for _ in range(2))
        assert all(output.prompt_token_ids == first[0].prompt_token_ids for output in first)
        assert [output.num_cached_tokens for output in first] == [0] * len(prompts)
        assert all(output.num_cached_tokens > 0 for output in second)
        assert metric(llm, "encoder_units") == len(prompts)
        assert [llm.generate({"prompt": STORY, "cache_salt": salt})[0].num_cached_tokens for salt in "aba"] == [
            0,
            0,
            48,
        ]


def test_resets_forget(tiny_smolvlm):
    with LLM(tiny_smolvlm) as llm:
        for resets, units in [
            ([], 5),
            ([llm.reset_prefix_cache], 5),
            ([llm.reset_prefix_cache, llm.reset_mm_cache], 10),
        ]:
            for reset in resets:
                reset()
            assert llm.generate(PROMPTS[3])[0].num_cached_tokens == 0
            assert metric(llm, "encoder_units") == units


@pytest.mark.parametrize("kernels", [*instruction_sets()[:1], "reference"])
def test_kv_memory_is_touched_only_as_it_is_used(tiny_llama, monkeypatch, kernels):
    def resident():
        with open("/proc/self/statm") as file:  # noqa: PTH123
            return int(file.read().split()[1]) * mmap.PAGESIZE

    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    before = resident()
    with LLM(tiny_llama, device="cpu", kv_cache_memory_bytes=1 << 30) as llm:
        llm.generate([f"{number} {STORY}" for number in range(8)])
        assert resident() - before < 100 << 20
