"""Each native kernel against the reference operations in float64, in every build and both arithmetics."""

import dataclasses
import functools
import importlib.util
import itertools
import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Batch, Projection
from mirada.ops.reference import ReferenceOps
from mirada.ops.reference.backend import ACTIVATIONS
from mirada.ops.select import select_ops
from mirada.scheduler.caches.full import FullCache

pytestmark = pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")

EXACT = ReferenceOps(torch.device("cpu"), torch.float64)
U = 2.0**-24  # the relative error of one rounding to float32
STEP = 1 / 32760  # the widest gap between a row's integers, as a share of the row's Euclidean length


@dataclasses.dataclass(frozen=True)
class Native:
    instruction_set: str
    integer: bool

    @functools.cache  # noqa: B019
    def on(self, threads):
        return CpuOps(self.instruction_set, threads, "int16" if self.integer else "float32")


@pytest.fixture(
    params=itertools.product(instruction_sets(), (False, True)),
    ids=lambda param: f"{param[0]}-{'int16' if param[1] else 'float32'}",
)
def native(request):
    return Native(*request.param)


@pytest.fixture
def ops(native):
    return native.on(2)


@pytest.fixture(params=instruction_sets())
def floats(request):
    """For the kernels that are the same in both arithmetics."""
    return Native(request.param, False).on(2)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


def strided(rows, *shape):
    """Random rows with NaN between them, as models pass slices of a wider output."""
    width = math.prod(shape)
    x = torch.full((rows, width + 5), torch.nan)[:, 2 : 2 + width].view(rows, *shape)
    return x.copy_(torch.randn(rows, *shape))


def assert_within(got, expected, bound):
    assert got.shape == expected.shape
    excess = (got - expected).abs() - bound
    assert (excess <= 0).all(), f"{excess.max():.3g} beyond the bound"


# ---- Matrix products


def projection(outputs, inputs, bias=True):
    return Projection(torch.randn(outputs, inputs) / math.sqrt(inputs), torch.randn(outputs) if bias else None)


def product_bound(x, part, integer):
    """The worst error of x W + b: from rounding both sides to integers, or from a chain of float additions."""
    x, weight = x.double().abs(), part.weight.double().abs()
    size = x @ weight.T + (0 if part.bias is None else part.bias.abs())
    if not integer:
        return (x.shape[1] + 2) * U * size
    x_error, weight_error = (side.norm(dim=1) * STEP / 2 for side in (x, weight))
    rounding = x_error.outer(weight.sum(dim=1) + x.shape[1] * weight_error) + x.sum(dim=1).outer(weight_error)
    return rounding + 16 * U * size


def exact_product(x, part):
    return EXACT.linear(x.double(), EXACT.pack([part]))


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (3, 2), (17, 7), (16, 16), (47, 33), (130, 257), (33, 1537)])
def test_linear(native, ops, outputs, inputs):
    part = projection(outputs, inputs)
    matrix = ops.pack([part])
    for rows in (0, 1, 2, 5, 6, 7, 13, 96, 97, 200):
        x = strided(rows, inputs)
        assert_within(ops.linear(x, matrix), exact_product(x, part), product_bound(x, part, native.integer))


def test_the_typical_error_of_a_product_is_that_of_unbiased_rounding(native, ops):
    x, part = torch.randn(64, 768), projection(64, 768, bias=False)
    x[:, 5] *= 100  # real activations have such outliers
    error = (ops.linear(x, ops.pack([part])) - exact_product(x, part)) / x.norm(dim=1).outer(part.weight.norm(dim=1))
    assert error.square().mean().sqrt() <= (STEP * math.sqrt(2 / 12) if native.integer else 2 * U)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations(floats, activation):
    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([1e-30, 90, -90, 1e4, -1e4, 1e30, -1e30])])[:, None]
    got = floats.linear(x, floats.pack([Projection(torch.ones(1, 1))]), activation)
    # Each is a share of x, or for the sigmoid of 1, which comes from an exponential or an erfc that is good to 2e-7.
    whole = 1 if activation == "sigmoid" else x.abs()
    assert_within(got, ACTIVATIONS[activation](x.double()), (2e-7 + 4 * U) * whole)


