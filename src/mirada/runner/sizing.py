"""Turns settings that were left open into budgets, for this model on this device."""

import contextlib
import dataclasses
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.media import Unit
from mirada.core.utils.machine import free_memory, total_memory
from mirada.layers.drafts.base import DraftHead
from mirada.layers.model import Model
from mirada.ops.defaults import GPU_ENCODER_CACHE_SHARE, GPU_LEAST_SPARE_BYTES, GPU_SPARE_SHARE, device_defaults
from mirada.ops.interface import Ops
from mirada.ops.memory import CardMemory, is_shortage
from mirada.runner.profiling import heaviest_encoding, heaviest_step
from mirada.runner.speculation import balanced_rows
from mirada.scheduler.budgets import Budgets
from mirada.scheduler.caches.base import CacheKind
from mirada.scheduler.caches.memory import LayerCost, common_groups, divide_memory, sequence_bytes, spare_bytes
from mirada.scheduler.drafting import most_samples

logger = logging.getLogger(__name__)


ENCODER_CACHE_BYTES = 256 << 20
KEPT_CONTEXTS = 16  # A long recording goes by once, so only its latest windows are worth keeping.
CPU_KV_BYTES = 4 << 30

_LESS_WORK = "lower max_num_batched_tokens, max_num_seqs, or the size of media (max_model_len, mm_processor_kwargs)"


class LargestMedia(NamedTuple):
    """The most that requests may bring."""

    tokens: int
    """Those of the costliest item that fits `max_model_len`."""
    parts: int
    """The rows of encoder output for each token."""
    units: Callable[[], Sequence[Unit]]
    """Makes the largest unit of each modality that is allowed."""
    span_tokens: int = 0
    """The most tokens that see each other."""


@contextlib.contextmanager
def explaining_shortage(settings: Settings, ops: Ops, checkpoint: Checkpoint) -> Iterator[None]:
    """Takes a card's first reading, and gives the sizes if the weights do not fit."""
    if ops.memory:
        total, free, _ = ops.memory.read()
        advice = "free the card of other processes, or use a smaller or quantised model, or device='cpu'"
    else:
        total = total_memory()
        free = free_memory()
        advice = "use a smaller model, or quantization='int8' or 'int4'"
    try:
        yield
    except Exception as error:
        # A file that cannot be mapped is reported as damaged, with the shortage as the error's context.
        if not (is_shortage(error) or is_shortage(error.__context__)):
            raise
        files = [] if settings.load_format == "dummy" else weight_files(checkpoint)
        stored = f"their files hold {_gib(sum(path.stat().st_size for path in files))}, and " if files else ""
        raise SettingError(
            f"the weights of {checkpoint.name} do not fit in the free memory of {ops.device}: {stored}{_gib(free)} of "
            f"{_gib(total)} was free, before any working memory; {advice}"
        ) from None


def embedding_budgets(settings: Settings, ops: Ops, max_model_len: int) -> Budgets:
    """There are no caches, and a step hands out all the vectors that are ready."""
    defaults = device_defaults(on_gpu=bool(ops.memory))
    return Budgets(
        caches=(),
        block_size=settings.block_size,
        max_model_len=max_model_len,
        sequences=settings.max_num_seqs or defaults.sequences,
        step_tokens=sys.maxsize,
        tokens_beside_streams=0,
        encoder_step_tokens=settings.max_num_batched_tokens or defaults.embedded_tokens,
        encoder_cache_bytes=ENCODER_CACHE_BYTES,
        prefix_caching=False,
    )


def size_budgets(
    settings: Settings,
    ops: Ops,
    model: Model,
    max_model_len: int,
    media: LargestMedia,
    head: DraftHead | None = None,
    neighbours: int = 1,
) -> Budgets:
    """`neighbours` is how many workers share the main memory."""
    card = ops.memory
    if not card and settings.gpu_memory_utilization != Settings.gpu_memory_utilization:
        logger.warning("gpu_memory_utilization has no effect on a CPU; kv_cache_memory_bytes sizes the KV cache.")
    kinds = list(model.decoder.cache_kinds)
    if head:
        kinds.append(head.cache_kind)
    budgets = _step_budgets(settings, ops, model, max_model_len, media, kinds)
    block_size = budgets.block_size
    layers = [LayerCost(kind, kind.slots_per_block(block_size) * ops.cache_bytes_per_token(kind)) for kind in kinds]
    least = sequence_bytes(layers, 1, block_size)

    if kv_bytes := settings.kv_cache_memory_bytes:
        free = card.read().free if card else free_memory() // neighbours
        if kv_bytes > free:
            has = f"{free} bytes free beside the weights"
            raise SettingError(f"kv_cache_memory_bytes is {kv_bytes}, but the device has {has}; lower it")
    elif card:
        budgets, kv_bytes = _share_card(settings, ops, card, model, head, budgets, media, least)
    else:
        kv_bytes = _share_main_memory(layers, budgets, neighbours)
    if kv_bytes < least:
        raise SettingError(f"kv_cache_memory_bytes leaves {kv_bytes} bytes for the KV cache; a prompt takes {least}")
    return dataclasses.replace(budgets, caches=divide_memory(layers, kv_bytes, budgets))


def common_budgets(each: Sequence[Budgets], encoders: int, batches: int) -> Budgets:
    """What every worker can hold. A replica's units are divided among so many `encoders`."""
    return dataclasses.replace(
        each[0],
        caches=common_groups(budgets.caches for budgets in each),
        encoder_step_tokens=encoders * each[0].encoder_step_tokens,
        encoder_cache_bytes=min(budgets.encoder_cache_bytes for budgets in each),
        batches=batches,
    )


