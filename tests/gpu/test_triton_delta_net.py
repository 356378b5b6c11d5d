"""The GPU's Gated DeltaNet against the reference operation, its check at start, and its states in replays."""

import logging

import pytest
import torch

pytest.importorskip("triton")

from mirada import LLM, SamplingParams
from mirada.ops.cuda.backend import CudaOps
from mirada.ops.cuda.kernels import delta_net
from mirada.ops.interface import Batch, DeltaNetInputs
from mirada.ops.reference.delta_net import gated_delta_net
from mirada.runner.profiling import heaviest_step
from tests import tiny
from tests.support.delta_net import batch_of, mixed_step, random_inputs, random_weights
from tests.support.driving import scores
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def compile_cases(capability):
    weights = random_weights(16, 128, 48, 128, device="meta")
    inputs = DeltaNetInputs(*meta(512, 16480).split([10240, 6144, 48, 48], dim=1))
    batch = Batch(None, *(meta(*shape, dtype=torch.int32) for shape in [(512,), (65,), (64,), (64, 1)]), 16)
    delta_net.gated_delta_net(inputs, weights, meta(100, weights.state_size, dtype=torch.float32), batch)


def step_of(sizes, dtype):
    torch.manual_seed(0)
    weights = random_weights(*sizes, device=DEVICE)
    batch = batch_of(mixed_step(6), padding=2, device=DEVICE)
    inputs = random_inputs(weights, len(batch.slots), dtype)
    for part in inputs:
        part[-2:] = torch.nan
    return inputs, weights, torch.randn(10, weights.state_size).to(DEVICE), batch


def assert_as_the_reference(operation, inputs, weights, states, batch):
    expected_states = states.clone()
    expected = gated_delta_net(inputs, weights, expected_states, batch)
    tolerance = max(2 * torch.finfo(expected.dtype).eps, 1e-4)
    torch.testing.assert_close(operation(inputs, weights, states, batch), expected, rtol=tolerance, atol=tolerance)
    torch.testing.assert_close(states, expected_states, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((1, 5, 2, 19, 2), torch.float32), ((2, 16, 4, 16, 4), DTYPES[-1])], ids=str
)
def test_outputs_and_states_are_the_references(sizes, dtype):
    assert_as_the_reference(delta_net.gated_delta_net, *step_of(sizes, dtype))


@pytest.mark.parametrize("faulty", [False, True])
def test_the_check_compares_states_and_leaves_them_alone(faulty, monkeypatch, tmp_path):
    kernel = delta_net.gated_delta_net

    def keeping_no_state(inputs, weights, states, batch):
        return kernel(inputs, weights, states.clone(), batch)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(delta_net, "gated_delta_net", keeping_no_state if faulty else kernel)
    ops = CudaOps(DEVICE, torch.float32)
    with ops.checks.watching():
        assert_as_the_reference(ops.gated_delta_net, *step_of((1, 8, 1, 8), torch.float32))
    assert ops.checks.all_kernels_stand() != faulty


# ---- A step updates the states in place, and a graph tries its step out before it is trusted.

SMALL = {"max_model_len": 32, "max_num_seqs": 3, "kv_cache_memory_bytes": 1 << 19, "dtype": "float32", "threads": 1}
slow_without_a_card = [] if DEVICE.type == "cuda" else [pytest.mark.long]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.build("qwen3_5_text", tmp_path_factory.mktemp("qwen3_5"))


@pytest.mark.parametrize(
    ("warms_up", "tokens", "answers"), [(False, 2, 1), pytest.param(True, 19, 3, marks=slow_without_a_card)]
)
def test_padded_replays_advance_each_state_once(warms_up, tokens, answers, folder, tmp_path, monkeypatch, caplog):
    """Without a warm-up, the interpreter records a step when it first meets its size. A card always warms up.

    With a prompt of over a block, the later answers start from a snapshot.
    """
    prompt = {"prompt_token_ids": list(range(40, 40 + tokens))}
    params = SamplingParams(top_k=1, max_tokens=1 + answers, ignore_eos=True, logprobs=3, n=answers, seed=0)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    with LLM(folder, device="cpu", **SMALL) as llm:
        [expected] = llm.generate(prompt, params)
    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    monkeypatch.setattr(CudaOps, "warms_up_anywhere", warms_up)
    with LLM(folder, device=DEVICE.type, max_num_batched_tokens=20, **SMALL) as llm:
        [output] = llm.generate(prompt, params)
        assert llm.engine.loop.runner._forward.replays.recorded
    for answer, wanted in zip(output.outputs, expected.outputs, strict=True):
        assert answer.token_ids == wanted.token_ids
        assert answer.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=1e-4)
    assert scores(output) == [pytest.approx(entry, abs=1e-4) for entry in scores(expected)]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_measuring_a_step_takes_one_state_however_many_rows_it_has(folder, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    with LLM(folder, device=DEVICE.type, **SMALL) as llm:
        runner = llm.engine.loop.runner
        made = []
        new_cache = runner.ops.new_cache
        monkeypatch.setattr(runner.ops, "new_cache", lambda *sizes: made.append(new_cache(*sizes)) or made[-1])
        heaviest_step(runner.ops, runner._decoder, rows=40, samples=2, additions=0, block_size=16)
    [states] = [cache for cache in made if cache.dim() == 2]
    assert len(states) == 1
    assert torch.isfinite(states).all()