@pytest.mark.parametrize("gated", [False, True])
def test_joined_projections_with_an_activation_add_to_their_target(native, ops, gated):
    parts = [projection(5, 37), projection(19, 37, bias=False), projection(3, 37)]
    gate, x, target = projection(27, 37) if gated else None, strided(9, 37), strided(9, 27)
    expected = EXACT.linear(x.double(), EXACT.pack(parts, gate), "silu", target.double())
    bound = torch.cat([product_bound(x, part, native.integer) for part in parts], dim=1)
    if gated:  # silu's slope is at most 1.1, and it is never larger than its argument
        up = EXACT.linear(x.double(), EXACT.pack(parts)).abs() + bound
        bound = bound * exact_product(x, gate).abs() + product_bound(x, gate, native.integer) * up
    assert ops.linear(x, ops.pack(parts, gate), "silu", add_to=target) is target
    assert_within(target, expected, 1.1 * bound + 2 * U * expected.abs())
    assert target._base.isnan().sum() == 9 * 5, "it wrote between the rows"


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
def test_embed_gives_back_what_was_packed(native, ops, dtype):
    weight = torch.randn(37, 19) * torch.logspace(-7, 3, 37)[:, None]  # down to float16's subnormals
    weight, ids = weight.to(dtype), ints(36, 0, 16, 15, 36, 1)
    expected = EXACT.embed(EXACT.pack([Projection(weight)]), ids).float()
    bound = expected.norm(dim=1, keepdim=True) * (STEP / 2 + 4 * U) if native.integer else 0
    assert_within(ops.embed(ops.pack([Projection(weight)]), ids), expected, bound)


@pytest.mark.parametrize("inputs", [2, 3, 64, 4097, 65536])
def test_products_of_extreme_rows_do_not_overflow(native, ops, inputs):
    """A row times itself gives the largest sum that its integers can."""
    spike, signs = torch.eye(1, inputs)[0], torch.randn(inputs).sign()
    rows = torch.stack([torch.ones(inputs), -torch.ones(inputs), signs, spike, -spike, 1e4 * spike + signs, 0 * signs])
    part = Projection(rows)
    matrix = ops.pack([part])
    for x in (rows, rows * 1e-25, rows * 1e25):
        assert_within(ops.linear(x, matrix), exact_product(x, part), product_bound(x, part, native.integer))


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_row_that_is_not_finite_shows_and_spoils_no_other(ops, value):
    x, matrix = torch.randn(3, 21), ops.pack([projection(18, 21)])
    clean = ops.linear(x, matrix)
    x[1, 4] = value
    got = ops.linear(x, matrix)
    assert not got[1].isfinite().any()
    assert got[::2].equal(clean[::2])


# ---- Norms and rotary


@pytest.mark.parametrize("centred", [False, True])
@pytest.mark.parametrize("shape", [(1, 1), (3, 7), (200, 72), (5, 577), (9, 3, 6), (4, 5, 80)])
def test_norm(floats, shape, centred):
    width = shape[-1]
    weight, bias = torch.randn(width), torch.randn(width) if centred else None
    for scale, shift in ((1, 0), (1e-3, 0), (1e15, 0), (1, 30), (0, 0)):
        x = strided(*shape).mul_(scale).add_(shift)
        expected = EXACT.norm(x.double(), weight.double(), bias.double() if centred else None, 1e-5)
        spread = (x.double().var(-1, correction=0) if centred else x.double().square().mean(-1)).add(1e-5).sqrt()
        # Sums err by about sqrt(width) roundings, of the size that values have before the mean is taken off.
        size = (x.abs().amax(-1) / spread)[..., None] * weight.abs()
        assert_within(
            floats.norm(x, weight, bias, 1e-5), expected, (math.sqrt(width) + 8) * U * size + U * expected.abs()
        )


@pytest.mark.parametrize(("rows", "dim", "pairs"), [(1, 2, 1), (7, 6, 3), (200, 72, 36), (3, 80, 17)])
def test_rotary(floats, rows, dim, pairs):
    positions = torch.rand(3, rows) * torch.tensor([[10], [1e3], [1e6]])
    arguments = (positions, torch.logspace(0, -5, pairs), torch.randint(3, (pairs,), dtype=torch.int32))
    table = floats.rotary_table(*arguments)
    assert_within(table, EXACT.rotary_table(*arguments), 4 * U)  # both round the angle to float32
    x = strided(rows, 3, dim)
    expected, bound = x.double(), 4 * U * x.abs().max()
    EXACT.rotate(expected, table.double())
    floats.rotate(x, table)
    assert_within(x, expected, bound)


# ---- Attention

HEADS = [(1, 1, 1), (4, 2, 6), (9, 3, 64), (2, 2, 72), (7, 1, 80), (2, 1, 256)]  # query heads, key heads, size


