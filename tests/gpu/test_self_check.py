"""A kernel or a graph that fails on a user's card costs speed, and never the right answer."""

import logging

import pytest
import torch

pytest.importorskip("triton")

from mirada import LLM, SamplingParams
from mirada.ops.cuda import attention, checks, experts, graphs, matrices
from mirada.ops.cuda.backend import CudaOps
from mirada.ops.cuda.comparing import check_alike
from mirada.ops.cuda.kernels import norms, sampling
from mirada.ops.interface import Router, Routing
from tests import tiny
from tests.gpu.test_triton_models import MEDIA, MODELS
from tests.support.triton_checks import DEVICE

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

SMALL = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 2, "kv_cache_memory_bytes": 1 << 18}
PARAMS = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True, logprobs=3)
Recorder = graphs.Graphs if DEVICE.type == "cuda" else graphs.ImitatedGraphs


@pytest.fixture(autouse=True)
def on_the_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "caches"))
    monkeypatch.setattr(CudaOps, "warms_up_anywhere", True)
    monkeypatch.setattr(graphs, "TOWER_SIZES", (16, 32))


def answer(folder, kernels, prompt="Hi", **settings):
    device = DEVICE.type if kernels == "triton" else "cpu"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MIRADA_KERNELS", kernels)
        with LLM(folder, device=device, dtype="float32", threads=1, **SMALL | settings) as llm:
            [output] = llm.generate(prompt, PARAMS)[0].outputs
    return {(place, token): one.logprob for place, entry in enumerate(output.logprobs) for token, one in entry.items()}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tiny.build("qwen3_moe", tmp_path_factory.mktemp("moe"), num_hidden_layers=1)
    return folder, pytest.approx(answer(folder, "reference"), abs=1e-4)


def warnings(caplog):
    return [record for record in caplog.records if record.levelno >= logging.WARNING]


def failing(kernel):
    def fail(*_, **__):
        raise RuntimeError("out of resource: shared memory")

    return fail


def negated(kernel):
    return lambda *arguments, **named: -kernel(*arguments, **named)


def one_row_of_nan(kernel):
    def spoilt(*arguments, **named):
        result = kernel(*arguments, **named)
        result[0].fill_(torch.nan)
        return result

    return spoilt


def doing_nothing(kernel):
    return lambda *_: None


def forgetting_the_cache(kernel):
    def prepare(qkv, weights, table, cache, batch):
        return kernel(qkv, weights, table, attention.KeysAndValues(*map(torch.zeros_like, cache)), batch)

    return prepare


@pytest.mark.parametrize(
    ("module", "kernel", "fault", "operations"),
    [
        (attention, "paged_attention", failing, {"paged_attention"}),
        (attention, "prepare_attention", forgetting_the_cache, {"prepare_attention"}),
        (norms, "norm", one_row_of_nan, {"norm", "add_and_norm"}),
        (matrices, "linear", negated, {"linear"}),
        (experts, "experts", doing_nothing, {"experts"}),
        (sampling, "sample", negated, {"sample"}),
    ],
)
def test_a_faulty_kernel_is_replaced_and_named(module, kernel, fault, operations, model, monkeypatch, caplog):
    folder, expected = model
    monkeypatch.setattr(module, kernel, fault(getattr(module, kernel)))
    assert answer(folder, "triton") == expected
    assert {record.args[0] for record in warnings(caplog)} == operations
    assert all(record.exc_info for record in warnings(caplog))


def test_a_faulty_kernel_of_the_tower_is_replaced(tmp_path, monkeypatch, caplog):
    folder = tiny.build("qwen3_vl", tmp_path, **MODELS["qwen3_vl"][1])
    prompt = {"prompt": "<|image_pad|>?", "multi_modal_data": {"image": MEDIA["image"]}}
    settings = {"mm_processor_kwargs": {"min_pixels": 1, "max_pixels": 1024}, "limit_mm_per_prompt": {"video": 0}}
    expected = answer(folder, "reference", prompt, **settings)
    monkeypatch.setattr(attention, "attention", negated(attention.attention))
    assert answer(folder, "triton", prompt, **settings) == pytest.approx(expected, abs=1e-4)
    assert [record.args[0] for record in warnings(caplog)] == ["attention"]


