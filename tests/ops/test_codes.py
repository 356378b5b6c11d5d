"""Weights that come as codes: the form itself, and the native kernels on it, against plain sums in float64."""

import dataclasses
import itertools
import math

import pytest
import torch
import torch.nn.functional as F

from mirada.checkpoint.formats.codes import Coded, alike, cut
from mirada.ops.cpu import instruction_sets
from mirada.ops.interface import Expert, Projection, Routing
from tests.ops.test_kernels import STEP, strided
from tests.ops.test_small_weights import ops_for
from tests.support.codes import LAYOUTS, Layout, plain_values


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(params=instruction_sets())
def ops(request):
    return ops_for(request.param, "int12", 2)


def error_of(got, exact):
    return float((got - exact).norm() / exact.norm())


def bound(inputs):
    """A 4-bit weight is some four steps from the centre, and each is off by the rounding of a 16-bit weight. In a short
    row that follows the largest weight, which is some four deviations and becomes 8191."""
    return 6 * max(STEP * math.sqrt(inputs), 4 / 8191) / math.sqrt(12)


@pytest.mark.parametrize("name", LAYOUTS)
def test_rows_columns_and_factors_keep_the_values(name):
    coded = LAYOUTS[name].random(9, 808)
    exact = plain_values(coded)
    rows = torch.tensor([7, 0, 3])
    assert error_of(coded.values, exact) < 1e-6
    assert error_of(coded[rows].values, exact[rows]) < 1e-6
    assert error_of(coded.scaled(torch.tensor(-3.0)).values, -3 * exact) < 1e-6
    for columns in (slice(0, 808), slice(0, 300), slice(384, 808), slice(768, 808), slice(5, 11), slice(5, 400)):
        part = cut(coded, slice(2, 8), columns)
        on_a_group = columns.start % coded.group == 0 and coded.order is None
        assert isinstance(part, Coded) or not on_a_group
        assert error_of(Projection(part).weight, exact[2:8, columns]) < 1e-6


def test_any_two_layouts_are_made_alike_unless_their_orders_differ():
    for first, second in itertools.combinations(LAYOUTS.values(), 2):
        given = [first.random(2, 512), second.random(3, 512)]
        joined = alike(given)
        if first.ordered or second.ordered:
            assert joined is None
            continue
        assert len({(one.bits, one.group, one.offsets is None, one.units is None) for one in joined}) == 1
        for before, after in zip(given, joined, strict=True):
            assert int(after.codes.max()) < 2**after.bits
            assert error_of(plain_values(after), plain_values(before)) < 1e-6


@pytest.mark.parametrize("name", LAYOUTS)
def test_products_and_rows_are_those_of_the_codes(ops, name):
    for inputs in (40, 256, 1000):
        coded, bias = LAYOUTS[name].random(70, inputs), torch.randn(70)
        matrix, exact = ops.pack([Projection(coded, bias)]), plain_values(coded)
        assert error_of(ops.embed(matrix, torch.arange(70).int()), exact) < bound(inputs)
        x = strided(41, inputs)
        whole = ops.linear(x, matrix)
        assert error_of(whole - bias, x.double() @ exact.T) < bound(inputs)
        for rows in range(1, 12):
            assert ops.linear(x[-rows:], matrix).equal(whole[-rows:]), rows


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K"])
def test_a_deep_gated_product_has_the_same_bits_in_any_batch(ops, name):
    up, gate = (Projection(LAYOUTS[name].random(150, 3072)) for _ in range(2))
    matrix, x = ops.pack([up], gate), torch.randn(100, 3072)
    x[::7, 5] = 1e4  # Rows with an outlier have the largest integers.
    alone = torch.cat([ops.linear(row, matrix, "silu") for row in x.split(1)])
    assert ops.linear(x, matrix, "silu").equal(alone)