def assert_attends(got, expected, queries, keys, values, scale, integer):
    """A score errs by some roundings of its size, and each weight then by as much in proportion.

    In integers, a value is rounded to 1/1023 of its largest channel, and a weight to 1/8192 of the largest in its span.
    Those errors are many and independent, so their typical sum is checked beside their worst.
    """
    score, largest = scale * queries.norm(dim=-1).max() * keys.norm(dim=-1).max(), values.abs().max()
    if not integer:
        assert_within(got, expected, (4 * score + 8) * U * largest)
        return
    scores = 2 * score * STEP * math.sqrt(queries.shape[-1])
    assert_within(got, expected, (scores + 2e-4 + 0.5 / 1023 + 256 * 0.5 / 8192) * largest)
    assert (got - expected).square().mean().sqrt() <= math.sqrt((1023**-2 + 256 * 8192**-2) / 12) * largest


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
@pytest.mark.parametrize("lengths", [[1], [0, 15, 0, 17, 16, 0], [257, 3], [600]], ids=str)
def test_attention(native, ops, lengths, heads, kv_heads, dim):
    queries, keys, values = (strided(sum(lengths), count, dim) for count in (heads, kv_heads, kv_heads))
    starts, scale = ints(0, *itertools.accumulate(lengths)), 2 * dim**-0.5
    expected = EXACT.attention(queries.double(), keys.double(), values.double(), starts, scale)
    got = ops.attention(queries, keys, values, starts, scale)
    assert_attends(got, expected, queries, keys, values, scale, native.integer)


class Sequences:
    """Random sequences in shuffled blocks."""

    def __init__(self, lengths, heads, kv_heads, dim, block_size=16, window=0, images=()):
        """`images` are the [start, end) of the tokens that see each other, in every sequence."""
        self.window = window
        self.ahead = torch.zeros(len(lengths), max(lengths), dtype=torch.int32) if images else None
        for start, end in images:
            self.ahead[:, start:end] = torch.arange(end - start).flip(0)
        self.lengths, self.kind, self.block_size, self.scale = lengths, FullCache(kv_heads, dim), block_size, dim**-0.5
        most = math.ceil(max(lengths) / block_size)
        self.blocks = torch.randperm(len(lengths) * most, dtype=torch.int32).view(len(lengths), most)
        self.queries = 2 * torch.randn(len(lengths), max(lengths), heads, dim)
        self.keys, self.values = torch.randn(2, len(lengths), max(lengths), kv_heads, dim)

    def new_cache(self, ops):
        """Full of NaN, as a block may be after another request."""
        slots = torch.arange(self.blocks.numel() * self.block_size, dtype=torch.int32)
        cache = ops.new_cache(self.kind, len(slots))
        junk = ops.constant(torch.full((len(slots), self.kind.heads, self.kind.head_dim), torch.nan))
        ops.store_kv(junk, junk, cache, dataclasses.replace(self.batch([(0, 0)]), slots=slots))
        return cache

    def batch(self, spans):
        slots = (self.blocks[..., None] * self.block_size + torch.arange(self.block_size)).flatten(1).int()
        starts = ints(0, *itertools.accumulate(end - start for start, end in spans))
        lengths = ints(*(end for _, end in spans))
        return Batch(
            torch.empty(0), self.rows(slots, spans), starts, lengths, self.blocks[: len(spans)], self.block_size
        )

    def rows(self, values, spans):
        return torch.cat([values[index, start:end] for index, (start, end) in enumerate(spans)])

    def step(self, ops, cache, spans):
        """Stores the tokens [start, end) of each sequence, and attends from them."""
        queries, keys, values = (ops.constant(self.rows(x, spans)) for x in (self.queries, self.keys, self.values))
        ops.store_kv(keys, values, cache, self.batch(spans))
        ahead = None if self.ahead is None else self.rows(self.ahead, spans)
        return ops.paged_attention(queries, cache, self.batch(spans), self.scale, self.window, ahead)

    def whole(self, ops):
        return self.step(ops, self.new_cache(ops), [(0, length) for length in self.lengths])


@pytest.mark.parametrize(("heads", "kv_heads", "dim"), HEADS)
@pytest.mark.parametrize(("block_size", "window"), [(16, 0), (48, 0), (16, 1), (48, 21)])
def test_paged_attention(native, ops, block_size, window, heads, kv_heads, dim):
    sequences = Sequences([1, 0, 17, 257, 49, 0], heads, kv_heads, dim, block_size, window)
    inputs = sequences.queries, sequences.keys, sequences.values, sequences.scale
    assert_attends(sequences.whole(ops), sequences.whole(EXACT), *inputs, native.integer)


