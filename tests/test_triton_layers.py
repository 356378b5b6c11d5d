import torch

from mirada.ops.cuda import activations, norms, rotary
from tests.triton_checks import meta


def compile_cases(capability):
    norms.norm(meta(4096, 2048), meta(2048), None, 1e-6, meta(4096, 2048))
    activations.activated(meta(4096, 2048), "gelu", True)
    rotary.rotate(meta(40, 16, 72), meta(40, 72, dtype=torch.float32))
