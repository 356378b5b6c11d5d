"""A decoder that is divided among threads gives the logits of the whole one, in every family and weight format."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from mirada.checkpoint.formats.safetensors_file import SafetensorsFile
from mirada.core.config.settings import Settings
from mirada.distributed.division import check_division
from mirada.ops.interface import Batch
from mirada.ops.place import Place, Ranks
from mirada.ops.select import select_ops
from mirada.prompt.frontend import Frontend
from mirada.runner.loading import load_model
from mirada.scheduler.caches.recurrent import RecurrentCache
from tests import tiny

ROWS = 24


class Threads(Ranks):
    def __init__(self, index, table, barrier):
        self.index, self.count, self._table, self._barrier = index, len(table), table, barrier

    def _all(self, x):
        self._table[self.index] = x.clone()
        self._barrier.wait(60)
        parts = list(self._table)
        self._barrier.wait(60)
        return parts

    def sum(self, x):
        return x.copy_(sum(self._all(x)))

    def join(self, x, total):
        return torch.cat(self._all(x), dim=1)


def stage(index, count):
    return Threads(index, [None] * count, None)


def load(folder, place, **settings):
    settings = Settings(device="cpu", threads=1, **{"dtype": "float32"} | settings)
    ops = select_ops(settings)
    return ops, load_model(Frontend(str(folder), settings), settings, ops, place)[0].decoder


def through(ops, decoder, x=None):
    rows = torch.arange(ROWS, dtype=torch.int32)
    ids = torch.linspace(0, decoder.config.vocabulary - 1, ROWS).int()
    positions = rows.float().repeat(decoder.config.position_axes, 1)
    batch = Batch(positions, rows, torch.tensor([0, ROWS]).int(), torch.tensor([ROWS]).int(), rows[None, :2], 16, ids)
    from_zeros = dataclasses.replace(batch, slots=torch.full_like(rows, -1), blocks=torch.tensor([[-1]]).int())
    groups = {kind.group_name: from_zeros for kind in decoder.cache_kinds if isinstance(kind, RecurrentCache)}
    batch = dataclasses.replace(batch, indices=rows, groups=groups)
    caches = [ops.new_cache(kind, 32) for kind in decoder.cache_kinds]
    context = torch.randn(ROWS, decoder.config.width, generator=torch.Generator().manual_seed(0))
    decoder.store_context(context, caches, batch)
    return decoder(decoder.embed(ids) if x is None else x, caches, batch)


def logprobs(folder, shards=1, stages=1, **settings):
    table, barrier = [None] * shards, threading.Barrier(shards)

    def shard(index):
        x = None
        for number in range(stages):
            ops, decoder = load(folder, Place(Threads(index, table, barrier), stage(number, stages)), **settings)
            x = through(ops, decoder, x)
        return decoder.logits(x).log_softmax(dim=1)

    with ThreadPoolExecutor(shards) as pool:
        return list(pool.map(shard, range(shards)))[-1]


def largest_split(folder):
    front = Frontend(str(folder), Settings())
    for shards in range(front.layout.decoder.attention.heads, 1, -1):
        try:
            check_division(front, Settings(tensor_parallel_size=shards))
        except ValueError:
            continue
        return shards
    raise AssertionError("no size divides it")


@pytest.mark.parametrize("name", [name for name in tiny.RECIPES if name != "gemma3n"])  # Its tower is slow to build.
def test_every_family(name, tmp_path):
    folder = tiny.build(name, tmp_path)
    torch.testing.assert_close(logprobs(folder, largest_split(folder), 2), logprobs(folder), atol=1e-4, rtol=0)


WIDE = {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
VARIANTS = [
    *(("llama", tiny.RECIPES["llama"].variants[name]) for name in ("attention-bias", "mlp-bias", "head-dim", "tied")),
    ("llama", tiny.RECIPES["llama"].variants["tied-with-another-head"]),
    ("llama", tiny.RECIPES["llama"].variants["tied-stored-as-the-head"]),
    ("llama", {"fp8": (16, 16)}),
    ("llama", {"fp8": (32, 8), **WIDE}),
    ("llama", {"awq_group": 32, "intermediate_size": 256, **WIDE}),
    ("llama", {"awq_group": 64, "intermediate_size": 192, **WIDE}),  # the cuts go through groups
    *(("qwen3_vl_moe", options) for name, options in tiny.RECIPES["qwen3_vl_moe"].variants.items() if "pub" in name),
    ("qwen3_vl_moe", {"fp8": (8, 8)}),
    ("qwen3_moe", {"fp8": (16, 16)}),
    ("qwen3_5_moe", tiny.qwen3_5.PUBLISHED | {"fp8": (16, 16), "attention_bias": True}),
]


@pytest.mark.parametrize(("name", "options"), VARIANTS)
def test_biases_ties_and_quantised_weights(name, options, tmp_path):
    folder = tiny.build(name, tmp_path, **options)
    whole = logprobs(folder)
    for shards, stages in ((2, 1), (largest_split(folder), 2)):
        torch.testing.assert_close(logprobs(folder, shards, stages), whole, atol=1e-4, rtol=0)


@pytest.mark.parametrize("settings", [{}, {"quantization": "int8"}, {"quantization": "int4"}])
def test_rounding_a_shard_loses_about_what_rounding_the_whole_does(settings, tmp_path):
    folder = tiny.build("qwen3_moe", tmp_path)
    exact = logprobs(folder)
    whole, halves = ((logprobs(folder, n, dtype="auto", **settings) - exact).abs().median() for n in (1, 2))
    assert 0 < halves < 2 * whole


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {}),
        ("qwen3_moe", {}),
        ("qwen3_vl_moe", {}),
        ("llama", {"fp8": (16, 16)}),
        ("llama", {"awq_group": 32}),
    ],
)
def test_a_shard_reads_about_half_of_the_decoder(name, options, tmp_path, monkeypatch):
    folder = tiny.build(name, tmp_path, intermediate_size=256, **(options and WIDE | options))
    real, sizes = SafetensorsFile.read, []

    def read(self, tensor, *part):
        values = real(self, tensor, *part)
        sizes[-1] += values.nbytes * ("visual" not in tensor)
        return values

    monkeypatch.setattr(SafetensorsFile, "read", read)
    for place in (Place(), Place(stage(0, 2)), Place(stage(1, 2))):
        sizes.append(0)
        load(folder, place)
    assert max(sizes[1:]) < 0.55 * sizes[0]