@pytest.mark.parametrize("window", [0, 21])
def test_the_tokens_of_an_image_see_each_other_with_the_same_bits_in_any_chunks(native, ops, window):
    images = [(3, 9), (9, 50), (200, 290)]
    sequences = Sequences([300], 6, 2, 22, window=window, images=images)
    tokens = torch.arange(300)
    visible = tokens[:, None] >= tokens
    for start, end in images:
        visible[start:end, start:end] = True
    if window:
        visible &= tokens[:, None] - tokens < window
    keys, values = (x[0].double().repeat_interleave(3, 1) for x in (sequences.keys, sequences.values))
    scores = torch.einsum("qhd,khd->hqk", sequences.queries[0].double(), keys) * sequences.scale
    expected = torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible, -torch.inf).softmax(dim=2), values)
    torch.testing.assert_close(sequences.whole(EXACT), expected)
    whole = sequences.whole(ops)
    assert_attends(
        whole, expected, sequences.queries, sequences.keys, sequences.values, sequences.scale, native.integer
    )

    # A chunk may begin inside an image, after a cached prefix.
    cache = sequences.new_cache(ops)
    for start, end in [(0, 9), (9, 50), (50, 290), (256, 291), (291, 300)]:
        assert sequences.step(ops, cache, [(start, end)]).equal(whole[start:end])


@pytest.mark.parametrize("ahead", [ints(0, 0), ints(0, 0, 1), ints(2, 0, 0), ints(0, -1, 0)], ids=str)
def test_rows_that_would_see_past_their_sequence_or_out_of_order_are_refused(floats, ahead):
    calls = Calls(floats)
    with pytest.raises(ValueError, match="paged_attention"):
        floats.paged_attention(**calls.arguments["paged_attention"], ahead=ahead)


def test_rows_that_face_a_context_see_all_of_it(native, ops):
    sequences = Sequences([300, 3], 4, 2, 24)
    cache, spans = sequences.new_cache(ops), [(0, 300), (0, 3)]
    sequences.step(ops, cache, spans)
    queries, counts = sequences.queries[0, :70], [50, 20]
    facing = dataclasses.replace(sequences.batch(spans), starts=ints(0, 50, 70), causal=False)
    expected = []
    for index, (rows, length) in enumerate(zip(queries.double().split(counts), sequences.lengths, strict=True)):
        keys, values = (x[index, :length].double().repeat_interleave(2, 1) for x in (sequences.keys, sequences.values))
        weights = (torch.einsum("qhd,khd->qhk", rows, keys) * sequences.scale).softmax(dim=2)
        expected.append(torch.einsum("qhk,khd->qhd", weights, values))
    inputs = queries, sequences.keys, sequences.values, sequences.scale
    result = ops.paged_attention(queries, cache, facing, sequences.scale)
    assert_attends(result, torch.cat(expected), *inputs, native.integer)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_leaves_the_rows_before_it_alone(ops, bad):
    sequences = Sequences([48], 2, 1, 16)
    before = sequences.whole(ops)[:40]
    sequences.queries[0, 40], sequences.keys[0, 40], sequences.values[0, 40, 0, 3] = bad, bad, bad
    assert sequences.whole(ops)[:40].equal(before)


def test_add_and_copy(ops):
    x, to = torch.randn(2, 5, 40)
    expected = to[:, 3:] + x[:, :37]
    assert ops.add(x[:, :37], to[:, 3:]).equal(expected)
    assert ops.copy(x[:, :37], to[:, 3:]).equal(x[:, :37])
    with pytest.raises(ValueError, match="one shape"):
        ops.add(x[:4], to)


def test_attention_with_extreme_scores_picks_the_best_key(native, ops):
    sequences = Sequences([300], 1, 1, 32)
    sequences.keys /= sequences.keys.norm(dim=-1, keepdim=True)
    sequences.queries = 1e18 * sequences.keys  # so each row's own key is by far the best
    queries, keys, values = sequences.queries[0], sequences.keys[0], sequences.values[0]
    bound = values.abs().amax(dim=-1, keepdim=True) * (0.5 / 1023 + 1e-6) * native.integer
    assert_within(sequences.whole(ops), values, bound)
    assert_within(ops.attention(queries, keys, values, ints(0, 300), 1.0), values, bound)


@pytest.mark.parametrize("size", [1e-9, 1.0, 1e25])
def test_a_span_of_equal_keys_and_values_does_not_overflow(ops, size):
    """Every weight and every value is then as large as its integer can be."""
    ones, values = torch.ones(600, 1, 8), torch.tensor([size, -size] * 4).repeat(600, 1, 1)
    assert_within(ops.attention(ones, ones, values, ints(0, 600), 1.0), values, 1e-5 * size)


def test_a_key_that_draws_all_attention_to_a_tiny_value_does_not_drown_the_others(ops):
    """Trained models do this with their first token."""
    queries, keys, values = torch.ones(256, 1, 16), torch.zeros(256, 1, 16), 1 + torch.rand(256, 1, 16)
    keys[0], values[0] = 11 / 16, 1e-3
    expected = EXACT.attention(queries.double(), keys.double(), values.double(), ints(0, 256), 1.0)
    assert_within(ops.attention(queries, keys, values, ints(0, 256), 1.0), expected, 0.01 * expected)