def _step_budgets(
    settings: Settings, ops: Ops, model: Model, max_model_len: int, media: LargestMedia, kinds: list[CacheKind]
) -> Budgets:
    """All budgets but the caches, whose size depends on the memory that a step takes."""
    defaults = device_defaults(on_gpu=bool(ops.memory))
    step_tokens = settings.max_num_batched_tokens or defaults.step_tokens
    sequences = settings.max_num_seqs or defaults.sequences
    context_rows = max((kind.encoder_rows for kind in kinds), default=0)
    row_bytes = model.decoder.config.width * ops.dtype.itemsize
    if context_rows:
        encoder_cache_bytes = KEPT_CONTEXTS * context_rows * row_bytes
    else:
        encoder_cache_bytes = max(ENCODER_CACHE_BYTES, media.tokens * media.parts * row_bytes)
    return Budgets(
        caches=(),
        block_size=settings.block_size,
        max_model_len=max_model_len,
        sequences=sequences,
        step_tokens=min(step_tokens, sequences * max_model_len),
        tokens_beside_streams=settings.max_num_batched_tokens or defaults.tokens_beside_streams,
        encoder_step_tokens=min(step_tokens, defaults.most_encoder_tokens),
        encoder_cache_bytes=encoder_cache_bytes,
        span_tokens=min(media.span_tokens, max_model_len),
        drafts=settings.speculation.num_speculative_tokens if settings.speculation else 0,
        balanced_rows=balanced_rows(bool(ops.memory), model.decoder.config),
        # Beside a context, a prefix is a few tokens that serve no other recording, and would only fill the memory.
        prefix_caching=settings.enable_prefix_caching and not context_rows,
    )


def _share_main_memory(layers: list[LayerCost], budgets: Budgets, neighbours: int) -> int:
    """The bytes for the KV cache. They must be free, since the prefix cache touches them all in the end."""
    longest = sequence_bytes(layers, budgets.max_model_len, budgets.block_size)
    spare = spare_bytes(layers, budgets)
    # Spare blocks may take a quarter of the whole, and that must not shorten the longest sequence.
    least = longest + min(spare, longest // 2)
    wanted = max(least, min(CPU_KV_BYTES, budgets.sequences * longest + spare))
    most = min(total_memory() // 4, free_memory() // 2) // neighbours
    return min(wanted, most)


def _share_card(
    settings: Settings,
    ops: Ops,
    card: CardMemory,
    model: Model,
    head: DraftHead | None,
    budgets: Budgets,
    media: LargestMedia,
    least_kv_bytes: int,
) -> tuple[Budgets, int]:
    """The budgets with the encoder's cache on this card, and the bytes that are left for the KV cache."""
    total, free, weights = card.read()
    sizes = f"the weights take {_gib(weights)} and leave {_gib(free)} of {_gib(total)} free"
    units = media.units()
    try:
        working = _working_memory(ops, card, model, budgets, units, additions=media.parts - 1)
    except torch.OutOfMemoryError:
        problem = f"the model does not fit {ops.device}: {sizes}, and the largest step needs more working memory"
        raise SettingError(f"{problem}; {_LESS_WORK}") from None
    if head:
        # The decoder's states for a head stay on the card, and the head works on a copy of them.
        working += 2 * budgets.most_rows * len(head.taps) * model.decoder.config.width * ops.dtype.itemsize
    working += max(GPU_LEAST_SPARE_BYTES, int(total * GPU_SPARE_SHARE))
    outputs = max(budgets.encoder_cache_bytes, int(total * GPU_ENCODER_CACHE_SHARE)) if units else 0

    free = card.read().free
    allowed = int(total * settings.gpu_memory_utilization)
    kv_bytes = min(free, allowed - weights) - working - outputs
    if kv_bytes < least_kv_bytes:
        change = "raise gpu_memory_utilization" if allowed - weights < free else "free the card of other processes"
        raise SettingError(
            f"no memory is left for the KV cache on {ops.device}: {sizes}, working memory takes {_gib(working)}, "
            f"the encoder's cache {_gib(outputs)}, and gpu_memory_utilization allows {_gib(allowed)} in all; "
            f"{change}, or {_LESS_WORK}"
        )
    return dataclasses.replace(budgets, encoder_cache_bytes=max(outputs, budgets.encoder_cache_bytes)), kv_bytes


def _working_memory(
    ops: Ops, card: CardMemory, model: Model, budgets: Budgets, units: Sequence[Unit], additions: int
) -> int:
    """The peaks of the decoder and the encoder are added, because the memory that one frees seldom suits the other."""
    rows = budgets.most_rows
    samples = most_samples(budgets)

    def peak(work: Callable[[], None]) -> int:
        if ops.warms_up:
            work()  # A first run may check the kernels, which takes memory that no later step needs.
        return card.peak(work)

    decoding = peak(lambda: heaviest_step(ops, model.decoder, rows, samples, additions, budgets.block_size))
    encoding = peak(lambda: heaviest_encoding(model, units, budgets.encoder_step_tokens))
    replaying = decoding if ops.warms_up and not ops.eager else 0  # Those replays keep memory of their own.
    return decoding + replaying + encoding


def _gib(count: int) -> str:
    return f"{count / 2**30:.2f} GiB"
