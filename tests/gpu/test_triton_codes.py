"""The GPU back end's weights of 4 to 8 bits, against the reference operations on the same values."""

import math

import pytest
import torch

from mirada.checkpoint.formats.codes import Coded
from mirada.core.errors import CheckpointError
from mirada.ops.cuda import experts, matrices
from mirada.ops.cuda.backend import CudaOps
from mirada.ops.cuda.kernels import coded
from mirada.ops.cuda.rounding import rounded, rounded_together
from mirada.ops.interface import Expert, Projection, Router, Routing
from mirada.ops.reference import ReferenceOps
from tests.gpu.test_triton_matrices import EXACT, assert_close, random_weight
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = pytest.mark.gpu

HALF = DTYPES[-1]
SLOW_WITHOUT_A_CARD = [pytest.mark.long] * (DEVICE.type != "cuda")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def random_codes(outputs, inputs, bits, group, offsets=True, order=None):
    shape = outputs, math.ceil(inputs / group)
    scales = (0.5 + torch.rand(shape)) * torch.randn(shape).sign() * 4 / 2**bits / math.sqrt(inputs)
    zeros = 2 ** (bits - 1) * (0.6 + 0.8 * torch.rand(shape))
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    return Coded(codes, scales, -zeros * scales if offsets else None, bits, group, order=order)


def check(x, parts, gate=None, activation=None):
    matrix = matrices.pack(parts, gate, x.dtype, DEVICE)
    assert not any("values" in vars(part.stored) for part in parts), "it was dequantised on the way"
    expected = EXACT.linear(x.double(), EXACT.pack(parts, gate), activation)
    assert_close(matrices.linear(x.to(DEVICE), matrix, activation), expected, roundings=3)
    before = torch.randn(len(x) + 1, expected.shape[1] + 8).to(x.dtype)
    around = before.to(DEVICE, copy=True)
    added = matrices.linear(x.to(DEVICE), matrix, activation, around[:-1, :-8])
    assert_close(added, before[:-1, :-8].double() + expected, roundings=3)
    assert around[-1].cpu().equal(before[-1]) and around[:, -8:].cpu().equal(before[:, -8:])
    return matrix


# Rows, inputs, bits and group: one row, each tile, split inputs, and widening; with inputs that end inside a step.
CASES = [
    (1, 2304, 4, 128), (1, 200, 6, 16), (5, 1100, 4, 32), (16, 320, 8, 320), (3, 384, 4, 96), (40, 272, 5, 16),
    (40, 576, 4, 192), (130, 328, 4, 32), (130, 200, 8, 128),
]  # fmt: skip


@pytest.mark.parametrize(
    ("dtype", "rows", "inputs", "bits", "group"),
    [pytest.param(HALF, *case, marks=SLOW_WITHOUT_A_CARD * (case[1] > 500)) for case in CASES]
    + [pytest.param(dtype, *CASES[n], marks=SLOW_WITHOUT_A_CARD) for dtype in DTYPES[:-1] for n in (1, 4, 8)],
    ids=str,
)
def test_products(dtype, rows, inputs, bits, group):
    parts = [
        Projection(random_codes(11, inputs, bits, group, offsets=False)),
        Projection(random_codes(8 if rows == 1 else 60, inputs, bits, group), None),
    ]
    if rows != 40:
        parts[0] = Projection(parts[0].stored, torch.randn(11).bfloat16())
    matrix = check(torch.randn(rows, inputs).to(dtype), parts)
    assert matrix.weight.bits == (4 if bits == 4 else 8)


