"""Times each native kernel on the shapes of a small and a mid-sized model. Run it on a quiet machine."""

import argparse
import time
from collections.abc import Callable

import torch

from mirada.checkpoint.formats.codes import UNIT_SPAN, Coded
from mirada.core.utils.machine import usable_cores
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.interface import Batch, Projection
from mirada.scheduler.caches.full import FullCache

BITS = {"float32": 32, "int16": 16, "int12": 12, "int8": 8, "int4": 4.375}  # for each weight, with its share of scales
# The bits of a code, the group, whether it has offsets and units, and the bits for each weight in a file.
CODES = {
    "Q4_0": (4, 32, False, False, 4.5),
    "Q4_K": (4, 32, True, True, 4.5),
    "Q5_K": (5, 32, True, True, 5.5),
    "Q6_K": (6, 16, False, True, 6.5625),
    "Q8_0": (8, 32, False, False, 8.5),
}
STREAMED_BYTES = 256 << 20  # more than any cache holds, so that few-row products read from memory


def best_time(ops: CpuOps, work: Callable[[], object]) -> float:
    replay, times = ops.capture(work), []
    while len(times) < 3 or sum(times) < 0.5:
        start = time.perf_counter()
        replay()
        times.append(time.perf_counter() - start)
    return min(times)


def random_codes(outputs: int, inputs: int, bits: int, group: int, has_offsets: bool, has_units: bool) -> Coded:
    codes = torch.randint(1 << bits, (outputs, inputs), dtype=torch.uint8)
    scales, multiples = torch.randint(32, 64, (2, outputs, inputs // group)).float()
    middle = 1 << bits - 1
    units = torch.tensor([1.0, -middle][: 1 + has_offsets]).repeat(outputs, inputs // UNIT_SPAN, 1)
    return Coded(codes, scales, -middle * multiples if has_offsets else None, bits, group, units if has_units else None)


def time_linear(ops: CpuOps, name: str, weight: Projection, bits: float) -> None:
    outputs, inputs = weight.stored.shape
    size = int(outputs * inputs * bits / 8)
    matrices = [ops.pack([weight]) for _ in range(1 + STREAMED_BYTES // size)]
    cells = []
    for rows in (1, 8, 16, 256, 1024):
        x, used = torch.randn(rows, inputs), matrices if rows <= 16 else matrices[:8]
        seconds = best_time(ops, lambda x=x, used=used: [ops.linear(x, m).shape for m in used]) / len(used)
        rate = (
            f"{size / seconds / 1e9:.0f} GB/s"
            if rows <= 8
            else f"{2 * rows * outputs * inputs / seconds / 1e9:.0f} GOP/s"
        )
        cells.append(f"{rows}: {rate}")
    print(f"{name} {outputs}x{inputs}, by rows  " + "  ".join(cells))


def time_attention(ops: CpuOps, rows: int, heads: int, dim: int) -> None:
    q, k, v = torch.randn(rows, 3, heads, dim).unbind(1)
    starts = torch.tensor([0, rows], dtype=torch.int32)
    seconds = best_time(ops, lambda: ops.attention(q, k, v, starts, dim**-0.5))
    print(f"attention {rows} rows, {heads}x{dim}: {4 * rows**2 * heads * dim / seconds / 1e9:.0f} GFLOP/s")


def time_paged_attention(ops: CpuOps, rows: int, length: int, heads: int, kind: FullCache) -> None:
    def batch(rows: int) -> Batch:
        slots, starts = torch.arange(length - rows, length).int(), torch.tensor([0, rows]).int()
        return Batch(torch.zeros(1, rows), slots, starts, torch.tensor([length]).int(), blocks, 16)

    size, blocks = length * ops.cache_bytes_per_token(kind), torch.arange(length // 16).int()[None]
    caches = [ops.new_cache(kind, length) for _ in range(1 + STREAMED_BYTES // size if rows == 1 else 4)]
    for cache in caches:
        ops.store_kv(*torch.randn(2, length, kind.heads, kind.head_dim), cache, batch(length))
    queries, step = torch.randn(rows, heads, kind.head_dim), batch(rows)
    seconds = best_time(ops, lambda: [ops.paged_attention(queries, c, step, 0.1).shape for c in caches]) / len(caches)
    work = 4 * rows * (length - rows / 2) * heads * kind.head_dim
    rate = f"{size / seconds / 1e9:.0f} GB/s" if rows == 1 else f"{work / seconds / 1e9:.0f} GFLOP/s"
    print(f"paged attention {rows} of {length} tokens, {heads}/{kind.heads}x{kind.head_dim}: {rate}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=BITS, default="int12")
    parser.add_argument("--codes", nargs="+", choices=CODES, help="time only products with weights of these types")
    parser.add_argument("--kernels", choices=instruction_sets(), default=instruction_sets()[0])
    arguments = parser.parse_args()
    precision = arguments.precision
    torch.set_num_threads(1)
    ops = CpuOps(arguments.kernels, usable_cores(), precision)
    print(ops.description)
    if arguments.codes:
        for name in arguments.codes:
            *layout, bits = CODES[name]
            time_linear(ops, name, Projection(random_codes(2048, 6144, *layout)), bits)
        return
    for shape in [(576, 576), (576, 1536), (2048, 6144)]:
        time_linear(ops, "decoder", Projection(torch.randn(shape), role="decoder"), BITS[precision])
    for shape in [(3072, 768), (768, 3072)]:
        bits = 8 if precision == "int4" else BITS[precision]
        time_linear(ops, "tower", Projection(torch.randn(shape), role="tower"), bits)
    time_attention(ops, 1024, 12, 64)
    time_attention(ops, 3520, 16, 64)
    for rows, length in [(1, 256), (1, 8000), (256, 1024)]:
        time_paged_attention(ops, rows, length, 9, FullCache(3, 64))
        time_paged_attention(ops, rows, length, 16, FullCache(8, 128))


if __name__ == "__main__":
    main()
