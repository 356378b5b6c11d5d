"""A prediction changes the number of steps and nothing else."""

import dataclasses
import random

import pytest
import torch
from transformers import NoRepeatNGramLogitsProcessor

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError
from mirada.core.sampling import MAX_PREDICTION_BYTES
from mirada.ops.cpu import instruction_sets
from mirada.scheduler.scheduler import Scheduler
from tests import tiny
from tests.engine.test_speculation import NGRAM, PARAMS, SEEING, SMALL, counted
from tests.tiny import eagle
from tests.tiny.families.qwen3_5 import PUBLISHED

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="equal bits need the native kernels")

# A random model's other tokens are pieces of characters, which no text could predict.
LETTERS = {"allowed_token_ids": list(range(64, 90)), "max_tokens": 50}
PREDICTABLE = [
    *(params.clone(allowed_token_ids=LETTERS["allowed_token_ids"]) for params in PARAMS[:3]),
    *PARAMS[3:],
    SamplingParams(seed=7, allowed_token_ids=[64, 65, 66], extra_args={"no_repeat_ngram_size": 4}, max_tokens=40),
]


@pytest.fixture
def drafts(monkeypatch):
    """For each chunk with drafts from a prediction: how many it had, and how many were accepted."""
    seen = []
    advance = Scheduler.advance

    def advancing(self, step, results):
        for chunk, result in zip(step.chunks, results, strict=True):
            if chunk.is_predicted:
                seen.append((chunk.num_drafts, len(result.token_ids) - 1))
        advance(self, step, results)

    monkeypatch.setattr(Scheduler, "advance", advancing)
    return seen


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, **SMALL) as llm:
        yield llm


def answers(outputs):
    uncounted = {"accepted_prediction_tokens": None, "rejected_prediction_tokens": None}
    return [
        ([dataclasses.replace(one, **uncounted) for one in output.outputs], output.prompt_logprobs)
        for output in outputs
    ]


def nearly(text, rng):
    """With something left out, something put in, and more after its end."""
    cut, added = sorted(rng.randrange(len(text) + 1) for _ in range(2))
    return text[:cut] + text[cut + 2 : added] + "XY" + text[added:] + "abab"


def check_same_answers(plain, predicting, prompt, drafts):
    """Beside requests that bring none."""
    prompts = [prompt] * len(PREDICTABLE)
    expected = plain.generate(prompts, PREDICTABLE)
    rng = random.Random(0)
    texts = [nearly(output.outputs[-1].text, rng) for output in expected]
    for first in (0, 1):
        params = [own.clone(prediction=texts[n] if n % 2 == first else None) for n, own in enumerate(PREDICTABLE)]
        assert answers(predicting.generate(prompts, params)) == answers(expected)
    drafted, accepted = map(sum, zip(*drafts, strict=True))
    assert 50 < accepted < drafted
    assert predicting.engine.loop.scheduler.caches.usage == 0


@pytest.mark.parametrize(
    ("name", "options", "prompt"),
    [
        ("qwen3_vl", {}, SEEING),
        ("qwen3_moe", tiny.RECIPES["qwen3_moe"].variants["window"], "abab " * 8),
        ("qwen3_5", PUBLISHED, "abab " * 8),
    ],
    ids=["image and video", "sliding", "recurrent"],
)
def test_answers_equal_plain_ones_to_the_bit(name, options, prompt, tmp_path, drafts):
    with LLM(tiny.build(name, tmp_path, **options), **SMALL) as llm:
        check_same_answers(llm, llm, prompt, drafts)


def test_pre_emption(llm, tiny_llama, drafts):
    runner = llm.engine.loop.runner
    kv_bytes = 16 * 11 * sum(map(runner.ops.cache_bytes_per_token, runner._decoder.cache_kinds))
    with LLM(tiny_llama, max_num_batched_tokens=16, kv_cache_memory_bytes=kv_bytes, **SMALL) as cramped:
        check_same_answers(llm, cramped, "abab " * 3, drafts)
        assert cramped.engine.loop.scheduler.preemptions


