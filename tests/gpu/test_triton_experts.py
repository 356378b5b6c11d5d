"""The GPU back end's routing and experts, against the reference operations on the same weights."""

import math
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from mirada.core.errors import CheckpointError, SettingError
from mirada.ops.cuda import experts, flashinfer_experts
from mirada.ops.cuda.kernels import routing
from mirada.ops.interface import Expert, Projection, Router, Routing
from mirada.ops.reference import ReferenceOps
from tests.gpu.test_triton_matrices import (
    E4M3,
    EXACT,
    HALVES,
    assert_close,
    keep_as,
    meta_fp8,
    needs_fp8,
    random_weight,
)
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def make_experts(count, width, hidden, block=None):
    shapes = [(hidden, width), (hidden, width), (width, hidden)]
    return [Expert(*(Projection(random_weight(*shape, block)) for shape in shapes)) for _ in range(count)]


def mixed(module, dtype, rows, count, per_row, width, hidden, block=None, activation="silu"):
    """What the module gives, and what it should."""
    layer, (x, before) = make_experts(count, width, hidden, block), torch.randn(2, rows, width).to(dtype)
    chosen, weights = torch.rand(rows, count).topk(per_row).indices.int(), 0.5 + torch.rand(rows, per_row)
    target, packed = before.to(DEVICE, copy=True), module.pack_experts((expert for expert in layer), dtype, DEVICE)
    given = Routing(chosen.to(DEVICE), weights.to(DEVICE))
    assert module.experts(x.to(DEVICE), packed, activation, given, target) is target
    reference = type(EXACT)(EXACT.device, torch.float32)
    layer = reference.pack_experts(layer)
    return target, reference.experts(x.float(), layer, activation, Routing(chosen, weights), before.float()).double()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(
    ("count", "per_row", "renormalise"), [(1, 1, True), (6, 3, False), (7, 7, True), (128, 8, True)]
)
def test_routing(dtype, count, per_row, renormalise):
    logits = torch.stack([torch.randperm(count) / 16 - 3 for _ in range(4)])
    chosen, weights = experts.route(logits.to(DEVICE, dtype), Router(per_row, renormalise))
    expected = EXACT.route(logits, Router(per_row, renormalise))
    assert chosen.cpu().equal(expected.chosen)
    torch.testing.assert_close(weights.cpu(), expected.weights)


@pytest.mark.parametrize("sigmoid", [False, True])
def test_a_biased_router_that_leaves_rows_out(sigmoid):
    layer, x, bias = make_experts(5, 32, 16), torch.randn(40, 32), torch.randn(5) / 4
    wanted, router = (torch.rand(40, 2) < 0.4).float(), Router(2, True, sigmoid, bias, 2.5)
    expected = EXACT.route(x[:, :5], router, wanted[:, 1:])
    routed = experts.route(x[:, :5].to(DEVICE), router._replace(bias=bias.to(DEVICE)), wanted.to(DEVICE)[:, 1:])
    assert routed.chosen.cpu().equal(expected.chosen)
    packed, out = experts.pack_experts(layer, torch.float32, DEVICE), torch.zeros_like(x, device=DEVICE)
    plain = ReferenceOps(torch.device("cpu"), torch.float32)
    exact = plain.experts(x, plain.pack_experts(layer), "silu", expected, torch.zeros_like(x))
    torch.testing.assert_close(experts.experts(x.to(DEVICE), packed, "silu", routed, out).cpu(), exact)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_or_tied_logits_still_name_different_experts():
    logits = [[math.nan] * 5, [math.inf, 0, 0, 0, 0], [-math.inf] * 5, [0, math.nan, 1, math.nan, math.nan], [1] * 5]
    for picked in experts.route(torch.tensor(logits, device=DEVICE), Router(3, True)).chosen.tolist():
        assert len(set(picked) & set(range(5))) == 3


@pytest.mark.parametrize(("pairs", "count", "used"), [(1, 9, 9), (8, 20, 20), (300, 7, 7), (64, 4, 1), (5000, 5, 3)])
def test_each_pair_is_in_one_tile_of_its_expert(pairs, count, used):
    chosen = torch.randperm(count)[torch.randint(used, (pairs, 1))].int()
    order, tiles = (tensor.cpu() for tensor in routing.grouped(chosen.to(DEVICE), count, 16))
    found = [(expert, int(pair)) for expert, first, end in tiles.tolist() for pair in order[first:end][:16]]
    assert found == sorted((expert, pair) for pair, expert in enumerate(chosen.flatten().tolist()))


# One row, then one for each size of tile.
SHAPES = [(1, 9, 3, 40, 17), (9, 4, 2, 144, 136), (40, 3, 2, 48, 80), (150, 2, 2, 32, 16)]
CASES = [(dtype, shape) for dtype in DTYPES for shape in SHAPES if dtype in HALVES or shape[0] in (1, 40)]