# ---- The same result


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_row_has_the_same_bits_in_any_batch_on_any_threads(native, threads):
    x, weight, part, gate = torch.randn(200, 75), torch.randn(75), projection(210, 75), projection(210, 75)

    def layer(ops):
        matrix = ops.pack([part], gate)
        return lambda rows: ops.linear(ops.norm(rows, weight, weight, 1e-5), matrix, "gelu_tanh")

    whole, run = layer(native.on(1))(x), layer(native.on(threads))
    for rows in range(1, 201):
        assert run(x[-rows:]).equal(whole[-rows:]), rows


@pytest.mark.parametrize("precision", ["int16", "int12"])
@pytest.mark.parametrize("instruction_set", instruction_sets())
def test_rows_and_weights_with_spikes_have_the_same_bits_in_any_batch(instruction_set, precision):
    """A tall product may add a row to a weight before it multiplies, and with two spikes that passes 16 bits."""
    x, weight = torch.randn(200, 2100), torch.randn(140, 2100)
    x[10:40, 400:402], x[100:120, 400:402] = 1e3, -1e3
    x[50:90, 401], weight[20:70, 400:404], weight[100, 403] = 1e3, 1e3, 1e4
    ops = CpuOps(instruction_set, 2, precision)
    matrix = ops.pack([Projection(weight, role="decoder")])
    assert ops.linear(x, matrix).equal(torch.cat([ops.linear(row, matrix) for row in x.split(1)]))


@pytest.mark.parametrize("precision", ["int16", "int12", "int8", "int4"])
@pytest.mark.parametrize("instruction_set", [name for name in instruction_sets() if name in ("avx512_zen", "amx")])
def test_builds_that_share_an_arithmetic_give_the_same_bits(instruction_set, precision):
    x, part = torch.randn(70, 900), dataclasses.replace(projection(90, 900), role="decoder")
    heads, starts = torch.randn(3, 300, 2, 72), ints(0, 40, 300)
    own, plain = (CpuOps(name, 2, precision) for name in (instruction_set, "avx512"))
    assert own.arithmetic == plain.arithmetic
    assert own.linear(x, own.pack([part])).equal(plain.linear(x, plain.pack([part])))
    assert own.attention(*heads, starts, 0.2).equal(plain.attention(*heads, starts, 0.2))


@pytest.mark.parametrize("threads", [1, 2, 3])
@pytest.mark.parametrize(("block_size", "window"), [(16, 0), (48, 0), (16, 5), (16, 270)])
def test_paged_attention_has_the_same_bits_chunked_and_whole(native, threads, block_size, window):
    sequences, ops = Sequences([530, 270], 6, 2, 22, block_size, window), native.on(threads)
    whole, cache = sequences.whole(native.on(1)).split(sequences.lengths), sequences.new_cache(ops)
    # Prefills beside decode steps, each of them alone, and each of them across the end of a span of keys.
    ends = [(0, 0), (1, 100), (250, 100), (255, 101), (256, 269), (257, 269), (511, 269), (513, 270), (530, 270)]
    for before, after in itertools.pairwise(ends):
        spans = list(zip(before, after, strict=True))
        expected = torch.cat([rows[start:end] for rows, (start, end) in zip(whole, spans, strict=True)])
        assert sequences.step(ops, cache, spans).equal(expected), spans


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_a_segment_has_the_same_bits_alone_and_beside_others(native, threads):
    inputs, starts = torch.randn(3, 340, 1, 72), [0, 7, 307, 340]
    together = native.on(1).attention(*inputs, ints(*starts), 0.1)
    for start, end in itertools.pairwise(starts):
        assert native.on(threads).attention(*inputs[:, start:end], ints(0, end - start), 0.1).equal(together[start:end])


# ---- Sampling


@pytest.fixture(params=[*instruction_sets(), "reference"])
def sampling(request):
    return EXACT if request.param == "reference" else Native(request.param, False).on(2)


def kept_by_filters(logits, temperature, top_k, top_p, min_p):
    """token -> probability, in order of id."""
    weights = {token: math.exp((logit - max(logits)) / temperature) for token, logit in enumerate(logits)}

    def ahead_of(weight):
        return [other for other in weights.values() if other > weight]

    weights = {t: w for t, w in weights.items() if w >= min_p and w > 0 and (top_k <= 0 or len(ahead_of(w)) < top_k)}
    weights = {t: w for t, w in weights.items() if sum(ahead_of(w)) < top_p * sum(weights.values())}
    return {token: weight / sum(weights.values()) for token, weight in weights.items()}