@pytest.mark.parametrize("method", ["ngram", "eagle3"])
def test_beside_speculation(llm, tiny_llama, tmp_path, method, drafts):
    head = {"model": eagle.build(tmp_path, eagle_aux_hidden_state_layer_ids=[0, 1, 2])}
    with LLM(tiny_llama, speculative_config=NGRAM if method == "ngram" else head, **SMALL) as drafting:
        check_same_answers(llm, drafting, "abab", drafts)
        assert method == "eagle3" or counted(drafting, "accepted_tokens") > [0]


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
@pytest.mark.parametrize("layout", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_on_workers(name, layout, tmp_path, drafts):
    with LLM(tiny.build(name, tmp_path), **{layout: 2}, **SMALL) as llm:
        check_same_answers(llm, llm, "abab " * 8, drafts)


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_padded_graphs_and_running_ahead(tmp_path, monkeypatch, drafts):
    """With the GPU's kernels, whose graphs are imitated where there is no GPU."""
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    folder = tiny.build("llama", tmp_path, num_hidden_layers=1)
    params = SamplingParams(seed=0, **LETTERS | {"max_tokens": 9})
    with LLM(folder, kv_cache_memory_bytes=1 << 20, max_num_seqs=2, max_model_len=64, dtype="float32") as llm:
        expected = llm.generate("abc", params)
        predicted = params.clone(prediction=expected[0].outputs[0].text)
        assert answers(llm.generate(["abc"] * 2, [predicted, params])) == answers(expected) * 2
        assert sum(accepted for _, accepted in drafts) > 2


def test_a_right_prediction_saves_most_steps_and_a_wrong_one_wastes_few_rows(llm, drafts):
    params = SamplingParams(seed=0, temperature=5, **LETTERS | {"max_tokens": 400})
    [answer], [other] = (llm.generate("abc", params.clone(seed=seed))[0].outputs for seed in (0, 1))
    assert answer.accepted_prediction_tokens is None

    [right] = llm.generate("abc", params.clone(prediction=answer.text))[0].outputs
    assert (right.text, right.accepted_prediction_tokens, right.rejected_prediction_tokens) == (answer.text, 400, 0)
    assert sum(accepted for _, accepted in drafts) > 370

    drafts.clear()
    [wrong] = llm.generate("abc", params.clone(prediction=other.text))[0].outputs
    assert wrong.text == answer.text
    assert wrong.accepted_prediction_tokens + wrong.rejected_prediction_tokens == 400
    assert wrong.accepted_prediction_tokens < 80  # With 26 letters, some agree by chance.
    assert sum(drafted for drafted, _ in drafts) < 40


def test_what_follows_a_stop_is_not_accepted(llm):
    params = SamplingParams(seed=0, temperature=5, **LETTERS)
    text = llm.generate("abc", params)[0].outputs[0].text
    [cut] = llm.generate("abc", params.clone(prediction=text, stop=text[25:30]))[0].outputs
    assert (cut.text, cut.accepted_prediction_tokens, cut.rejected_prediction_tokens) == (text[:25], 30, 20)


@pytest.mark.parametrize(
    "prediction",
    ["", " ", "\ud800 \x00", "<|im_end|><|image_pad|>" * 9, "a" * MAX_PREDICTION_BYTES],
    ids=["empty", "blank", "not Unicode", "special tokens", "the longest"],
)
def test_any_text_will_do(llm, prediction):
    params = SamplingParams(seed=0, allowed_token_ids=[64, 65], max_tokens=20)
    assert answers(llm.generate("abc", params.clone(prediction=prediction))) == answers(llm.generate("abc", params))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prediction": "é" * (MAX_PREDICTION_BYTES // 2 + 1)}, "prediction must be at most 262144 bytes"),
        ({"prediction": [1, 2]}, "prediction must be a string"),
        ({"extra_args": {"no_repeat_ngram": 3}}, "did you mean 'no_repeat_ngram_size'"),
        ({"extra_args": {"no_repeat_ngram_size": "3"}}, "no_repeat_ngram_size must be an integer"),
        ({"extra_args": 3}, "extra_args must be a dict"),
    ],
)
def test_bad_values_are_refused(fields, message):
    with pytest.raises(RequestError, match=message):
        SamplingParams(**fields)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_repeats_are_banned_as_in_transformers_even_if_they_are_predicted(llm, size):
    """The biases rank the tokens, so each is the first that is not banned. The prompt's runs do not count."""
    ranking = {64 + rank: 100 - 7 * rank for rank in range(13)}
    params = SamplingParams(temperature=0, logit_bias=ranking, max_tokens=12 * size)
    expected = []
    for _ in range(params.max_tokens):
        scores = NoRepeatNGramLogitsProcessor(size)(torch.tensor([expected], dtype=torch.long), torch.zeros(1, 100))
        expected.append(next(token for token in ranking if scores[0, token] == 0))
    text = llm.engine.tokenizer.decode(expected)
    for prediction in (None, "a" * 60, text, text[: 6 * size] * 2):
        banning = params.clone(extra_args={"no_repeat_ngram_size": size}, prediction=prediction)
        assert llm.generate("aaaaaaaa", banning)[0].outputs[0].token_ids == expected
