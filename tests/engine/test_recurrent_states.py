"""Qwen3.5 keeps a state that cannot be rewound. However its work is cut up or shared, it gives equal bits."""

import asyncio
import itertools

import pytest
import torch

from mirada import AsyncLLM, SamplingParams
from mirada.core.errors import RequestError
from mirada.ops.cpu import instruction_sets
from mirada.ops.interface import Ops
from mirada.runner.runner import Runner
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.caches.recurrent import RecurrentCache
from tests import tiny
from tests.engine.test_same_result import PARAMS, STORY, Arithmetic
from tests.engine.test_speculation import NGRAM, counted, guess_from
from tests.support.driving import collect, metric, noise, with_images
from tests.tiny import eagle
from tests.tiny.families.qwen3_5 import PUBLISHED

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="equal bits need the native kernels")

BLOCK = 16
PICTURE = "<|vision_start|><|image_pad|><|vision_end|>"
PROMPTS = [
    STORY + "king",
    STORY + "queen who liked tea",
    "x",
    with_images(f"Look: {PICTURE} What is it?", noise(1, 128, 96)),
    with_images(f"Look: {PICTURE} And {PICTURE}", noise(1, 128, 96), noise(2, 96, 64)),
    with_images(f"Look: {PICTURE} What is it?", noise(3, 128, 96)),
]
USUAL = {"enable_prefix_caching": True, "enforce_eager": False}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_5", tmp_path_factory.mktemp("qwen3_5"), **PUBLISHED)


@pytest.fixture(
    scope="module", params=["auto", *(pytest.param(dtype, marks=pytest.mark.long) for dtype in ("int8", "float32"))]
)
def same(request, folder):
    threads = torch.get_num_threads()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRADA_KERNELS", instruction_sets()[0])
        arithmetic = Arithmetic(folder, request.param, tolerance=0)
        with arithmetic.engine() as llm:
            arithmetic.expected = one_by_one(llm)
        yield arithmetic
    torch.set_num_threads(threads)


def one_by_one(llm):
    return [llm.generate(prompt, params)[0] for prompt, params in zip(PROMPTS, PARAMS, strict=True)]


def whole_blocks(tokens):
    return tokens - tokens % BLOCK


@pytest.mark.parametrize("changes", [{}, {"enforce_eager": False, "threads": 2}, {"max_num_seqs": 2}], ids=str)
def test_batched(same, changes):
    with same.engine(**changes) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("size", [1, 2, 3, 17, 70])
def test_chunked(same, size):
    """The shortest chunks have fewer rows than the convolution has taps."""
    with same.engine(max_num_batched_tokens=size, enforce_eager=False) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))


@pytest.mark.parametrize("ahead", [0, 1])
def test_cached(same, ahead, monkeypatch):
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    with same.engine(**USUAL) as llm:
        together = llm.generate(PROMPTS, PARAMS)
        again = one_by_one(llm)
    same.check(together)
    same.check(again)
    for output, params in zip(again, PARAMS, strict=True):
        assert output.num_cached_tokens == (
            0 if params.prompt_logprobs else whole_blocks(len(output.prompt_token_ids) - 1)
        )


@pytest.mark.parametrize(("cached", "ahead"), [(False, 0), (True, 0), (True, 1)])
def test_preempted(same, cached, ahead, monkeypatch):
    """There are nine blocks for keys and values, and six states."""
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    monkeypatch.setattr(FullCache, "pool_blocks", lambda *_: 9)
    monkeypatch.setattr(RecurrentCache, "pool_blocks", lambda *_: 6)
    with same.engine(enable_prefix_caching=cached, enforce_eager=False, max_num_batched_tokens=40) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))
        assert metric(llm, "num_preemptions") > 0
        assert metric(llm, "kv_cache_usage_perc") == 0


@pytest.mark.parametrize("method", ["ngram", "eagle3", "mtp"])
def test_with_drafts_that_are_sometimes_rejected(same, method, tmp_path, monkeypatch):
    configs = {
        "ngram": NGRAM,
        "eagle3": {"model": eagle.build(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])},
        "mtp": {"method": "mtp", "num_speculative_tokens": 3},
    }
    guess_from([answer.token_ids for output in same.expected for answer in output.outputs], monkeypatch)
    with same.engine(speculative_config=configs[method], **USUAL) as llm:
        same.check(llm.generate(PROMPTS, PARAMS))
        same.check(one_by_one(llm))
        assert 20 < sum(counted(llm, "accepted_tokens")) < sum(counted(llm, "draft_tokens"))


@pytest.mark.parametrize("ahead", [0, 1])
def test_a_step_that_fails_after_it_has_changed_the_states_ends_one_request(same, ahead, monkeypatch):
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    sample = Runner.sample
    calls = itertools.count()

    def fail_once(runner, launch):
        if launch.to_sample and next(calls) == 12:
            raise MemoryError
        sample(runner, launch)

    async def run(llm):
        streams = [collect(llm.generate(*pair)) for pair in zip(PROMPTS, PARAMS, strict=True)]
        return await asyncio.gather(*streams, return_exceptions=True)

    with same.engine(AsyncLLM, **USUAL) as llm:
        monkeypatch.setattr(Runner, "sample", fail_once)
        streams = asyncio.run(run(llm))
    assert sum(isinstance(stream, RequestError) for stream in streams) == 1
    pairs = zip(streams, same.expected, strict=True)
    same.check([wanted if isinstance(stream, RequestError) else stream[-1] for stream, wanted in pairs])


def test_later_turns_and_questions_reuse_what_came_before(same):
    def about_the_picture(question):
        picture = {"type": "image_pil", "image_pil": noise(1, 192, 160)}
        return [{"role": "user", "content": [picture, {"type": "text", "text": question}]}]

    first = about_the_picture("What is in this picture, and what colour is it?")
    reply = {"role": "assistant", "content": "<think>\nLet me see.\n</think>\n\nNoise."}
    chats = [first, [*first, reply, {"role": "user", "content": "Why?"}], about_the_picture("Is there any text?")]
    params = SamplingParams(temperature=0, max_tokens=20, ignore_eos=True, logprobs=3)
    options = {"chat_template_kwargs": {"enable_thinking": False}}
    with same.engine() as llm:
        plain = Arithmetic(same.model, same.dtype, 0, [llm.chat(chat, params, **options)[0] for chat in chats])
        image_token = llm.engine.tokenizer.encode("<|image_pad|>")[0]
    with same.engine(**USUAL) as llm:
        outputs = [llm.chat(chat, params, **options)[0] for chat in chats]
    plain.check(outputs)
    opening, second_turn, other_question = outputs
    prompt = opening.prompt_token_ids
    assert second_turn.prompt_token_ids[: len(prompt)] != prompt, "the template rewrites the prompt's end"
    assert second_turn.num_cached_tokens >= whole_blocks(len(prompt) - 8)
    picture_end = len(prompt) - prompt[::-1].index(image_token)
    assert other_question.num_cached_tokens >= whole_blocks(picture_end) > BLOCK
