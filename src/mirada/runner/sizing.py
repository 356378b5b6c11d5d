"""Turns settings that were left open into budgets, for this model on this device."""

import contextlib
import dataclasses
import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from mirada.checkpoint.files import Checkpoint
from mirada.core.cache import CacheKind, SlidingCache, context_rows
from mirada.core.errors import SettingError
from mirada.core.machine import free_memory, total_memory
from mirada.core.media import Unit
from mirada.core.settings import Settings
from mirada.layers.eagle import DraftHead
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.ops.memory import CardMemory, is_shortage
from mirada.runner.profiling import heaviest_encoding, heaviest_step
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.drafting import most_draws
from mirada.scheduler.window import blocks_per_sequence

logger = logging.getLogger(__name__)

ENCODER_CACHE_BYTES = 256 << 20
KEPT_CONTEXTS = 16  # a long recording goes by once, so only its latest windows are worth keeping
CPU_KV_BYTES = 4 << 30
# On a CPU, larger steps are no faster per token, and every running stream waits for them.
CPU_STEP_TOKENS, CPU_TOKENS_BESIDE_STREAMS, CPU_ENCODER_TOKENS = 256, 80, 64
CPU_SEQUENCES, GPU_SEQUENCES = 64, 256
GPU_STEP_TOKENS = 4096
CPU_EMBEDDED_TOKENS, GPU_EMBEDDED_TOKENS = 1024, 16384  # in one batch, which no stream waits for
GPU_ENCODER_CACHE_SHARE = 1 / 64
GPU_SPARE_SHARE, GPU_LEAST_SPARE_BYTES = 1 / 40, 512 << 20  # for graphs, kernels' code and gaps between tensors

_ON_A_CARD = "free the card of other processes, or use a smaller or quantised model, or device='cpu'"
_LESS_WORK = "lower max_num_batched_tokens, max_num_seqs, or the size of media (max_model_len, mm_processor_kwargs)"


class Media(NamedTuple):
    """The most that requests may bring."""

    tokens: int
    """Of the costliest item that fits the context."""
    parts: int
    """Rows of encoder output for each token."""
    units: Callable[[], Sequence[Unit]]
    """Makes the largest unit of each modality that is allowed."""


@contextlib.contextmanager
def explaining_shortage(settings: Settings, ops: Ops, checkpoint: Checkpoint) -> Iterator[None]:
    """Takes a card's first reading, and gives the sizes if the weights do not fit."""
    total, free = card.read()[:2] if (card := ops.memory) else (total_memory(), free_memory())
    try:
        yield
    except Exception as error:
        if not (is_shortage(error) or is_shortage(error.__context__)):  # a file that cannot be mapped is not damaged
            raise
        files = [] if settings.load_format == "dummy" else checkpoint.weight_files()
        stored = f"their files hold {_gib(sum(path.stat().st_size for path in files))}, and " if files else ""
        advice = _ON_A_CARD if card else "use a smaller model, or quantization='int8' or 'int4'"
        raise SettingError(
            f"the weights of {checkpoint.name} do not fit in the free memory of {ops.device}: {stored}{_gib(free)} of "
            f"{_gib(total)} was free, before any working memory; {advice}"
        ) from None


def embedding_budgets(settings: Settings, ops: Ops) -> Budgets:
    """There are no blocks, and a step hands out all the vectors that are ready."""
    batch, sequences = (GPU_EMBEDDED_TOKENS, GPU_SEQUENCES) if ops.memory else (CPU_EMBEDDED_TOKENS, CPU_SEQUENCES)
    return Budgets(
        blocks=0,
        block_size=settings.block_size,
        sequences=settings.max_num_seqs or sequences,
        step_tokens=sys.maxsize,
        tokens_beside_streams=0,
        encoder_step_tokens=settings.max_num_batched_tokens or batch,
        encoder_cache_bytes=ENCODER_CACHE_BYTES,
        prefix_caching=False,
    )


