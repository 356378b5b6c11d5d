"""Recording the experts' load, and balancing it among real worker processes."""

import itertools
import json

import httpx
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.core.errors import RequestError, SettingError
from mirada.core.expert_record import ExpertRecord
from tests import tiny
from tests.support.driving import metric, noise, scores
from tests.support.prompting import tiny_folder
from tests.support.serving import refusal, serving

BASE = {"dtype": "float32", "threads": 1, "max_model_len": 256, "enable_prefix_caching": False}
BALANCED = {"enable_expert_parallel": True, "enable_eplb": True}
ONE, MANY = (SamplingParams(temperature=0, max_tokens=count, ignore_eos=True, logprobs=3) for count in (1, 32))
TOKENS = [40, 41, 42, 40, 41, 77, 40, 90, 41, 40, 55]
PROMPT = {"prompt_token_ids": TOKENS}
ROUTES = [f"/{verb}_expert_distribution_record" for verb in ("start", "stop", "dump")]
long = pytest.mark.long


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("qwen3_moe", tmp_path_factory)


@pytest.fixture(scope="module")
def reference(folder):
    """By layer, how many of these tokens transformers sends to each expert."""
    model, loads = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), {}

    def count(layer):
        return lambda _, __, routed: loads.update({(layer, 0): routed[2].flatten().bincount(minlength=6).tolist()})

    for layer, block in enumerate(model.model.layers):
        if hasattr(block.mlp, "gate"):
            block.mlp.gate.register_forward_hook(count(layer))

    @torch.inference_mode()
    def run(tokens):
        model(torch.tensor([tokens]))
        return dict(loads)

    return run


def loads_of(dumped):
    return {(entry["layer"], entry["pool"]): entry["tokens"] for entry in dumped["pools"]}


def check_recording(llm, reference):
    llm.start_expert_distribution_record()
    [output] = llm.generate(PROMPT, MANY)
    llm.stop_expert_distribution_record()
    llm.generate(PROMPT, ONE)
    assert loads_of(llm.dump_expert_distribution_record()) == reference([*TOKENS, *output.outputs[0].token_ids[:-1]])
    assert not any(map(any, loads_of(llm.dump_expert_distribution_record()).values()))


def check_answers(llm, folder, chats=()):
    """One request alone, and then several. No engine has steps between requests, so experts move in mid-answer."""

    def answers(engine):
        chatted = engine.chat(list(chats), MANY) if chats else []
        return [*engine.generate(PROMPT, MANY), *engine.generate(["Hello", "A much longer one", "7"], MANY), *chatted]

    with LLM(folder, **BASE) as single:
        expected = answers(single)
    moved = metric(llm, "eplb_experts_moved")
    for got, wanted in zip(answers(llm), expected, strict=True):
        assert scores(got) == [pytest.approx(entry, abs=1e-4) for entry in scores(wanted)]
    assert metric(llm, "eplb_experts_moved") >= moved + 8


def test_one_device_counts_as_transformers_routes(folder, reference):
    with LLM(folder, **BASE) as llm:
        llm.generate(PROMPT, MANY)  # records steps for replay, which would count nothing
        check_recording(llm, reference)


def test_a_saved_record_gives_the_first_placement(folder, reference, tmp_path):
    loads, file = reference(TOKENS), tmp_path / "record.json"
    file.write_text(json.dumps(ExpertRecord("tiny", loads).to_json()))
    mean = sum(map(sum, loads.values())) / 2
    in_order = sum(max(sum(load[:3]), sum(load[3:])) for load in loads.values()) / mean
    splits = [
        [max(sum(half), sum(load) - sum(half)) for half in itertools.combinations(load, 3)] for load in loads.values()
    ]
    best = sum(map(min, splits)) / mean
    assert best < in_order - 0.05
    config = {"initial_record": file, "step_interval": 1, "window_size": 1}
    with LLM(folder, tensor_parallel_size=2, eplb_config=config, **BASE, **BALANCED) as llm:
        llm.generate(PROMPT, ONE)
        assert (metric(llm, "eplb_imbalance"), metric(llm, "eplb_experts_moved")) == (pytest.approx(best), 0)
        check_answers(llm, folder)
        check_recording(llm, reference)


OVERLAP = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 2}


@pytest.mark.parametrize(
    ("redundant", "settings"),
    [
        (2, {"data_parallel_size": 2}),
        pytest.param(6, {"data_parallel_size": 2, "tensor_parallel_size": 2, **OVERLAP}, marks=long),
        pytest.param(2, {"data_parallel_size": 2, "pipeline_parallel_size": 2}, marks=long),
    ],
    ids=["dp2", "dp2-tp2-overlap", "dp2-pp2"],
)
def test_answers_stay_while_experts_and_their_copies_move(folder, reference, redundant, settings):
    config = {"num_redundant_experts": redundant, "step_interval": 2, "window_size": 2}
    with LLM(folder, eplb_config=config, **BASE, **BALANCED, **settings) as llm:
        check_answers(llm, folder)
        check_recording(llm, reference)


@long
@pytest.mark.parametrize("name", ["qwen3_vl_moe", "glm4v_moe", "ernie"])
def test_other_families(name, tmp_path):
    folder, config = tiny.build(name, tmp_path), {"num_redundant_experts": 2, "step_interval": 1, "window_size": 8}
    chat = [{"role": "user", "content": [{"type": "image", "image": noise(0, 112, 56)}]}]
    with LLM(folder, tensor_parallel_size=2, eplb_config=config, **BASE, **BALANCED) as llm:
        check_answers(llm, folder, [chat])


def test_another_models_record_is_refused(folder, reference, tmp_path):
    file = tmp_path / "record.json"
    file.write_text(json.dumps(ExpertRecord("other", dict.fromkeys(reference(TOKENS), [1] * 8)).to_json()))
    with pytest.raises(SettingError, match="8 experts in a layer, and the model has 6"):
        LLM(folder, tensor_parallel_size=2, eplb_config={"initial_record": file}, **BASE, **BALANCED)


def test_the_routes(folder, reference, tmp_path):
    with serving(folder, {"api_key": ["key"]}, dtype="float32", enable_prefix_caching=False) as served:
        start, stop, dump = (served.url + route for route in ROUTES)
        for method, url in itertools.product(("GET", "POST"), (start, stop, dump)):
            refusal(httpx.request(method, url), 401)
        with httpx.Client(headers={"authorization": "Bearer key"}, timeout=60) as client:
            for method in ("GET", "POST"):
                for url in (start, stop):
                    client.request(method, url).raise_for_status()
                    client.post(f"{served.url}/v1/completions", json={"prompt": TOKENS, "max_tokens": 1})
                (tmp_path / "record.json").write_bytes(client.request(method, dump).content)
                assert ExpertRecord.read(tmp_path / "record.json").loads == reference(TOKENS)


def test_a_model_without_experts_has_no_record(tiny_llama):
    with LLM(tiny_llama, **BASE) as llm, pytest.raises(RequestError, match="experts"):
        llm.start_expert_distribution_record()
    with serving(tiny_llama) as served:
        for route in ROUTES:
            assert "experts" in refusal(httpx.post(served.url + route))["message"]
