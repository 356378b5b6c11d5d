"""Adapters on the Triton kernels, in graphs too."""

import pytest
import torch

pytest.importorskip("triton")

from mirada import LLM, SamplingParams
from mirada.ops.cuda.backend import CudaOps
from mirada.ops.cuda.kernels.low_rank import TritonLowRanks
from mirada.ops.low_rank import LowRankSizes
from tests import tiny
from tests.adapters.by_hand import LINEAR, asking, assert_close, make
from tests.support.low_ranks import assert_right
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
ONE_LAYER = {"num_hidden_layers": 1}
SLOW_IN_THE_INTERPRETER = [pytest.param(warm, marks=pytest.mark.long) for warm in (False, True)]


def compile_cases(capability):
    low_ranks = TritonLowRanks(LowRankSizes(2048, [2048, 1024, 1024], 4, 64), torch.bfloat16, torch.device("meta"))
    low_ranks.apply(meta(77, 2048), meta(77, 4096), meta(77, dtype=torch.int32))


@pytest.mark.parametrize("dtype", DTYPES)
def test_updates(dtype):
    assert_right(CudaOps(DEVICE, dtype), TOLERANCES[dtype])


@pytest.mark.parametrize("warm", [True] if DEVICE.type == "cuda" else SLOW_IN_THE_INTERPRETER)
def test_a_model_with_adapters_that_take_turns(warm, tmp_path, monkeypatch, caplog):
    options = {"side": 2, "text": ONE_LAYER, "image_processor": {"do_image_splitting": False}}
    base = tiny.build("smolvlm", tmp_path / "base", **options)
    kinds = [{"use_dora": True}, {"modules": f"{LINEAR}|lm_head|embed_tokens", "whole": "connector"}]
    made = [make(base, tmp_path / str(seed), seed=seed, **kind) for seed, kind in enumerate(kinds)]
    prompts = [asking("A", picture=0), asking("B"), asking("C", picture=0)]
    params = SamplingParams(temperature=0, max_tokens=3, ignore_eos=True, logprobs=5)
    settings = {"dtype": "float32", "threads": 1, "max_num_seqs": 2, "max_num_batched_tokens": 8, "max_model_len": 64}
    settings["kv_cache_memory_bytes"] = 1 << 20

    monkeypatch.setenv("MIRADA_KERNELS", "reference")
    expected = []
    for folder, prompt in zip((made[0].merged, base, made[1].merged), prompts, strict=True):
        with LLM(folder, device="cpu", **settings) as llm:
            expected += llm.chat(prompt, params)

    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    monkeypatch.setattr(CudaOps, "warms_up_anywhere", warm)
    monkeypatch.setattr("mirada.ops.cuda.graphs.TOWER_SIZES", (32,))  # The interpreter would take minutes for them all.
    with LLM(base, device=DEVICE.type, enable_lora=True, **settings) as llm:
        outputs = llm.chat(prompts, params, lora_request=[made[0].request, None, made[1].request])
        assert any("with adapters" in key for key, _ in llm.engine.loop.runner._forward.replays.recorded)
    for output, wanted in zip(outputs, expected, strict=True):
        assert_close(output.outputs[0].logprobs, wanted.outputs[0].logprobs)
    assert not [record.message for record in caplog.records if record.name.startswith("mirada.ops")]
