"""The attention kernels against the reference, in a cache whose unused memory holds NaN."""

import itertools
from dataclasses import replace

import pytest
import torch

from mirada.ops.cuda import attention
from mirada.ops.interface import Batch, NormWeights
from mirada.ops.reference import ReferenceOps
from mirada.scheduler.caches.full import FullCache
from tests.gpu.test_triton_matrices import E4M3, needs_fp8
from tests.support.triton_checks import DEVICE, DTYPES, meta

pytestmark = pytest.mark.gpu

REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 2e-2}
GARBAGE = 2**30
# float32 has small tiles, which take the interpreter long. There it has one test of its own.
QUICK_DTYPES = DTYPES if DEVICE.type == "cuda" else [torch.float16]


@pytest.fixture(autouse=True)
def _seeded_and_poisoned(monkeypatch):
    """Outputs start as NaN, so that a row that no program writes is seen."""
    torch.manual_seed(0)
    new_empty = torch.Tensor.new_empty

    def poisoned(*args, **named):
        x = new_empty(*args, **named)
        return x.fill_(torch.nan) if x.is_floating_point() else x

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoned)


def ints(values):
    return torch.tensor(list(values), dtype=torch.int32)


def assert_close(actual, expected, dtype):
    tolerance = TOLERANCE[dtype]
    torch.testing.assert_close(actual.cpu().float(), expected.float(), atol=tolerance, rtol=tolerance, equal_nan=True)


