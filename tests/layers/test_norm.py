"""Norms that multiply by 1 + weight, in 16 bits."""

import pytest
import torch
import transformers

from mirada.checkpoint.weights import RandomWeights
from mirada.layers.basic import Norm
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_offset_is_added_in_float32(dtype, monkeypatch):
    torch.manual_seed(0)
    weight = (torch.randn(256) / 10).to(dtype)
    x = torch.randn(5, 256).to(dtype)
    theirs = transformers.models.gemma3.modeling_gemma3.Gemma3RMSNorm(256, eps=1e-6)
    theirs.weight.data = weight
    monkeypatch.setattr(Loader, "tensor", lambda *_: weight)
    loader = Loader(ReferenceOps(torch.device("cpu"), dtype), RandomWeights(0)).with_norm_offset(1.0)
    torch.testing.assert_close(Norm(loader, 256, 1e-6)(x), theirs(x), rtol=0, atol=0)