def test_sampling_follows_the_filters(sampling):
    logits = torch.randn(37)
    logits[[0, 20, 36]] = -torch.inf
    logits[[3, 30]] = logits.topk(5).values[-1]  # a tie at the edge of top_k=5
    for filters in itertools.product((0.6, 1, 5), (-1, 0, 1, 5, 36, 2**31), (1e-9, 0.3, 0.9, 1), (0, 0.1, 1)):
        kept = kept_by_filters(logits.tolist(), *filters)
        # Numbers just inside both ends of each token's share, and the ends of the whole range.
        edges = list(itertools.pairwise([0, *itertools.accumulate(kept.values())]))
        numbers = [0, *(number for low, high in edges for number in (low + 2e-6, high - 2e-6)), 1 - 2**-53]
        settings = torch.tensor([(*filters, number) for number in numbers], dtype=torch.float64)
        expected = [min(kept), *(token for token in kept for _ in range(2)), max(kept)]
        assert sampling.sample(logits.repeat(len(numbers), 1), settings).tolist() == expected, filters


def test_greedy_rows_take_the_first_of_the_likeliest(sampling):
    logits = torch.tensor([[1.0, 3, 3, -torch.inf], [-5, -7, -6, -4], [0, 9, 9, 0]])
    settings = torch.tensor([[0, 0, 1, 0, 0.99], [0, 2, 0.5, 0, 0], [1, 0, 1, 0, 0.7]], dtype=torch.float64)
    assert sampling.sample(logits, settings).tolist() == [1, 3, 2]
    assert sampling.sample(logits[:2], settings[:2]).tolist() == [1, 3]


@pytest.mark.parametrize("vocabulary", [1, 7, 320, 49153])
def test_sampling_equals_the_reference(floats, vocabulary):
    filters = list(itertools.product((0, 1e-5, 0.7), (0, 40), (0.8, 1), (0, 0.02)))
    settings = torch.cat([torch.tensor(filters), torch.rand(len(filters), 1)], dim=1).double()
    logits = strided(len(filters), vocabulary).mul_(4)
    assert floats.sample(logits, settings).equal(EXACT.sample(logits, settings))


def test_sampling_from_broken_logits_stays_in_the_vocabulary(sampling):
    logits = torch.tensor([[torch.nan] * 9, [-torch.inf] * 9, [0.0] * 8 + [torch.inf], [1.0] * 8 + [torch.nan]])
    for filters in ((0, 0, 1, 0), (1, 0, 1, 0), (1, 3, 0.5, 0.1)):
        tokens = sampling.sample(logits, torch.tensor([[*filters, 0.5]] * 4, dtype=torch.float64))
        assert set(tokens.tolist()) <= set(range(9))


# ---- Bad arguments


class Calls:
    """A valid call of each operation, by the names of its arguments and of its batch's fields."""

    def __init__(self, ops):
        self.ops, sequences = ops, Sequences([20], 4, 2, 6)
        self.batch = sequences.batch([(17, 20)])
        matrix, cache = ops.pack([projection(5, 8)]), ops.new_cache(sequences.kind, 32)
        x, queries, keys = torch.ones(3, 8), torch.ones(3, 4, 6), torch.ones(3, 2, 6)
        self.arguments = {
            "embed": {"table": matrix, "ids": ints(4)},
            "linear": {"x": x, "matrix": matrix},
            "norm": {"x": x, "weight": x[0], "bias": None, "eps": 1e-5},
            "rotary_table": {"positions": x, "frequencies": torch.ones(2), "axes": ints(0, 2)},
            "rotate": {"x": queries, "table": torch.ones(3, 6)},
            "store_kv": {"keys": keys, "values": keys, "cache": cache, "batch": self.batch},
            "paged_attention": {"queries": queries, "cache": cache, "batch": self.batch, "scale": 1},
            "attention": {"queries": queries, "keys": keys, "values": keys, "starts": ints(0, 3), "scale": 1},
            "sample": {"logits": x, "settings": torch.zeros(3, 5, dtype=torch.float64)},
            "pack": {"projections": [projection(5, 8)]},
        }

    def call(self, name, **changes):
        arguments = self.arguments[name]
        if "batch" in arguments:
            fields = {key: changes.pop(key) for key in list(changes) if hasattr(self.batch, key)}
            changes["batch"] = dataclasses.replace(self.batch, **fields)
        return getattr(self.ops, name)(**arguments | changes)


