"""An expert moves as the bytes that its back end packed."""

import pytest
import torch

from mirada.checkpoint.formats.codes import Coded
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.cuda import flashinfer_experts
from mirada.ops.cuda.backend import CudaOps
from mirada.ops.interface import Expert, Projection, Routing
from mirada.ops.reference import ReferenceOps
from tests.gpu.test_triton_experts import make_experts, stand_in  # noqa: F401
from tests.support.triton_checks import DEVICE

WIDTH, HIDDEN = 128, 64


def on_a_grid(outputs, inputs):
    """As AWQ has them."""
    steps, zeros = 0.01 + torch.rand(outputs, inputs // 32) / 50, torch.randint(16, (outputs, inputs // 32))
    return Projection(Coded(torch.randint(16, (outputs, inputs)).byte(), steps, -zeros * steps, 4, 32))


def check_moving(ops, experts):
    source, target = ops.pack_experts(experts[:2]), ops.pack_experts(experts[2:])
    x = ops.constant(torch.randn(3, WIDTH))

    def output(packed, index):
        chosen = torch.full((3, 1), index, dtype=torch.int32, device=ops.device)
        return ops.experts(x, packed, "silu", Routing(chosen, torch.ones_like(chosen).float()), torch.zeros_like(x))

    wanted, neighbour = output(source, 1), output(target, 1)
    assert not output(target, 0).equal(wanted)
    for old, new in zip(ops.expert_tensors(target, 0), ops.expert_tensors(source, 1), strict=True):
        old.view(-1).view(torch.uint8).copy_(new.view(-1).view(torch.uint8))
    assert output(target, 0).equal(wanted) and output(target, 1).equal(neighbour)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("precision", ["float32", "int16", "int12", "int8", "int4", "awq"])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_native(instruction_set, precision):
    if precision == "awq":
        shapes = [(HIDDEN, WIDTH), (HIDDEN, WIDTH), (WIDTH, HIDDEN)]
        check_moving(CpuOps(instruction_set, 1, "int12"), [Expert(*(on_a_grid(*s) for s in shapes)) for _ in range(4)])
    else:
        check_moving(CpuOps(instruction_set, 1, precision), make_experts(4, WIDTH, HIDDEN))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_reference(dtype):
    check_moving(ReferenceOps(torch.device("cpu"), dtype), make_experts(4, WIDTH, HIDDEN))


@pytest.mark.gpu
@pytest.mark.parametrize("block", [None, (128, 128)], ids=["plain", "fp8"])
def test_triton(block):
    check_moving(CudaOps(DEVICE, torch.float16), make_experts(4, WIDTH, HIDDEN, block))


@pytest.mark.gpu
@pytest.mark.usefixtures("stand_in")
def test_flashinfer_on_a_stand_in():
    check_moving(CudaOps(DEVICE, torch.float16, experts=flashinfer_experts), make_experts(4, WIDTH, HIDDEN))
