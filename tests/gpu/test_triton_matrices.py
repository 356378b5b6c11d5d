"""The GPU back end's plain and FP8 products, against the reference operations on the same weights."""

import math

import pytest
import torch

from mirada.checkpoint.formats.codes import Fp8
from mirada.ops.cuda import matrices
from mirada.ops.cuda.kernels import tiles
from mirada.ops.interface import Projection
from mirada.ops.reference import ReferenceOps
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = pytest.mark.gpu

EXACT = ReferenceOps(torch.device("cpu"), torch.float64)
E4M3 = torch.float8_e4m3fn
HALVES = DTYPES[1:]
needs_fp8 = pytest.mark.skipif(
    DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="this card has no FP8"
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def keep_as(monkeypatch, stored):
    monkeypatch.setattr(matrices, "storage_type", lambda *_: stored)


def random_weight(outputs, inputs, block=None):
    if block is None:
        return (torch.randn(outputs, inputs) / math.sqrt(inputs)).bfloat16()
    scales = (0.5 + torch.rand(math.ceil(outputs / block[0]), math.ceil(inputs / block[1]))) / 64 / math.sqrt(inputs)
    return Fp8((64 * torch.randn(outputs, inputs)).to(E4M3), scales, block)


def on_the_fp8_grid(rows, inputs, dtype):
    """Activations that quantising does not change, with another scale for each row and group."""
    codes = (64 * torch.randn(rows, inputs)).to(E4M3).float()
    codes[:, ::128] = 448
    scales = 2.0 ** torch.randint(-8, -5, (rows, math.ceil(inputs / 128)))
    return (codes * scales.repeat_interleave(128, dim=1)[:, :inputs]).to(dtype)


def assert_close(got, expected, roundings=2):
    """Within that many roundings of the largest value. float32 gets room for its long sums, but not for TF32."""
    bound = 1e-5 if got.dtype == torch.float32 else roundings * torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.cpu().double(), expected, rtol=0, atol=bound * float(expected.abs().max()))


def check_product(x, sizes, block, biased):
    parts = [
        Projection(random_weight(size, x.shape[1], block), torch.randn(size).bfloat16() if biased and index else None)
        for index, size in enumerate(sizes)
    ]
    matrix = matrices.pack(parts, None, x.dtype, DEVICE)
    if block and block[1] == 128:
        assert matrix.weight.itemsize == 1
        assert not any("values" in vars(part.stored) for part in parts), "it was dequantised on the way"
    expected, given = EXACT.linear(x.double(), EXACT.pack(parts)), x.to(DEVICE)
    assert_close(matrices.linear(given, matrix), expected)
    before = torch.randn(len(x) + 1, sum(sizes) + 8).to(x.dtype)
    around = before.to(DEVICE, copy=True)
    target = around[:-1, :-8]
    assert matrices.linear(given, matrix, add_to=target) is target
    assert_close(target, before[:-1, :-8].double() + expected)
    assert around[-1].cpu().equal(before[-1]) and around[:, -8:].cpu().equal(before[:, -8:])


# One for each tile; then split inputs, with a last run that is short; then more than one band of rows.
SHAPES = [(1, (20, 13), 200), (40, (48, 32), 256), (257, (100, 44), 144), (3, (16, 16), 2200), (1100, (8, 130), 16)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [None, (16, 32)], ids=str)
@pytest.mark.parametrize("biased", [False, True])
def test_plain_products(dtype, block, biased):
    check_product(torch.randn(5, 72).to(dtype), (24, 8, 16), block, biased)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("block", [None, (8, 128)], ids=str)
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 22, 2064), (1, 9, 64), (5, 70, 528), (50, 70, 272)])
def test_gates_and_activations(rows, outputs, inputs, block, dtype, monkeypatch):
    keep_as(monkeypatch, torch.uint8)
    gate, up = (Projection(random_weight(outputs, inputs, block), torch.randn(outputs).bfloat16()) for _ in range(2))
    x, before = torch.randn(rows, inputs).to(dtype), torch.randn(rows, outputs).to(dtype)
    for activation, own_gate in (("silu", gate), ("gelu_tanh", None), (None, None)):
        matrix = matrices.pack([up], own_gate, dtype, DEVICE)
        expected = EXACT.linear(x.double(), EXACT.pack([up], own_gate), activation)
        assert_close(matrices.linear(x.to(DEVICE), matrix, activation), expected)
        added = matrices.linear(x.to(DEVICE), matrix, activation, before.to(DEVICE, copy=True))
        assert_close(added, before.double() + expected)


