"""Each sampling parameter, against transformers' model and logits processors."""

from collections import Counter

import pytest
import torch
import transformers as hf

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError
from mirada.ops.cpu import CpuOps, instruction_sets
from tests.tiny import build, edit_json

PROMPT = "Some words to go on from"


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def logits_of(tiny_llama):
    model = hf.AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32).requires_grad_(False)
    return lambda ids: model(torch.tensor([ids])).logits[0]


def answer(llm, **fields):
    return llm.generate(PROMPT, SamplingParams(**{"temperature": 0} | fields))[0].outputs[0]


def ids_of(llm, text):
    return llm.get_tokenizer().encode(text)


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_filters_cut_a_flat_vocabulary_where_a_sort_does(instruction_set):
    """The logits rise with the id, so the number 0 draws the least likely token that is kept."""
    size = 151_936
    logits = torch.linspace(-8, 0, size)
    filters = [(0, 0.9), (0, 0.25), (100_000, 1), (300, 0.5), (256, 1), (257, 1)]
    expected = []
    for top_k, top_p in filters:
        mass = logits.double().exp().flip(0)[: top_k or size].cumsum(0)
        expected.append(size - 1 - int((mass < top_p * mass[-1]).sum()))
    settings = torch.tensor([(1, top_k, top_p, 0, 0) for top_k, top_p in filters], dtype=torch.float64)
    ops = CpuOps(instruction_set, 2, "float32")
    assert ops.sample(logits.repeat(len(filters), 1), settings).tolist() == expected
    assert [int(ops.sample(logits[None], row[None])) for row in settings] == expected


def adjusted(logits, prompt, generated, params):
    logits, everything = logits.clone(), torch.tensor([prompt + generated])
    for token, bias in (params.logit_bias or {}).items():
        logits[token] += bias
    logits = hf.RepetitionPenaltyLogitsProcessor(float(params.repetition_penalty))(everything, logits[None])[0]
    for token, count in Counter(generated).items():
        logits[token] -= params.presence_penalty + count * params.frequency_penalty
    if params.allowed_token_ids:
        logits[sorted(set(range(len(logits))) - set(params.allowed_token_ids))] = -torch.inf
    return logits


FEW = {"allowed_token_ids": list(range(64, 76))}  # so that tokens repeat


@pytest.mark.parametrize(
    ("base", "fields"),
    [
        ({}, FEW),
        ({}, {"logit_bias": {5: 4.0, 70: 3.0, 9: -100}}),
        ({}, {"repetition_penalty": 0.5}),
        (FEW, {"repetition_penalty": 3}),
        (FEW, {"presence_penalty": 1.5}),
        (FEW, {"presence_penalty": -1.5}),
        (FEW, {"frequency_penalty": 0.7}),
        (
            FEW,
            {"logit_bias": {65: 6, 66: -2}, "repetition_penalty": 2, "presence_penalty": 1, "frequency_penalty": 0.3},
        ),
    ],
    ids=str,
)
def test_biases_penalties_and_masks(llm, logits_of, base, fields):
    common = {"temperature": 0, "max_tokens": 40, "ignore_eos": True, **base}
    prompt, tokens = ids_of(llm, PROMPT), answer(llm, **common, **fields).token_ids
    rows, params = logits_of(prompt + tokens)[len(prompt) - 1 : -1], SamplingParams(**common, **fields)
    assert tokens == [int(adjusted(row, prompt, tokens[:at], params).argmax()) for at, row in enumerate(rows)]
    assert tokens != answer(llm, **common).token_ids


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.6},
        {"top_k": 5},
        {"top_p": 0.5},
        {"min_p": 0.2},
        {"temperature": 1.5, "min_p": 0.1, "top_k": 12, "top_p": 0.7},
    ],
    ids=str,
)
def test_distribution(llm, logits_of, fields):
    params = SamplingParams(n=100, max_tokens=1, **fields)
    warpers = [hf.TemperatureLogitsWarper(params.temperature), hf.MinPLogitsWarper(params.min_p)]
    warpers += [hf.TopKLogitsWarper(params.top_k or 1000), hf.TopPLogitsWarper(params.top_p)]  # in vLLM's order
    chances = hf.LogitsProcessorList(warpers)(None, logits_of(ids_of(llm, "a"))[-1:])[0].softmax(0)
    outputs = llm.generate(["a"] * 30, [params.clone(seed=seed) for seed in range(30)])
    drawn = torch.tensor([each.token_ids[0] for output in outputs for each in output.outputs])
    counts, expected = drawn.bincount(minlength=len(chances)), chances * len(drawn)
    assert counts[chances == 0].sum() == 0
    common = expected >= 10  # the rest share a bin
    chi_square = ((counts - expected)[common] ** 2 / expected[common]).sum()
    chi_square += (counts - expected)[~common].sum() ** 2 / expected[~common].sum().clamp(min=1)
    assert common.sum() >= 3
    assert torch.special.gammaincc(common.sum() / 2, chi_square / 2) > 1e-3