def paged_step(spans, heads, kv_heads, dim, dtype, *, window=0, block_size=16, padding=0, scale=0.2, causal=True):
    """Arguments of `paged_attention` and its right result. A span is a sequence's rows and its length."""
    needed = [-(-length // block_size) for _, length in spans]
    free = torch.randperm(sum(needed) + 1).tolist()
    stored = torch.full((2, len(free) * block_size, kv_heads, dim), torch.nan, dtype=dtype)
    blocks = torch.full((len(spans), max(needed) + 3), GARBAGE, dtype=torch.int32)
    for index, (count, length) in enumerate(spans):
        blocks[index, : needed[index]] = ints(free.pop() for _ in range(needed[index]))
        tokens = torch.arange(max(0, length - count + 1 - window) if window else 0, length)
        slots = blocks[index, tokens // block_size] * block_size + tokens % block_size
        stored[:, slots] = torch.randn(2, len(slots), kv_heads, dim).to(dtype)
    starts = ints(itertools.accumulate((count for count, _ in spans), initial=0))
    lengths, rows = ints(length if count else GARBAGE for count, length in spans), int(starts[-1])
    queries = torch.randn(rows + padding, heads + 1, dim).to(dtype)
    queries[rows:] = torch.nan
    batch = Batch(torch.empty(0), torch.empty(0), starts, lengths, blocks, block_size, causal=causal)
    expected = torch.zeros(rows + padding, heads, dim)
    expected[:rows] = REFERENCE.paged_attention(
        queries[:rows, 1:].float(), stored.float().nan_to_num(), batch, scale, window
    )
    for index, (count, length) in enumerate(spans):
        if window:  # the blocks before the window may have been given away
            blocks[index, : max(0, length - count + 1 - window) // block_size] = GARBAGE
    batch = replace(batch, starts=starts.to(DEVICE), lengths=lengths.to(DEVICE), blocks=blocks.to(DEVICE)[:, :-2])
    cache = attention.KeysAndValues(*stored.to(DEVICE))
    return (queries.to(DEVICE)[:, 1:], cache, batch, scale, window), expected


MIXED = [(1, 70), (0, 0), (75, 210), (3, 3), (0, 0)]
DECODE = [(1, 150), (0, 0), (1, 1), (2, 65), (0, 0), (0, 0)]


@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("spans", "heads", "kv_heads", "dim", "window", "block_size"),
    [
        pytest.param(MIXED, 2, 1, 128, 0, 16, id="mixed"),
        pytest.param(MIXED, 3, 1, 80, 140, 48, id="mixed, long window"),
        pytest.param([(40, 100)], 4, 2, 8, 5, 16, id="prefill, short window"),
        pytest.param(DECODE, 14, 2, 64, 0, 32, id="decode"),
        pytest.param(DECODE, 20, 1, 96, 70, 16, id="decode, window, large group"),
    ],
)
def test_paged_attention(spans, heads, kv_heads, dim, window, block_size, splits, dtype, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SPLITS", splits)
    step, expected = paged_step(spans, heads, kv_heads, dim, dtype, window=window, block_size=block_size, padding=2)
    assert_close(attention.paged_attention(*step), expected, dtype)


@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
@pytest.mark.parametrize(("dim", "spans"), [(256, [(1, 300)]), (512, [(3, 40)])])
def test_paged_attention_with_wide_heads_and_many_splits(dim, spans, dtype):
    step, expected = paged_step(spans, 2, 1, dim, dtype)
    assert_close(attention.paged_attention(*step), expected, dtype)


@pytest.mark.parametrize("spans", [[(1, 150), (0, 0), (1, 70)], [(40, 150), (9, 3)]])
def test_rows_that_face_a_context_see_all_of_it(spans):
    step, expected = paged_step(spans, 2, 2, 16, torch.float32, padding=1, causal=False)
    assert_close(attention.paged_attention(*step), expected, torch.float32)


def step_with_images(window, dim, dtype):
    """Images that begin before a chunk, fill several tiles, and end a chunk. The padding rows follow them."""
    (queries, cache, batch, scale, _), _ = paged_step(MIXED, 2, 1, dim, dtype, padding=2)
    ahead = torch.zeros(len(queries), dtype=torch.int32)
    for start, end in [(1, 6), (8, 74), (76, 79)]:
        ahead[start:end] = torch.arange(end - start).flip(0)
    on_host = replace(batch, starts=batch.starts.cpu(), lengths=batch.lengths.cpu(), blocks=batch.blocks.cpu())
    stored = torch.stack(cache).cpu().float().nan_to_num()
    expected = REFERENCE.paged_attention(queries.cpu().float(), stored, on_host, scale, window, ahead)
    return (queries, cache, batch, scale, window, ahead.to(DEVICE)), expected


@pytest.mark.parametrize(("window", "splits", "dtype"), [(0, 3, torch.float16), (20, 1, torch.float32)], ids=str)
def test_the_tokens_of_an_image_see_each_other(window, splits, dtype, monkeypatch):
    monkeypatch.setattr(attention, "MOST_SPLITS", splits)
    step, expected = step_with_images(window, 16, dtype)
    assert_close(attention.paged_attention(*step), expected, dtype)


def test_a_step_of_padding_alone_gives_zeros():
    (queries, cache, batch, *rest), _ = paged_step([(20, 30)], 2, 1, 16, torch.float16, padding=50)
    assert not attention.paged_attention(queries, cache, replace(batch, starts=batch.starts * 0), *rest).any()


def segments_step(sizes, heads, dim, dtype, padding=0):
    """Arguments of `attention` and its right result."""
    starts = ints(itertools.accumulate(sizes, initial=0))
    qkv = torch.randn(sum(sizes) + padding, 3, heads, dim).to(dtype)
    qkv[sum(sizes) :] = torch.nan
    expected = torch.zeros(len(qkv), heads, dim)
    expected[: sum(sizes)] = REFERENCE.attention(*qkv.float().unbind(1), starts.unique(), 0.2)
    return (*qkv.to(DEVICE).unbind(1), starts.to(DEVICE), 0.2), expected


@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
@pytest.mark.parametrize(
    ("sizes", "dim", "padding"),
    [([64, 64, 16, 0, 1, 65, 0, 0], 80, 70), ([140, 3], 72, 0), ([128], 64, 1), ([5, 9], 12, 0)],
    ids=str,
)
def test_attention_over_segments(sizes, dim, padding, dtype):
    step, expected = segments_step(sizes, 2, dim, dtype, padding)
    assert_close(attention.attention(*step), expected, dtype)


def test_float32_keeps_its_precision():
    step, expected = paged_step([(20, 100), (1, 9)], 2, 1, 24, torch.float32, window=80)
    assert_close(attention.paged_attention(*step), expected, torch.float32)
    step, expected = segments_step([40], 1, 72, torch.float32)
    assert_close(attention.attention(*step), expected, torch.float32)


def test_more_segments_than_are_searched_at_once():
    step, expected = segments_step([3, *[0] * 509, 2, 4, 70, 1], 1, 16, torch.float16, padding=3)
    assert_close(attention.attention(*step), expected, torch.float16)


def writing_step(heads, kv_heads, dim, dtype):
    """Queries, keys and values of five rows, two of them padding; then a cache and a batch, and the reference's."""
    qkv = torch.randn(5, heads + 2 * kv_heads, dim).to(DEVICE, dtype).split([heads, kv_heads, kv_heads], dim=1)
    cache = attention.new_cache(FullCache(kv_heads, dim), 48, dtype, DEVICE)
    for part in cache:
        part.fill_(torch.nan)
    batch = Batch(None, ints([17, 0, 40, -1, -1]).to(DEVICE), None, None, None, 16)
    stored = torch.full((2, 48, kv_heads, dim), torch.nan, dtype=dtype)
    return qkv, (cache, batch), (stored, replace(batch, slots=batch.slots[:3].cpu()))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("normed", [False, True])
@pytest.mark.parametrize(("heads", "kv_heads", "dim", "pairs"), [(16, 8, 128, 64), (9, 9, 80, 12), (3, 1, 12, 6)])
def test_prepare_attention(heads, kv_heads, dim, pairs, normed, dtype):
    qkv, ours, theirs = writing_step(heads, kv_heads, dim, dtype)
    norms = [NormWeights(torch.randn(dim).to(dtype), None, eps) for eps in (1e-6, 0.1) if normed]
    table = REFERENCE.rotary_table(torch.rand(1, 5) * 99, torch.rand(pairs), torch.zeros(pairs, dtype=torch.int64))
    expected = REFERENCE.prepare_attention([x[:3].cpu().clone() for x in qkv], norms, table[:3], *theirs)
    norms = [norm._replace(weight=norm.weight.to(DEVICE)) for norm in norms]
    assert_close(attention.prepare_attention(qkv, norms, table.to(DEVICE), *ours)[:3], expected, dtype)
    assert_close(torch.stack(ours[0]), theirs[0], dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_store_kv(dtype):
    (_, keys, values), ours, theirs = writing_step(1, 3, 24, dtype)
    attention.store_kv(keys, values, *ours)
    REFERENCE.store_kv(keys[:3].cpu(), values[:3].cpu(), *theirs)
    torch.testing.assert_close(torch.stack(ours[0]).cpu(), theirs[0], atol=0, rtol=0, equal_nan=True)


@needs_fp8
@pytest.mark.parametrize("spans", [MIXED, DECODE], ids=["mixed", "decode"])
@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
@pytest.mark.parametrize("dim", [16, 64, 80, 128, 256] if DEVICE.type == "cuda" else [80])
def test_attention_over_an_fp8_cache(spans, dtype, dim):
    (queries, cache, batch, scale, _), _ = paged_step(spans, 4, 2, dim, dtype)
    narrow = attention.KeysAndValues(*(part.nan_to_num().to(E4M3) for part in cache))
    on_host = replace(batch, starts=batch.starts.cpu(), lengths=batch.lengths.cpu(), blocks=batch.blocks.cpu())
    stored = torch.stack([part.cpu().float() for part in narrow])
    expected = REFERENCE.paged_attention(queries.cpu().float(), stored, on_host, scale)
    assert_close(attention.paged_attention(queries, narrow, batch, scale), expected, dtype)


@needs_fp8
@pytest.mark.parametrize("dtype", QUICK_DTYPES, ids=str)
def test_an_fp8_cache_keeps_its_own_values_exactly_and_saturates(dtype):
    (_, keys, values), (_, batch), _ = writing_step(1, 3, 24, dtype)
    keys, values = keys.to(E4M3).to(dtype), values.to(E4M3).to(dtype)
    keys[0, 0, :2] = torch.tensor([3000, -3000])
    cache = attention.new_cache(FullCache(3, 24), 48, E4M3, DEVICE)
    attention.store_kv(keys, values, cache, batch)
    for stored, given in zip(cache, (keys, values), strict=True):
        assert stored.to(dtype)[batch.slots[:3]].equal(given[:3].clamp(-448, 448))


def test_slots_past_two_to_the_32_elements():
    """Only the last block of these 8 GiB is touched, so in main memory they cost nothing."""
    slots, dtype = 2**25 + 16, torch.float16
    try:
        memory = torch.empty(slots, 1, 128, dtype=dtype, device=DEVICE)
    except RuntimeError:
        pytest.skip("There is no room for a cache of 8 GiB.")
    cache = attention.KeysAndValues(memory, memory)
    x, last = torch.randn(1, 1, 128).to(DEVICE, dtype), slots - 16
    batch = Batch(None, *(ints(v).to(DEVICE) for v in ([last], [0, 1], [1], [[last // 16]])), 16)
    attention.store_kv(x, x, cache, batch)
    assert torch.equal(memory[last], x[0])
    assert torch.equal(attention.paged_attention(x, cache, batch, 1.0), x)


def compile_cases(capability):
    decoders = [
        (16, 8, 128, 0, torch.bfloat16),
        (21, 3, 64, 4096, torch.float16),
        (8, 4, 256, 0, torch.bfloat16),
        (8, 1, 512, 0, torch.bfloat16),
        (16, 8, 128, 0, torch.float32),
    ]
    for heads, kv_heads, dim, window, dtype in decoders:
        cache = attention.new_cache(FullCache(kv_heads, dim), 4096, dtype, torch.device("meta"))
        for rows, sequences in [(1, 1), (4096, 256)]:
            shapes = [(rows,), (sequences + 1,), (sequences,), (sequences, 512)]
            batch = Batch(None, *(meta(*shape, dtype=torch.int32) for shape in shapes), 16)
            qkv = meta(rows, heads + 2 * kv_heads, dim, dtype=dtype).split([heads, kv_heads, kv_heads], dim=1)
            norms = [] if window else [NormWeights(meta(dim, dtype=dtype), None, 1e-6)] * 2
            queries = attention.prepare_attention(qkv, norms, meta(rows, 64, dtype=torch.float32), cache, batch)
            attention.paged_attention(queries, cache, batch, 0.1, window)
    attention.store_kv(*qkv[1:], cache, batch)
    wide = attention.new_cache(FullCache(4, 256), 4096, torch.bfloat16, torch.device("meta"))
    attention.paged_attention(meta(4096, 8, 256), wide, batch, 0.1, 1024, meta(4096, dtype=torch.int32))
    if capability >= (8, 9):
        narrow = attention.new_cache(FullCache(8, 128), 4096, E4M3, torch.device("meta"))
        attention.paged_attention(meta(4096, 16, 128), narrow, batch, 0.1)
    attention.paged_attention(queries, cache, replace(batch, causal=False), 0.1)
    for dim, segments, dtype in [
        (64, 1, torch.bfloat16),
        (72, 1, torch.bfloat16),
        (80, 64, torch.bfloat16),
        (72, 1, torch.float32),
    ]:
        qkv = meta(4096, 3, 16, dim, dtype=dtype).unbind(1)
        attention.attention(*qkv, meta(segments + 1, dtype=torch.int32), 0.1)