@pytest.mark.parametrize(("rows", "inputs"), [(1, 256), (4, 256), (4, 1024), (130, 256)])
def test_a_gate_with_an_activation_order(rows, inputs):
    order = torch.randperm(inputs)
    gate, up = (Projection(random_codes(10, inputs, 4, 64, order=order), torch.randn(10).half()) for _ in range(2))
    matrix = check(torch.randn(rows, inputs).to(HALF), [up], gate, "silu")
    assert matrix.weight.words.shape == (20, inputs // 4)


def test_parts_that_are_stored_differently_stay_compact():
    stored = [
        random_codes(8, 256, 4, 32),
        random_codes(8, 256, 6, 16, offsets=False),
        random_weight(4, 256),
        random_codes(8, 256, 4, 128, order=torch.randperm(256)),
        random_codes(4, 256, 4, 128, order=torch.randperm(256)),
    ]
    parts = list(map(Projection, stored))
    x = torch.randn(3, 256).to(HALF)
    matrix = check(x, parts)
    assert [getattr(band.weight, "bits", 16) for band in matrix.weight.matrices] == [8, 16, 4, 4]
    assert_close(matrices.plain_product(x.to(DEVICE), matrix), EXACT.linear(x.double(), EXACT.pack(parts)), 3)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bits", [4, 8])
def test_every_code_is_widened_exactly_in_every_place(dtype, bits):
    codes = (torch.arange(2**bits)[:, None] + 7 * torch.arange(256) // 3) % 2**bits
    stored = Coded(codes.byte(), torch.ones(2**bits, 1), None, bits, 256)
    matrix = matrices.pack([Projection(stored)], None, dtype, DEVICE)
    assert coded.widen(matrix.weight).cpu().float().equal(codes - 2.0 ** (bits - 1))


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (6, 16), (8, 200)])
def test_embed(bits, group):
    table = Projection(random_codes(30, 200, bits, group, order=torch.randperm(200)))
    ids = torch.tensor([29, 0, 7, 7], dtype=torch.int32)
    got = matrices.embed(matrices.pack([table], None, torch.float32, DEVICE), ids.to(DEVICE), torch.float32)
    torch.testing.assert_close(got.cpu(), table.weight[ids])


def coded_expert(width, hidden, bits, group, ordered=False):
    first, second = (torch.randperm(inputs) if ordered else None for inputs in (width, hidden))
    gate, up = (Projection(random_codes(hidden, width, bits, group, order=first)) for _ in range(2))
    return Expert(gate, up, Projection(random_codes(width, hidden, bits, group, order=second)))


@pytest.mark.parametrize(
    ("rows", "bits", "group", "ordered"),
    [(1, 4, 32, False), (9, 4, 64, True)]
    + [pytest.param(*case, marks=SLOW_WITHOUT_A_CARD) for case in ((40, 8, 16, False), (150, 4, 96, False))],
)
def test_experts(rows, bits, group, ordered):
    layer = [coded_expert(96, 80, bits, group, ordered and index > 0) for index in range(3)]
    x, before = torch.randn(2, rows, 96).to(HALF)
    chosen = torch.rand(rows, 3).topk(2).indices.int()
    weights = 0.5 + torch.rand(rows, 2)
    chosen[1:2] = 3
    weights[1:2] = 0
    packed = experts.pack_experts(layer, HALF, DEVICE)
    assert packed.gate_up.weight.bits == packed.down.weight.bits == bits
    routing = Routing(chosen.to(DEVICE), weights.to(DEVICE))
    got = experts.experts(x.to(DEVICE), packed, "silu", routing, before.to(DEVICE, copy=True))
    reference = ReferenceOps(EXACT.device, torch.float32)
    expected = reference.experts(
        x.float(), reference.pack_experts(layer), "silu", Routing(chosen, weights), before.float()
    )
    assert_close(got, expected.double(), roundings=4)


def test_experts_that_no_one_layout_holds_are_refused():
    with pytest.raises(CheckpointError, match="quantised differently"):
        experts.pack_experts([coded_expert(64, 64, 4, 32), coded_expert(64, 64, 8, 32)], HALF, DEVICE)


