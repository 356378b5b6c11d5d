"""The native kernels on weights that they round to 4 to 12 bits, against the reference in float64."""

import dataclasses
import functools
import itertools
import math

import pytest
import torch

from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Projection
from tests.ops.test_kernels import STEP, assert_within, exact_product, ints, projection, strided

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")

# Each with the typical error of a product, as a share of its typical size. After a rotation values are normal, and a
# step is the row's largest, some 3.5 deviations, over 2047, 127 or 90. Codes have a scale for each 32 values,
# whose largest is some 2.4 deviations, and searching it gains a tenth.
FORMATS = {
    "int12": ("int12", "decoder", 3.5 / 2047 / math.sqrt(12)),
    "int8": ("int8", "decoder", 3.5 / 127 / math.sqrt(12)),
    "int4": ("int4", "decoder", 0.9 * 2.4 / 7.5 / math.sqrt(12)),
    "int5": ("int4", "decoder_down", 0.9 * 2.4 / 15.5 / math.sqrt(12)),
    "int6": ("int4", "decoder_value", 0.9 * 2.4 / 31.5 / math.sqrt(12)),
    "bytes": ("int8", "tower", 3.5 / 90 * math.sqrt(2 / 12)),
}
# Only AVX2 stops bytes at 90. Elsewhere both sides use all 8 bits, under the largest of 128 values: 2.8 deviations.
WHOLE_BYTES_ERROR = 2.8 / 127 * math.sqrt(2 / 12)
WITHOUT_BYTE_DOT = ("avx2", "generic")  # the others multiply an 8-bit decoder as bytes too


@functools.cache
def ops_for(instruction_set, precision, threads):
    return CpuOps(instruction_set, threads, precision)


@dataclasses.dataclass(frozen=True)
class Format:
    instruction_set: str
    precision: str
    role: str
    error: float

    def layer(self, part, gate=None, threads=2):
        ops = ops_for(self.instruction_set, self.precision, threads)
        return functools.partial(ops.linear, matrix=ops.pack([dataclasses.replace(part, role=self.role)], gate))


@pytest.fixture(params=itertools.product(instruction_sets(), FORMATS), ids="-".join)
def small(request):
    instruction_set, name = request.param
    precision, role, error = FORMATS[name]
    whole = {"bytes": instruction_set != "avx2", "int8": instruction_set not in WITHOUT_BYTE_DOT}.get(name)
    return Format(instruction_set, precision, role, WHOLE_BYTES_ERROR if whole else error)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("outputs", "inputs"), [(33, 9), (17, 63), (47, 64), (130, 257), (40, 512), (256, 256), (33, 1537)]
)
def test_the_error_is_that_of_unbiased_rounding(small, outputs, inputs):
    part, x = projection(outputs, inputs), strided(100, inputs)
    sizes = x.norm(dim=1).outer(part.weight.norm(dim=1)) / math.sqrt(inputs)
    error = ((small.layer(part)(x) - exact_product(x, part)) / sizes).square().mean().sqrt()
    assert error <= 1.1 * math.hypot(small.error, STEP * math.sqrt(inputs / 12))  # with that of 16-bit activations
    has_another_bit = small.precision == "int4" and (
        small.role == "decoder_down" or (small.role == "decoder" and inputs % 256)
    )
    least = (0.25 if has_another_bit else 0.5) * small.error
    assert inputs < 64 or error >= least, "it kept more bits than it was asked to"


def test_rotating_spreads_an_outlier_and_a_common_offset(small):
    part, x = projection(64, 768, bias=False), torch.randn(64, 768)
    for changed in (x + 25 * torch.eye(1, 768), x + 3):
        exact = exact_product(changed, part)
        assert (small.layer(part)(changed) - exact).norm() <= 1.5 * small.error * exact.norm()


@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_large_columns_cost_the_others_little_in_int4(instruction_set):
    """As in trained models, the large weights meet small activations. Left in place, they would multiply the error by
    four."""
    sizes = torch.where(torch.arange(512) % 64 == 0, 30.0, 1.0)
    part, x = Projection(torch.randn(64, 512) * sizes), torch.randn(64, 512) / sizes
    small, exact = Format(instruction_set, *FORMATS["int4"]), exact_product(x, part)
    assert (small.layer(part)(x) - exact).norm() <= 1.5 * small.error * exact.norm()


@pytest.mark.parametrize("inputs", [64, 4096, 65536])
def test_products_of_extreme_rows_do_not_overflow(small, inputs):
    """A row times itself gives the largest sums. A spike in each block is flat once it is rotated."""
    signs, comb = torch.randn(inputs).sign(), torch.eye(1, 64)[0].repeat(inputs // 64)
    rows = torch.stack([torch.ones(inputs), signs, comb, -comb, torch.eye(1, inputs)[0], 0 * signs])
    part = Projection(rows)
    for x in (rows, rows * 1e-25, rows * 1e25):
        sizes = x.double().norm(dim=1).outer(rows.double().norm(dim=1))
        assert_within(
            small.layer(part)(x), exact_product(x, part), (2 * small.error + STEP * math.sqrt(inputs)) * sizes
        )


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_and_spoils_no_other(small, value):
    x, layer = torch.randn(3, 130), small.layer(projection(18, 130))
    clean = layer(x)
    x[1, 4] = value
    assert not layer(x)[1].isfinite().any()
    assert layer(x)[::2].equal(clean[::2])


@pytest.mark.parametrize("threads", [1, 3])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(small, threads):
    x, part, gate = torch.randn(200, 75), projection(210, 75), projection(210, 75)
    whole, layer = small.layer(part, gate, 2)(x, activation="silu"), small.layer(part, gate, threads)
    for rows in (*range(1, 26), 96, 97, 200):
        assert layer(x[-rows:], activation="silu").equal(whole[-rows:]), rows


def test_a_deep_product_has_the_same_bits_in_any_batch(small):
    """Many rows take the depth in chunks and several panels at a time, and few rows take neither."""
    x, part, gate = torch.randn(210, 3000), projection(150, 3000), projection(150, 3000)
    layer = small.layer(part, gate)
    alone = torch.cat([layer(rows, activation="silu") for rows in x.split(3)])
    for rows in (9, 33, 190, 210):
        assert layer(x[:rows], activation="silu").equal(alone[:rows]), rows


@pytest.mark.parametrize(("precision", "name"), [("int8", "int8"), ("int4", "int6")])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_a_small_table_gives_back_its_rows(instruction_set, precision, name):
    ops, weight, ids = ops_for(instruction_set, precision, 2), torch.randn(37, 150).bfloat16(), ints(36, 0, 16, 15)
    got = ops.embed(ops.pack([Projection(weight, role="vocabulary")]), ids)
    assert 0 < (got - weight[ids]).norm() <= FORMATS[name][2] * weight[ids].float().norm()
