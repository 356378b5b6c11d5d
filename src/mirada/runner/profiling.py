"""Made-up work for the start: to measure the memory that a step takes, and to warm the device up."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from mirada.core.media import Unit
from mirada.core.step import Chunk
from mirada.layers.decoder import Decoder
from mirada.layers.model import Model
from mirada.ops.interface import Batch, Ops
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheKind
from mirada.scheduler.caches.recurrent import NO_STATE, RecurrentCache

LOGIT_COPIES = 4  # They are for penalties, log-probabilities and ranking.


def example_chunk(budgets: Budgets, rows: int, vocabulary: int) -> Chunk:
    """A prompt of up to `rows` tokens in the first blocks of each cache, which no request holds yet."""
    size = budgets.block_size
    capacities = [blocks * size for kind, blocks in budgets.caches if kind.follows_tokens]
    count = min(rows, budgets.max_model_len, *capacities)
    tables = [kind.example_table(count, size) for kind, _ in budgets.caches]
    return Chunk(0, 0, [(100 + 7 * index) % vocabulary for index in range(count)], tables, [])


def example_settings(rows: int) -> Tensor:
    """What `Ops.sample` takes: greedy rows and sampled ones in turn."""
    greedy_and_sampled = torch.tensor([[0, 0, 1, 0, 0.5], [0.8, 5, 0.9, 0.01, 0.618]], dtype=torch.float64)
    return greedy_and_sampled[torch.arange(rows) % 2]


@torch.inference_mode()
def heaviest_encoding(model: Model, units: Sequence[Unit], step_tokens: int) -> None:
    """As many of each as a step may hold. One that is over the budget goes alone."""
    for unit in units:
        for _ in model.encode([unit] * math.ceil(step_tokens / unit.tokens)):
            pass


def lone_prompt(ops: Ops, decoder: Decoder, rows: int, block_size: int) -> tuple[Batch, dict[CacheKind, int]]:
    """A step that holds one whole prompt, and the slots that a cache of each kind needs for it."""
    blocks = math.ceil(rows / block_size)
    recurrent = {kind for kind in decoder.cache_kinds if isinstance(kind, RecurrentCache)}
    sizes = {kind: 1 if kind in recurrent else blocks * block_size for kind in decoder.cache_kinds}
    slots = torch.arange(rows, dtype=torch.int32, device=ops.device)
    batch = Batch(
        positions=slots.float().repeat(decoder.config.position_axes, 1),
        slots=slots,
        starts=torch.tensor([0, rows], dtype=torch.int32, device=ops.device),
        lengths=torch.tensor([rows], dtype=torch.int32, device=ops.device),
        blocks=slots[None, :blocks],
        block_size=block_size,
        token_ids=slots % decoder.config.vocabulary,
        indices=slots % decoder.config.context,
    )
    from_zeros = dataclasses.replace(
        batch,
        slots=torch.where(slots == rows - 1, 0, NO_STATE).int(),
        blocks=slots.new_full((1, 1), NO_STATE),
        recurrent=True,
    )
    return dataclasses.replace(batch, groups={kind.group_name: from_zeros for kind in recurrent}), sizes


@torch.inference_mode()
def heaviest_step(ops: Ops, decoder: Decoder, rows: int, samples: int, additions: int, block_size: int) -> None:
    """One prompt fills the step. Layers share a small cache, since what is computed does not matter."""
    batch, sizes = lone_prompt(ops, decoder, rows, block_size)
    caches = {kind: ops.new_cache(kind, size) for kind, size in sizes.items()}
    x = decoder.embed(torch.arange(rows, dtype=torch.int32, device=ops.device) % decoder.config.vocabulary)
    added = [torch.zeros_like(x) for _ in range(additions)]
    hidden = decoder(x, [caches[kind] for kind in decoder.cache_kinds], batch, added)
    decoder.logits(hidden[:samples]).float().repeat(LOGIT_COPIES, 1)