BAD_VALUES = [
    ("pack", "projections", [projection(5, 8), projection(5, 9)]),
    ("pack", "gate", projection(6, 8)),
    ("embed", "ids", ints(5)),
    ("embed", "ids", ints(0, -1)),
    ("linear", "x", torch.ones(3, 9)),
    ("linear", "x", torch.ones(8, 3).T),
    ("linear", "add_to", torch.ones(2, 5)),
    ("linear", "add_to", torch.ones(3, 4)),
    ("norm", "weight", torch.ones(7)),
    ("norm", "bias", torch.ones(9)),
    ("rotary_table", "axes", ints(0, 3)),
    ("rotary_table", "axes", ints(-1, 0)),
    ("rotary_table", "axes", ints(0)),
    ("rotate", "table", torch.ones(2, 6)),
    ("rotate", "table", torch.ones(3, 8)),
    ("rotate", "table", torch.ones(3, 5)),
    ("rotate", "x", torch.ones(4, 3, 6).transpose(0, 1)),
    ("store_kv", "slots", ints(0, 1, 32)),
    ("store_kv", "slots", ints(0, -1, 2)),
    ("store_kv", "slots", ints(0, 1)),
    ("store_kv", "values", torch.ones(3, 1, 6)),
    ("store_kv", "cache", np.zeros((2, 2, 19, 16), np.int8)),
    ("store_kv", "cache", np.zeros(64, np.float32)),
    ("paged_attention", "blocks", ints(0, 2)[None]),
    ("paged_attention", "blocks", ints(-1, 0)[None]),
    ("paged_attention", "blocks", ints(0)[None]),
    ("paged_attention", "lengths", ints(2)),
    ("paged_attention", "lengths", ints(20, 20)),
    ("paged_attention", "starts", ints(0, 4)),
    ("paged_attention", "starts", ints(1, 3)),
    ("paged_attention", "block_size", 24),
    ("paged_attention", "block_size", 0),
    ("paged_attention", "window", -1),
    ("paged_attention", "queries", torch.ones(3, 3, 6)),
    ("paged_attention", "queries", torch.ones(3, 4, 17)),
    ("attention", "starts", ints(0, 2, 1, 3)),
    ("attention", "starts", ints(0, 4)),
    ("attention", "starts", ints()),
    ("attention", "keys", torch.ones(2, 2, 6)),
    ("attention", "queries", torch.ones(3, 3, 6)),
    ("sample", "settings", torch.zeros(2, 5, dtype=torch.float64)),
    ("sample", "logits", torch.ones(3, 0)),
]
BAD_TYPES = [
    ("embed", "ids", torch.tensor([0])),
    ("linear", "x", torch.ones(3, 8, dtype=torch.float64)),
    ("linear", "x", torch.ones(3, 8, 1)),
    ("linear", "add_to", torch.ones(3, 5, dtype=torch.float16)),
    ("norm", "weight", torch.ones(16)[::2]),
    ("store_kv", "slots", torch.tensor([0, 1, 2])),
    ("attention", "starts", torch.tensor([0, 3])),
    ("sample", "settings", torch.zeros(3, 5)),
]


def test_bad_arguments_are_refused(ops):
    calls = Calls(ops)
    for error, cases in ((ValueError, BAD_VALUES), (TypeError, BAD_TYPES)):
        for name, argument, value in cases:
            calls.call(name)
            with pytest.raises(error):
                calls.call(name, **{argument: value})
                pytest.fail(f"{name} took {argument}={value}")


# ---- Recording


def test_a_replay_equals_direct_calls_on_refilled_buffers(ops):
    table, up, down = (ops.pack([projection(*shape)]) for shape in ((50, 24), (24, 24), (24, 24)))
    ids, weight = ints(1, 2, 3), torch.randn(24)

    def step():
        x = ops.embed(table, ids)
        kept = ops.linear(x, up)[:, :12]  # only this view keeps its buffer from being handed out again
        for _ in range(3):
            x = ops.linear(ops.linear(ops.norm(x, weight, None, 1e-5), up, "silu"), down, add_to=x)
        return x, kept

    replay = ops.capture(step)
    for refill in (ints(1, 2, 3), ints(49, 0, 7)):
        ids.copy_(refill)
        assert all(replayed.equal(direct) for replayed, direct in zip(replay(), step(), strict=True))
    ids[0] = 50
    with pytest.raises(ValueError, match="outside the table"):
        replay()


def test_a_replay_keeps_its_arguments_alive(floats):
    weight = torch.randn(2000)
    expected = floats.norm(weight[None], weight, None, 0)
    held = [weight.clone()]
    replay = floats.capture(lambda: floats.norm(held[0][None], held[0], None, 0))
    held[:] = []
    held += [torch.zeros(2000) for _ in range(50)]  # these would take over the memory
    assert replay().equal(expected)


