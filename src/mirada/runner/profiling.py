"""The heaviest work that a step can bring, for measuring the memory that it takes."""

import dataclasses
import math
from collections.abc import Sequence

import torch

from mirada.core.media import Unit
from mirada.layers.model import AnyDecoder, Model
from mirada.ops.interface import Batch, Ops

LOGIT_COPIES = 4  # for penalties, log-probabilities and ranking


@torch.inference_mode()
def heaviest_encoding(model: Model, units: Sequence[Unit], step_tokens: int) -> None:
    """As many of each as a step may hold. One that is over the budget goes alone."""
    for unit in units:
        for _ in model.encode([unit] * math.ceil(step_tokens / unit.tokens)):
            pass


@torch.inference_mode()
def heaviest_step(ops: Ops, decoder: AnyDecoder, rows: int, drawn: int, additions: int, block_size: int) -> None:
    """One prompt fills the step. Layers share a small cache, since what is computed does not matter."""
    blocks = math.ceil(rows / block_size)
    caches = {kind: ops.new_cache(kind, blocks * block_size) for kind in set(decoder.cache_kinds)}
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
    batch = dataclasses.replace(batch, cross=batch)
    x = decoder.embed(slots % decoder.config.vocabulary)
    added = [torch.zeros_like(x) for _ in range(additions)]
    hidden = decoder(x, [caches[kind] for kind in decoder.cache_kinds], batch, added)
    decoder.logits(hidden[:drawn]).float().repeat(LOGIT_COPIES, 1)