@pytest.mark.parametrize(
    ("dtype", "rows", "sizes", "inputs"),
    [(dtype, *shape) for dtype in DTYPES for shape in SHAPES if dtype in HALVES or shape[0] < 100],
    ids=str,
)
def test_fp8_widened_in_the_kernel(dtype, rows, sizes, inputs, monkeypatch):
    keep_as(monkeypatch, torch.uint8)
    check_product(torch.randn(rows, inputs).to(dtype), sizes, (12, 128), biased=rows != 40)


@needs_fp8
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("rows", "sizes", "inputs"), SHAPES[:4], ids=str)
def test_fp8_times_fp8(dtype, rows, sizes, inputs, monkeypatch):
    keep_as(monkeypatch, E4M3)
    check_product(on_the_fp8_grid(rows, inputs, dtype), sizes, (12, 128), biased=rows != 40)


def test_fp8_that_is_transposed_and_cut_inside_a_block():
    whole, x = random_weight(200, 50, (128, 20)), torch.randn(2, 200)
    matrix = matrices.pack([Projection(whole.t()[25:]), Projection(whole.t()[:25])], None, torch.float32, DEVICE)
    assert matrix.scales is not None
    assert_close(matrices.linear(x.to(DEVICE), matrix), (x.double() @ whole.values.double()).roll(25, dims=1))


@needs_fp8
def test_activations_are_quantised_by_row_and_group():
    x = (torch.randn(19, 300) * torch.logspace(-2, 3, 19)[:, None]).half()
    x[3], x[:, 128:256] = 0, x[:, 128:256] / 16
    codes, scales = tiles.operand(x.to(DEVICE), torch.empty(0, dtype=E4M3, device=DEVICE))
    largest = torch.stack([group.float().abs().amax(1) for group in x.split(128, dim=1)], dim=1)
    torch.testing.assert_close(scales.cpu(), largest / 448, rtol=1e-6, atol=1e-12)
    exact = x.float() / scales.cpu().repeat_interleave(128, dim=1)[:, :300]
    # The interpreter loses the carry when it rounds up to a power of two.
    judged = (exact.abs().frexp().mantissa < 31 / 32) | (DEVICE.type == "cuda")
    torch.testing.assert_close(codes.cpu().float()[judged], exact[judged], rtol=1.001 / 16, atol=2**-9)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_code_is_widened_exactly(dtype, monkeypatch):
    keep_as(monkeypatch, torch.uint8)
    codes = torch.tensor([[code] * 16 for code in range(256) if code % 128 != 127], dtype=torch.uint8).view(E4M3)
    matrix = matrices.pack([Projection(Fp8(codes, torch.ones(2, 1), (128, 128)))], None, dtype, DEVICE)
    assert matrices.linear(torch.eye(16, dtype=dtype, device=DEVICE), matrix).cpu().float().equal(codes.float().T)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("block", [None, (8, 128)], ids=str)
def test_embed(dtype, block):
    table, ids = Projection(random_weight(30, 200, block)), torch.tensor([29, 0, 7, 7], dtype=torch.int32)
    got = matrices.embed(matrices.pack([table], None, dtype, DEVICE), ids.to(DEVICE), dtype)
    assert got.cpu().equal(table.weight[ids].to(dtype))


def meta_fp8(outputs, inputs):
    scales = meta(outputs // 128, inputs // 128, dtype=torch.float32)
    return Projection(Fp8(meta(outputs, inputs, dtype=E4M3), scales, (128, 128)))


def compile_cases(capability):
    for dtype, counts in ((torch.bfloat16, (1, 64, 8192)), (torch.float32, (1,))):
        matrix = matrices.pack([meta_fp8(2048, 6144)], None, dtype, torch.device("meta"))
        assert (matrix.weight.dtype == E4M3) == (capability >= (8, 9) and dtype != torch.float32)
        for rows in counts:
            matrices.linear(meta(rows, 6144, dtype=dtype), matrix, add_to=meta(rows, 2048, dtype=dtype))
    gated = matrices.pack([meta_fp8(6144, 2048)], meta_fp8(6144, 2048), torch.bfloat16, torch.device("meta"))
    matrices.linear(meta(64, 2048), gated, "silu")