def test_a_pass_is_remembered_and_requests_record_nothing(model, monkeypatch, caplog):
    folder, expected = model
    comparisons = []
    monkeypatch.setattr(checks, "check_alike", lambda *given: comparisons.append(check_alike(*given)))
    assert answer(folder, "triton") == expected
    assert comparisons
    comparisons.clear()

    generate = LLM.generate

    def without_recording(*arguments):
        monkeypatch.setattr(graphs.Recorder, "__call__", failing(None))
        return generate(*arguments)

    monkeypatch.setattr(LLM, "generate", without_recording)
    assert answer(folder, "triton") == expected
    assert not comparisons
    assert not warnings(caplog)


def test_a_failure_is_not_remembered_as_a_pass(model, monkeypatch):
    folder, expected = model
    monkeypatch.setattr(attention, "paged_attention", negated(attention.paged_attention))
    assert [answer(folder, "triton") for _ in range(2)] == [expected] * 2


@pytest.mark.parametrize(("runner_up", "replaced"), [(0.0, False), (-0.1, True)])
def test_only_experts_that_tie_may_be_swapped(runner_up, replaced, monkeypatch, caplog):
    logits = torch.tensor([[2.0, -2.0, -9.0]], device=DEVICE)
    bias = torch.tensor([0.0, runner_up, -1.0], device=DEVICE) - logits[0].sigmoid()
    router = Router(picks=1, renormalise=False, sigmoid=True, bias=bias)
    ops = CudaOps(DEVICE, torch.float32)
    other = 1 - experts.route(logits, router).chosen
    monkeypatch.setattr(experts, "route", lambda *_: Routing(other, logits.sigmoid().gather(1, other.long())))
    with ops.checking():
        ops.route(logits, router)
    assert bool(warnings(caplog)) == replaced


def test_logits_that_overflow_are_not_blamed_on_the_sampler(caplog):
    logits = torch.tensor([[1.0, torch.nan, 2.0], [1.0, 3.0, 2.0]], device=DEVICE)
    greedy = torch.tensor([[0, 0, 1, 0, 0.5]] * 2, dtype=torch.float64, device=DEVICE)
    ops = CudaOps(DEVICE, torch.float32)
    with ops.checking():
        assert ops.sample(logits, greedy)[1] == 1
    assert not warnings(caplog)


@torch.inference_mode()
def test_a_graph_that_leaves_its_output_unwritten_is_dropped(monkeypatch, caplog):
    out = torch.zeros(4, device=DEVICE)
    monkeypatch.setattr(Recorder, "_capture", lambda self, computation: lambda: out)
    replays = CudaOps(DEVICE, torch.float32).decoder_replays(4)
    assert replays.run("ones", lambda: out.fill_(1)).tolist() == [1] * 4
    [record] = warnings(caplog)
    assert "wrong result" in record.message


def wrong_replay(capture):
    return lambda self, computation: negated(capture(self, computation))


@pytest.mark.parametrize("fault", [failing, wrong_replay])
def test_a_faulty_graph_is_dropped(fault, model, monkeypatch, caplog):
    folder, expected = model
    monkeypatch.setattr(Recorder, "_capture", fault(Recorder._capture))
    assert answer(folder, "triton") == expected
    [record] = warnings(caplog)
    assert "CUDA graph" in record.message


@pytest.mark.parametrize("fault", [None, failing, wrong_replay])
@torch.inference_mode()
def test_a_rank_whose_capture_fails_stays_in_step_with_the_others(fault, monkeypatch):
    """A step holds collectives, so the card must run it equally often on every rank."""
    if fault:
        monkeypatch.setattr(Recorder, "_capture", fault(Recorder._capture))
    replays = CudaOps(DEVICE, torch.float32).decoder_replays(4)
    runs = torch.zeros(1, device=DEVICE)
    x = torch.ones(4, device=DEVICE)

    def step():
        runs.add_(1)
        return x.mul_(2)

    assert [replays.run(key, step, overwrites=[x])[0].item() for key in "aba"] == [2, 4, 8]
    assert runs.item() == 3 + 3 + 1