@pytest.mark.parametrize(("dtype", "shape"), CASES, ids=str)
@pytest.mark.parametrize(("block", "activation"), [(None, "gelu"), ((12, 128), "silu")], ids=["plain", "widened"])
def test_experts(dtype, shape, block, activation, monkeypatch):
    keep_as(monkeypatch, torch.uint8)
    assert_close(*mixed(experts, dtype, *shape, block, activation), roundings=3)


@needs_fp8
@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("shape", SHAPES[1:3], ids=str)
def test_experts_in_fp8(dtype, shape, monkeypatch):
    keep_as(monkeypatch, E4M3)
    got, expected = mixed(experts, dtype, *shape, (12, 128))
    # Rounding to FP8 costs about 2.7%, and it happens to the inputs of gate, up and down.
    assert (got.cpu() - expected).norm() < 0.07 * expected.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_nan_harms_no_other():
    packed = experts.pack_experts(make_experts(3, 32, 16), torch.float32, DEVICE)
    x = torch.randn(4, 32).to(DEVICE)

    def run():
        return experts.experts(x, packed, "silu", experts.route(x[:, :3], Router(2, True)), torch.zeros_like(x))

    clean = run()
    x[0] = math.nan
    assert run()[1:].equal(clean[1:])


def test_experts_are_packed_one_at_a_time():
    class Layer:
        def __len__(self):
            return 5

        def __iter__(self):
            made = []
            for _ in range(5):
                assert sum(weight() is not None for weight in made) <= 1
                [expert] = make_experts(1, 16, 16)
                made.append(weakref.ref(expert.up.weight))
                yield expert

    assert experts.pack_experts(Layer(), torch.float16, DEVICE).down.weight.shape == (5, 16, 16)


def test_a_layer_that_is_partly_fp8_is_refused():
    with pytest.raises(CheckpointError, match="only some experts"):
        experts.pack_experts(make_experts(1, 16, 16, (128, 128)) + make_experts(1, 16, 16), torch.float16, DEVICE)


def cutlass_fused_moe(x, chosen, shares, fc1, fc2, output_dtype, quant_scales, *, output, use_fused_finalize):
    """Stands in for FlashInfer, which these tests do not run, after the documentation of its version 0.7."""
    assert all(tensor.is_contiguous() for tensor in (x, chosen, shares, fc1, fc2, output))
    assert (chosen.dtype, shares.dtype, output.dtype, quant_scales) == (torch.int32, torch.float32, output_dtype, [])
    linear, gate = torch.einsum("rkoi,ri->rko", fc1[chosen].float(), x.float()).chunk(2, dim=2)
    output.copy_(torch.einsum("rkoi,rki,rk->ro", fc2[chosen].float(), F.silu(gate) * linear, shares))


@pytest.fixture
def stand_in(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", SimpleNamespace(cutlass_fused_moe=cutlass_fused_moe))


def test_the_flashinfer_adapter_on_a_stand_in(stand_in):
    assert_close(*mixed(flashinfer_experts, torch.float16, 7, 4, 2, 32, 24))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"dtype": torch.float32}, "bfloat16 or float16"),
        ({"block": (128, 128)}, "FP8"),
        ({"hidden": 20}, "divisible by 8"),
        ({"activation": "gelu"}, "not gelu"),
    ],
)
def test_the_flashinfer_adapter_refuses(stand_in, changes, words):
    usual = {"dtype": torch.float16, "rows": 1, "count": 2, "per_row": 1, "width": 16, "hidden": 16}
    with pytest.raises(SettingError, match=words):
        mixed(flashinfer_experts, **usual | changes)


def test_without_flashinfer(monkeypatch):
    monkeypatch.setitem(sys.modules, "flashinfer.fused_moe", None)
    with pytest.raises(SettingError, match="pip install flashinfer-python"):
        flashinfer_experts.pack_experts([], torch.float16, DEVICE)


def compile_cases(capability):
    experts.route(meta(64, 64), Router(6, True, True, meta(64, dtype=torch.float32)), meta(64, 2)[:, 1:])
    shapes = [(768, 2048), (768, 2048), (2048, 768)]
    plain, quantised = [Projection(meta(*shape)) for shape in shapes], [meta_fp8(*shape) for shape in shapes]
    for parts in (plain, quantised):
        packed = experts.pack_experts([Expert(*parts)] * 16, torch.bfloat16, torch.device("meta"))
        for rows in (1, 64, 8192):
            experts.experts(
                meta(rows, 2048), packed, "silu", experts.route(meta(rows, 128), Router(8, True)), meta(rows, 2048)
            )