def test_logprobs_are_the_models_own(llm, logits_of):
    params = SamplingParams(seed=0, temperature=2, logit_bias={7: 9}, logprobs=4, prompt_logprobs=2, ignore_eos=True)
    output = llm.generate(PROMPT * 2, params)[0]  # more prompt tokens than are scored at once
    prompt, (each,) = output.prompt_token_ids, output.outputs
    ids = prompt + each.token_ids
    rows = logits_of(ids).log_softmax(1)[:-1]
    assert output.prompt_logprobs[0] is None
    for at, (row, given) in enumerate(zip(rows, output.prompt_logprobs[1:] + each.logprobs, strict=True), start=1):
        order = row.argsort(descending=True).tolist()
        assert list(given) == list(dict.fromkeys([ids[at], *order[: 2 if at < len(prompt) else 4]]))
        for token, entry in given.items():
            assert entry.logprob == pytest.approx(row[token].item(), abs=1e-4)
            assert entry.rank == order.index(token) + 1
            assert entry.decoded_token == llm.get_tokenizer().decode([token])
    assert each.cumulative_logprob == pytest.approx(sum(row[next(iter(row))].logprob for row in each.logprobs))
    assert [len(row) for row in answer(llm, logprobs=0, max_tokens=2).logprobs] == [1, 1]
    assert (answer(llm).logprobs, answer(llm).cumulative_logprob) == (None, None)


def test_seeds_and_n(llm, tiny_llama):
    def tokens(engine, **fields):
        outputs = engine.generate(PROMPT, SamplingParams(**fields))[0].outputs
        assert [each.index for each in outputs] == list(range(fields.get("n", 1)))
        return [tuple(each.token_ids) for each in outputs]

    assert tokens(llm, seed=1, n=3) == tokens(llm, seed=1, n=3)
    assert len({*tokens(llm, seed=1, n=3), *tokens(llm, seed=2, n=3)}) == 6
    assert tokens(llm) != tokens(llm)
    assert tokens(llm, seed=-1) != tokens(llm, seed=-1)
    first, again, other = (tokens(LLM(tiny_llama, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_end_tokens(llm):
    end = llm.get_tokenizer().eos_token_id
    eager = {"logit_bias": {end: 100}, "max_tokens": 5}
    each = answer(llm, **eager)
    assert (each.token_ids, each.text, each.finish_reason, each.stop_reason) == ([end], "", "stop", None)
    assert answer(llm, **eager, min_tokens=3).token_ids == [*answer(llm).token_ids[:3], end]
    each = answer(llm, **eager, ignore_eos=True)
    assert (each.token_ids, each.text, each.finish_reason) == ([end] * 5, "", "length")
    assert answer(llm, **eager, ignore_eos=True, skip_special_tokens=False).text == "<|im_end|>" * 5
    assert answer(llm, **eager, ignore_eos=True, min_tokens=3).token_ids == [*answer(llm).token_ids[:3], end, end]


def test_stop_tokens_and_strings(llm):
    (a,) = ids_of(llm, "a")

    def ending(**fields):
        each = answer(llm, logit_bias={a: 100}, **fields)
        return each.text, len(each.token_ids), each.finish_reason, each.stop_reason

    assert ending() == ("a" * 16, 16, "length", None)
    assert ending(stop_token_ids=[a], ignore_eos=True) == ("", 1, "stop", a)
    assert ending(stop_token_ids=[a], include_stop_str_in_output=True) == ("a", 1, "stop", a)
    assert ending(stop_token_ids=[a], min_tokens=2)[1:] == (3, "stop", a)
    assert ending(stop="aaa", max_tokens=3) == ("", 3, "stop", "aaa")
    assert ending(stop=["b", "aaa"], include_stop_str_in_output=True) == ("aaa", 3, "stop", "aaa")
    assert ending(stop="aa", min_tokens=4) == ("aaa", 5, "stop", "aa")


@pytest.mark.parametrize(
    ("order", "words", "text"),
    [
        ("abc", ["a"], "bbbbbb"),
        ("abc", ["aaa"], "aabaab"),
        ("abc", [" aa", "ab"], "acacac"),
        ("mbc", ["mm"], "mbmbmb"),  # the prompt's last letter does not count
        ("\n c", ["\n"], "      "),
    ],
)
def test_bad_words(llm, order, words, text):
    bias = dict(zip(ids_of(llm, order), (100, 70, 40), strict=True))
    assert answer(llm, logit_bias=bias, bad_words=words, max_tokens=6).text == text


def test_the_checkpoints_defaults_apply_without_parameters(tmp_path):
    folder = build("llama", tmp_path)
    edit_json(folder / "generation_config.json", lambda values: values.update(top_k=1, max_new_tokens=5))
    with LLM(folder) as llm:
        assert llm.generate(PROMPT)[0].outputs[0].token_ids == answer(llm).token_ids[:5]


OUT_OF_RANGE = {
    "n": [0, 129, 1.5, True],
    "temperature": [-0.1, float("nan"), float("inf"), "1"],
    "top_p": [0, 1.1],
    "top_k": [-2, 0.5],
    "min_p": [-0.1, 1.1],
    "seed": [2**64, "x"],
    "presence_penalty": [2.1],
    "frequency_penalty": [-2.1],
    "repetition_penalty": [0],
    "max_tokens": [0],
    "min_tokens": [-1, 17],
    "stop": ["", [1]],
    "stop_token_ids": [[-1], "a", [320]],
    "ignore_eos": ["yes"],
    "logprobs": [21, True],
    "prompt_logprobs": [-2],
    "logit_bias": [{"a": 1}, {1: float("nan")}, [1], {320: 1}],
    "allowed_token_ids": [[], [320]],
    "bad_words": [[""]],
}


@pytest.mark.parametrize(("name", "value"), [(name, v) for name, values in OUT_OF_RANGE.items() for v in values])
def test_out_of_range(llm, name, value):
    with pytest.raises(RequestError, match=f"^{name} must be ") as caught:
        answer(llm, **{name: value})
    assert caught.value.field == name


def test_parameters_are_checked_again_after_a_change(llm):
    params = SamplingParams()
    params.top_p = 7
    with pytest.raises(RequestError, match="top_p"):
        llm.generate(PROMPT, params)