@pytest.mark.parametrize(
    "stray",
    [
        lambda x: x + 1,
        lambda x: x.mul_(2),
        lambda x: x[[0, 1]],
        lambda x: x[:, :2].reshape(-1),
        lambda x: x[0, 0].item(),
        lambda x: x.__setitem__(0, 0),
        lambda x: torch.zeros(3),
    ],
)
def test_a_stray_torch_call_while_recording_raises(floats, stray):
    x, weight = torch.ones(3, 4), torch.ones(4)
    with pytest.raises(RuntimeError, match="recorded step"):
        floats.capture(lambda: stray(floats.norm(x, weight, None, 0)))
    assert floats.norm(x, weight, None, 0).equal(x), "it is still recording"


# ---- Threads


def lets_another_thread_run(call):
    """With switching by the clock turned off, another thread runs only if `call` gives up the GIL."""
    go, ran, interval = threading.Event(), [], sys.getswitchinterval()
    other = threading.Thread(target=lambda: ran.append(go.wait()))
    sys.setswitchinterval(1000)
    try:
        other.start()
        go.set()
        for _ in range(1000):
            call()
            if ran:
                return True
        return False
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_kernels_release_the_gil(floats):
    # Straight to the binding, since torch's own calls release the GIL too.
    x, matrix, out = torch.ones(200, 512), floats.pack([projection(512, 512)]), np.empty((200, 512), np.float32)
    direct = functools.partial(floats._kernels.linear, x.numpy(), matrix, floats._activations[None], False, out)
    assert lets_another_thread_run(direct)
    assert lets_another_thread_run(floats.capture(lambda: floats.linear(x, matrix)))
    assert not lets_another_thread_run(lambda: sum(range(1000)))


def test_an_engine_leaves_the_torch_threads_of_others_alone(tiny_llama):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        with LLM(tiny_llama, device="cpu", threads=2) as llm, ThreadPoolExecutor(1) as new_thread:
            llm.generate("a", SamplingParams(max_tokens=2))
            assert torch.get_num_threads() == new_thread.submit(torch.get_num_threads).result() == 3
            assert llm.engine.loop.call(torch.get_num_threads) == 1
    finally:
        torch.set_num_threads(before)


# ---- Choosing


@pytest.mark.parametrize(
    ("kernels", "dtype", "described"),
    [
        ("", "auto", "16-bit integers"),
        ("", "half", "16-bit integers"),
        ("generic", "float", "generic kernels, float32"),
        ("reference", "auto", "reference operations on cpu, float32"),
        ("reference", "bfloat16", "reference operations on cpu, bfloat16"),
    ],
)
def test_the_settings_choose_the_back_end(monkeypatch, kernels, dtype, described):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    description = select_ops(Settings(device="cpu", dtype=dtype)).description
    assert described in description
    assert (kernels or instruction_sets()[0]) in description


def test_without_a_native_build_the_reference_runs_and_says_so(monkeypatch, caplog):
    monkeypatch.delenv("MIRADA_KERNELS", raising=False)
    monkeypatch.setattr("mirada.ops.select.instruction_sets", list)
    assert isinstance(select_ops(Settings(device="cpu")), ReferenceOps)
    assert "C++ compiler" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/cpuinfo")
def test_the_back_end_has_a_build_for_each_feature_of_the_processor():
    """A build that the compiler was wrongly thought to lack would otherwise go unused, and untested."""
    words = set(Path("/proc/cpuinfo").read_text().split())
    needs = {
        "avx512_zen": {"avx512_vnni", "AuthenticAMD"},
        "avx512": {"avx512_vnni"},
        "avx_vnni": {"avx_vnni"},
        "avx2": {"avx2", "fma"},
        "neon": {"asimddp"},
        "generic": set(),
    }
    expected = [name for name, features in needs.items() if features <= words]
    assert [name for name in instruction_sets() if name != "amx"] == expected
    assert "avx2" not in expected or importlib.util.find_spec("mirada.ops.cpu._kernels_amx")
    if "amx" not in instruction_sets():
        with pytest.raises(SettingError, match="cannot run the amx kernels"):
            CpuOps("amx", 1, "int16")


def test_unknown_kernels_and_devices_are_refused(monkeypatch):
    with pytest.raises(SettingError, match="CUDA devices"):
        select_ops(Settings(device="cuda:99"))
    monkeypatch.setenv("MIRADA_KERNELS", "avx9")
    with pytest.raises(SettingError, match=r"MIRADA_KERNELS must be one of .*generic, reference, not 'avx9'"):
        select_ops(Settings(device="cpu"))


def test_skipping_leaves_a_product_undone(ops):
    x, matrix, target = torch.randn(200, 64), ops.pack([projection(64, 64)]), torch.zeros(200, 64)
    ops.set_skipping(True)
    try:
        assert not ops.linear(x, matrix, add_to=target).any()
    finally:
        ops.set_skipping(False)
    assert ops.linear(x, matrix, add_to=target).all()