def size_budgets(
    settings: Settings,
    ops: Ops,
    model: Model,
    context: int,
    media: Media,
    head: DraftHead | None = None,
    neighbours: int = 1,
) -> Budgets:
    """`neighbours` is how many workers share the main memory."""
    card = ops.memory
    if not card and settings.gpu_memory_utilization != Settings.gpu_memory_utilization:
        logger.warning("gpu_memory_utilization has no effect on a CPU; kv_cache_memory_bytes sizes the KV cache.")
    step_tokens = settings.max_num_batched_tokens or (GPU_STEP_TOKENS if card else CPU_STEP_TOKENS)
    sequences = settings.max_num_seqs or (GPU_SEQUENCES if card else CPU_SEQUENCES)
    row_bytes = model.decoder.config.width * ops.dtype.itemsize
    kinds = [*model.decoder.cache_kinds, *([head.cache_kind] if head else [])]
    context_blocks = math.ceil(context_rows(kinds) / settings.block_size)
    kept_contexts = KEPT_CONTEXTS * context_rows(kinds) * row_bytes
    budgets = Budgets(
        blocks=0,
        block_size=settings.block_size,
        sequences=sequences,
        step_tokens=min(step_tokens, sequences * context),
        tokens_beside_streams=settings.max_num_batched_tokens or (step_tokens if card else CPU_TOKENS_BESIDE_STREAMS),
        encoder_step_tokens=step_tokens if card else min(step_tokens, CPU_ENCODER_TOKENS),
        encoder_cache_bytes=kept_contexts or max(ENCODER_CACHE_BYTES, media.tokens * media.parts * row_bytes),
        drafts=settings.speculation.num_speculative_tokens if settings.speculation else 0,
        context_blocks=context_blocks,
        # Beside a context, a prefix is a few tokens that serve no other recording, and would only fill the memory.
        prefix_caching=settings.enable_prefix_caching and not context_blocks,
    )
    block_bytes = settings.block_size * sum(map(ops.cache_bytes_per_token, kinds))
    if kv_bytes := settings.kv_cache_memory_bytes:
        if kv_bytes > (free := card.read().free if card else free_memory() // neighbours):
            has = f"{free} bytes free beside the weights; lower it"
            raise SettingError(f"kv_cache_memory_bytes is {kv_bytes}, but the device has {has}")
    elif card:
        # The decoder's states for a head stay on the card, and the head works on a copy of them.
        tapped = 2 * budgets.step_tokens * head.config.tapped_width * ops.dtype.itemsize if head else 0
        budgets, kv_bytes = _share_card(settings, ops, card, model, budgets, media, block_bytes, tapped)
    else:
        longest = (math.ceil(context / settings.block_size) + context_blocks) * block_bytes
        most = min(total_memory() // 4, free_memory() // 2) // neighbours  # the prefix cache touches it all in the end
        kv_bytes = min(max(longest, min(CPU_KV_BYTES, budgets.sequences * longest)), most)
    if kv_bytes < (least := (1 + context_blocks) * block_bytes):
        raise SettingError(f"kv_cache_memory_bytes leaves {kv_bytes} bytes for the KV cache; a prompt takes {least}")
    return _in_blocks(budgets, ops, kinds, kv_bytes, context)


def common_budgets(each: Sequence[Budgets], encoders: int, batches: int) -> Budgets:
    """What every worker can hold. So many of them divide a replica's units."""
    return dataclasses.replace(
        each[0],
        blocks=min(one.blocks for one in each),
        window=max(one.window for one in each),
        window_blocks=min((one.window_blocks for one in each if one.window), default=0),
        encoder_step_tokens=encoders * each[0].encoder_step_tokens,
        encoder_cache_bytes=min(one.encoder_cache_bytes for one in each),
        batches=batches,
    )


def _in_blocks(budgets: Budgets, ops: Ops, kinds: Sequence[CacheKind], kv_bytes: int, context: int) -> Budgets:
    """Sliding layers get blocks of their own, if that leaves more for the others."""
    size, sliding = budgets.block_size, [kind for kind in kinds if isinstance(kind, SlidingCache)]
    block_bytes, sliding_bytes = (size * sum(map(ops.cache_bytes_per_token, some)) for some in (kinds, sliding))
    blocks, window = kv_bytes // block_bytes, max((kind.window for kind in sliding), default=0)
    own, shared = blocks_per_sequence(window, size), math.ceil(budgets.step_tokens / size)
    if 0 < window < context and own + shared < blocks:
        count = min(budgets.sequences * own + shared, max(own + shared, blocks // 2))
        budgets, others = dataclasses.replace(budgets, window=window, window_blocks=count), block_bytes - sliding_bytes
        blocks = (
            (kv_bytes - count * sliding_bytes) // others if others else budgets.sequences * math.ceil(context / size)
        )
    return dataclasses.replace(budgets, blocks=min(blocks, (2**31 - 1) // size))  # slots are 32-bit


def _share_card(
    settings: Settings,
    ops: Ops,
    card: CardMemory,
    model: Model,
    budgets: Budgets,
    media: Media,
    block_bytes: int,
    held: int,
) -> tuple[Budgets, int]:
    """The budgets with the encoder's cache on this card, and the bytes that are left for the KV cache."""
    (total, free, weights), units = card.read(), media.units()
    facts = f"the weights take {_gib(weights)} and leave {_gib(free)} of {_gib(total)} free"
    step = budgets.step_tokens, most_draws(budgets), media.parts - 1, budgets.block_size
    try:
        # Added, because the blocks that one of them frees seldom suit the other.
        working = card.peak(lambda: heaviest_step(ops, model.decoder, *step))
        working += card.peak(lambda: heaviest_encoding(model, units, budgets.encoder_step_tokens))
    except torch.OutOfMemoryError:
        problem = f"the model does not fit {ops.device}: {facts}, and the largest step needs more working memory"
        raise SettingError(f"{problem}; {_LESS_WORK}") from None
    outputs = max(budgets.encoder_cache_bytes, int(total * GPU_ENCODER_CACHE_SHARE)) if units else 0
    working += held + max(GPU_LEAST_SPARE_BYTES, int(total * GPU_SPARE_SHARE))
    free, allowed = card.read().free, int(total * settings.gpu_memory_utilization)
    kv_bytes = min(free, allowed - weights) - working - outputs
    if kv_bytes < block_bytes:
        change = "raise gpu_memory_utilization" if allowed - weights < free else "free the card of other processes"
        raise SettingError(
            f"no memory is left for the KV cache on {ops.device}: {facts}, working memory takes {_gib(working)}, "
            f"the encoder's cache {_gib(outputs)}, and gpu_memory_utilization allows {_gib(allowed)} in all; "
            f"{change}, or {_LESS_WORK}"
        )
    return dataclasses.replace(budgets, encoder_cache_bytes=max(outputs, budgets.encoder_cache_bytes)), kv_bytes


def _gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