@pytest.mark.parametrize("broken", [False, True])
def test_the_checks_at_start_cover_codes(broken, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    ops = CudaOps(DEVICE, HALF)
    layer = [coded_expert(64, 64, 4, 32, ordered=True) for _ in range(2)]
    x = torch.randn(2, 64).to(HALF)
    if broken:
        monkeypatch.setattr(coded, "product", lambda x, *_: torch.zeros_like(x))
    with ops.checks.watching():
        y = ops.linear(x.to(DEVICE), ops.pack([layer[0].up]))
        ops.experts(y, ops.pack_experts(layer), "silu", ops.route(y[:, :2], Router(1, True)), torch.zeros_like(y))
    assert ops.checks.all_kernels_stand() != broken
    assert_close(y, x.double() @ layer[0].up.weight.double().T, roundings=3)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="graphs need a card")
@pytest.mark.parametrize("rows", [1, 8, 200])
def test_a_graph_replays_products_and_experts(rows):
    layer = [coded_expert(256, 256, 4, 64, ordered=True) for _ in range(2)]
    matrix = matrices.pack([layer[0].up], None, HALF, DEVICE)
    packed = experts.pack_experts(layer, HALF, DEVICE)
    x = torch.randn(rows, 256, dtype=HALF, device=DEVICE)

    def run():
        y = matrices.linear(x, matrix)
        return experts.experts(y, packed, "silu", experts.route(y[:, :2], Router(1, True)), y.clone())

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = run()
    x.normal_()
    graph.replay()
    assert out.equal(run())


@pytest.mark.parametrize(("quantization", "bits", "group"), [("int4", 4, 32), ("int8", 8, 128)])
def test_rounding_is_closer_than_by_each_groups_range(quantization, bits, group):
    weight = torch.randn(64, 300) * torch.logspace(-3, 0, 64)[:, None]
    weight[3] = 0
    weight[4] = 0.25
    stored = rounded(Projection(weight, role="decoder"), quantization, DEVICE).stored
    assert (stored.bits, stored.group) == (bits, group)
    plain = []
    for part in weight[5:].split(group, dim=1):
        low, high = part.aminmax(dim=1, keepdim=True)
        step = (high - low) / (2**bits - 1)
        plain.append(low + step * ((part - low) / step).round())
    values = stored.values.cpu()
    assert (values - weight)[5:].norm() < (0.95 if bits == 4 else 1) * (torch.cat(plain, dim=1) - weight[5:]).norm()
    assert values[3:5].equal(weight[3:5])


def test_only_what_can_spare_it_is_rounded():
    def bits(stored, role):
        return getattr(rounded(Projection(stored, role=role), "int4", DEVICE).stored, "bits", 16)

    weight = torch.randn(4, 64)
    assert [bits(weight, role) for role in ("decoder", "vocabulary", "tower", None)] == [4, 8, 16, 16]
    fused = [Projection(weight, role=role) for role in ("decoder", "decoder_value")]
    assert [part.stored.bits for part in rounded_together(fused, "int4", DEVICE)] == [8, 8]
    already = Projection(random_codes(4, 64, 4, 64), role="decoder")
    assert rounded(already, "int4", DEVICE) is rounded(already, "int8", DEVICE) is already


def meta_codes(outputs, inputs, bits, group):
    scales = meta(outputs, inputs // group, dtype=torch.float32)
    return Projection(Coded(meta(outputs, inputs, dtype=torch.uint8), scales, None, bits, group))


def compile_cases(capability):
    for bits, group, counts in ((4, 32, (1, 64, 2048)), (8, 16, (16,))):
        up = meta_codes(6144, 2048, bits, group)
        matrix = matrices.pack([up], up, torch.bfloat16, torch.device("meta"))
        for rows in counts:
            matrices.linear(meta(rows, 2048), matrix, "silu")
    matrices.embed(matrix, meta(4, dtype=torch.int32), torch.bfloat16)
    square = meta_codes(768, 768, 4, 32)
    packed = experts.pack_experts([Expert(square, square, square)] * 16, torch.bfloat16, torch.device("meta"))
    routing = Routing(meta(2048, 8, dtype=torch.int32), meta(2048, 8, dtype=torch.float32))
    experts.experts(meta(2048, 768), packed, "silu", routing, meta(2048, 768))