@pytest.mark.parametrize("bits", [4, 5, 6, 8])
def test_extreme_codes_do_not_overflow(ops, bits):
    """A row times itself gives the largest sums."""
    inputs, middle = 8192, 1 << bits - 1
    codes = torch.tensor([0, 2 * middle - 1, middle, middle], dtype=torch.uint8)[:, None].repeat(1, inputs)
    codes[2, 9] = 0
    coded = Coded(codes, torch.full((4, inputs // 32), 1e-3), None, bits, 32)
    exact, matrix = plain_values(coded), ops.pack([Projection(coded)])
    for copies in (1, 10):
        x = exact.repeat(copies, 1)
        sizes = x.norm(dim=1).outer(exact.norm(dim=1))
        assert ((ops.linear(x.float(), matrix) - x @ exact.T).abs() <= 5 * bound(inputs) * sizes).all()


@pytest.mark.parametrize(
    ("name", "in_the_file"),
    {"Q4_0": 4.5, "Q4_K": 4.5, "Q5_0": 5.5, "Q5_K": 5.5, "Q6_K": 6.5625, "Q8_0": 8.5, "awq": 4.156}.items(),
)
def test_codes_keep_about_their_size(ops, name, in_the_file):
    parts = (Projection(LAYOUTS[name].random(*shape)) for shape in [(2048, 2048)] * 3)
    size = sum(tensor.nbytes for tensor in ops.expert_tensors(ops.pack_experts([Expert(*parts)]), 0))
    assert 8 * size / (3 * 2048**2) <= 1.04 * in_the_file


def test_layouts_may_differ_within_a_product(ops):
    parts = [LAYOUTS[name].random(outputs, 512) for name, outputs in [("Q4_K", 21), ("Q4_K", 12), ("Q6_K", 33)]]
    plain, x = torch.randn(7, 512) / 20, torch.randn(5, 512)
    exact = x.double() @ torch.cat([*map(plain_values, parts), plain]).T
    matrix = ops.pack([Projection(part) for part in (*parts, plain)])
    assert error_of(ops.linear(x, matrix), exact) < bound(512)
    assert error_of(ops.capture(lambda: ops.linear(x, matrix))(), exact) < bound(512)
    gated = ops.pack([Projection(part) for part in parts[:2]], gate=Projection(parts[2]))
    assert error_of(ops.linear(x, gated, "silu"), F.silu(exact[:, 33:66]) * exact[:, :33]) < 2 * bound(512)


def test_each_expert_has_its_own_order_of_columns(ops):
    layout, x = LAYOUTS["gptq-ordered"], torch.randn(20, 128)
    experts = []
    for _ in range(3):
        gate = layout.random(192, 128)
        experts.append([gate, dataclasses.replace(layout.random(192, 128), order=gate.order), layout.random(128, 192)])
    chosen = torch.randint(3, (20, 1)).int()
    packed = ops.pack_experts(Expert(*map(Projection, expert)) for expert in experts)
    got = ops.experts(x, packed, "silu", Routing(chosen, torch.ones(20, 1)), torch.zeros(20, 128))
    for row, index, result in zip(x.double(), chosen, got, strict=True):
        gate, up, down = map(plain_values, experts[index])
        assert error_of(result, down @ (F.silu(gate @ row) * (up @ row))) < 3 * bound(192)


def test_groups_that_the_kernels_lack_are_widened(ops):
    coded, x = Layout(4, 24, offsets=True).random(5, 96), torch.randn(3, 96)
    assert error_of(ops.linear(x, ops.pack([Projection(coded)])), x.double() @ plain_values(coded).T) < bound(96)


def test_codes_that_do_not_fit_are_refused(ops):
    coded = LAYOUTS["Q4_K"].random(4, 512)
    changes = {"group": 64, "scales": coded.scales[:3], "offsets": coded.offsets[:, :1], "units": coded.units[:, :1]}
    for field, value in (changes | {"order": torch.arange(1, 513)}).items():
        with pytest.raises(ValueError, match=r"pack_codes|order"):
            ops.pack([Projection(dataclasses.replace(coded, **{field: value}))])
