"""What a CUDA graph cannot hold, looked for in every family's captured steps. A CPU would forgive all of it."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

triton = pytest.importorskip("triton")

from mirada import LLM, SamplingParams  # noqa: E402
from mirada.ops.cuda import graphs  # noqa: E402
from mirada.ops.cuda.backend import CudaOps  # noqa: E402
from tests import tiny  # noqa: E402
from tests.gpu.test_triton_models import MEDIA, MODELS  # noqa: E402
from tests.tiny import eagle  # noqa: E402

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="a card refuses these by itself")

WAITING = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "_unique2", "unique_consecutive", "lift_fresh"}
"""They read a value on the host, or the last one brings a value from it."""


class Watch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.faults = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        masks = name.startswith("index") and isinstance(args[1], list | tuple) and args[1]
        if name in WAITING or any(mask is not None and mask.dtype == torch.bool for mask in masks or ()):
            self.faults.add(name)
        return func(*args, **(kwargs or {}))


@pytest.fixture
def watches(monkeypatch):
    """One for each capture. No kernel runs, so all numbers are meaningless."""
    watches = []

    def watched(self, step, overwrites):
        watches.append(watch := Watch())
        with watch, pytest.MonkeyPatch.context() as patch:
            for name in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, name, lambda _, name=name: watch.faults.add(name))
            step()
        return step

    monkeypatch.setenv("MIRADA_KERNELS", "triton")
    monkeypatch.setattr(graphs.ImitatedGraphs, "__call__", watched)
    monkeypatch.setattr(triton.KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)  # NaN would end the request.
    monkeypatch.setattr(CudaOps, "sample", lambda _, logits, settings: torch.full([len(logits)], 64))
    return watches


@pytest.mark.parametrize(
    "step",
    [lambda x: x * int(x[0]), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0]), lambda x: (x.tolist(), x)[1]],
)
def test_the_watch_sees_it(step, watches):
    graphs.ImitatedGraphs(lambda: True)(lambda: step(torch.ones(2)), ())
    assert watches[0].faults


@pytest.mark.parametrize("model", MODELS)
def test_no_captured_step_waits_for_the_card_or_takes_values_from_the_host(model, watches, tmp_path):
    name, options, modalities = MODELS[model]
    folder, settings = tiny.build(name, tmp_path, **options), {"device": "cpu", "threads": 1, "max_model_len": 128}
    if model == "qwen2":
        head = eagle.build(tmp_path / "head", eagle_aux_hidden_state_layer_ids=[0, 1, 1])
        settings["speculative_config"] = {"model": head}
    with LLM(folder, **settings) as llm:
        text = "".join(llm.engine.layout.placeholders[kind] for kind in modalities) + "A?"
        prompt = {"prompt": text, "multi_modal_data": {kind: MEDIA[kind] for kind in modalities}}
        llm.generate(prompt, SamplingParams(max_tokens=3, ignore_eos=True))
    assert len(watches) >= 2
    assert not any(watch.faults for watch in watches)
