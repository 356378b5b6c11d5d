"""Turns settings that were left open into budgets, for this model on this device."""

import logging
import math

import torch

from mirada.core.errors import SettingError
from mirada.core.machine import total_memory
from mirada.core.settings import Settings
from mirada.layers.model import Model
from mirada.ops.interface import Ops
from mirada.scheduler.scheduler import Budgets

logger = logging.getLogger(__name__)

ENCODER_CACHE_BYTES = 256 << 20
CPU_KV_BYTES = 4 << 30
# On a CPU, larger steps are no faster per token, and every running stream waits for them.
CPU_STEP_TOKENS, CPU_TOKENS_BESIDE_STREAMS, CPU_ENCODER_TOKENS = 256, 80, 64
GPU_STEP_TOKENS = 4096
GPU_WORKING_BYTES = 2 << 30


def size_budgets(settings: Settings, ops: Ops, model: Model, context: int, largest_rows: int) -> Budgets:
    """`largest_rows` is what the encoder gives for the costliest item that fits the context."""
    on_cpu = ops.device.type == "cpu"
    if on_cpu and settings.gpu_memory_utilization != Settings.gpu_memory_utilization:
        logger.warning("gpu_memory_utilization has no effect on a CPU; kv_cache_memory_bytes sizes the KV cache.")
    block_bytes = settings.block_size * sum(map(ops.cache_bytes_per_token, model.decoder.cache_kinds))
    longest = math.ceil(context / settings.block_size) * block_bytes
    if settings.kv_cache_memory_bytes:
        kv_bytes, setting = settings.kv_cache_memory_bytes, "kv_cache_memory_bytes"
        if kv_bytes > (memory := total_memory() if on_cpu else torch.cuda.mem_get_info(ops.device)[0]):
            raise SettingError(f"kv_cache_memory_bytes is {kv_bytes}, but the device has {memory} bytes")
    elif on_cpu:
        wanted = max(longest, min(CPU_KV_BYTES, settings.max_num_seqs * longest))
        kv_bytes, setting = min(wanted, total_memory() // 4), "kv_cache_memory_bytes"
    else:
        free, total = torch.cuda.mem_get_info(ops.device)
        allowed = int(total * settings.gpu_memory_utilization) - torch.cuda.memory_allocated(ops.device)
        kv_bytes, setting = min(free, allowed) - GPU_WORKING_BYTES, "gpu_memory_utilization"
    if kv_bytes < block_bytes:
        raise SettingError(f"{setting} leaves {max(kv_bytes, 0)} bytes for the KV cache; a block takes {block_bytes}")
    step_tokens = settings.max_num_batched_tokens or (CPU_STEP_TOKENS if on_cpu else GPU_STEP_TOKENS)
    return Budgets(
        blocks=min(kv_bytes // block_bytes, (2**31 - 1) // settings.block_size),  # slots are 32-bit
        block_size=settings.block_size,
        sequences=settings.max_num_seqs,
        step_tokens=min(step_tokens, settings.max_num_seqs * context),
        tokens_beside_streams=settings.max_num_batched_tokens or (CPU_TOKENS_BESIDE_STREAMS if on_cpu else step_tokens),
        encoder_step_tokens=min(step_tokens, CPU_ENCODER_TOKENS) if on_cpu else step_tokens,
        encoder_cache_bytes=max(ENCODER_CACHE_BYTES, largest_rows * model.decoder.config.width * ops.dtype.itemsize),
        prefix_caching=settings.enable_prefix_caching,
    )
