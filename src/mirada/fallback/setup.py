"""From a checkpoint to a runner, for either path."""

from collections.abc import Callable
from typing import cast

from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.utils.machine import free_memory, total_memory
from mirada.fallback.layout import FallbackLayout
from mirada.fallback.model import FallbackModel
from mirada.fallback.runner import ForeignCache, TransformersRunner
from mirada.ops.cpu import CpuOps
from mirada.ops.defaults import device_defaults
from mirada.ops.interface import Ops
from mirada.prompt.frontend import Frontend
from mirada.runner.executor import LocalExecutor
from mirada.runner.runner import Runner
from mirada.runner.setup import LoadedModel
from mirada.runner.sizing import ENCODER_CACHE_BYTES, LargestMedia, explaining_shortage, size_budgets
from mirada.scheduler.budgets import Budgets, GroupBudget

LARGE_ITEM_TOKENS = 16_384  # The encoder's cache has room for an item of this size. A larger one is not kept for later.


def check_settings(settings: Settings) -> None:
    """Refuses by name what neither path can give."""
    speculation = settings.speculation
    asked = {
        "tensor_parallel_size": settings.tensor_parallel_size > 1,
        "pipeline_parallel_size": settings.pipeline_parallel_size > 1,
        "data_parallel_size": settings.data_parallel_size > 1,
        "distributed_executor_backend=ray": settings.distributed_executor_backend == "ray",
        "a draft head in speculative_config": speculation and speculation.has_head,
        "video_pruning_rate": settings.video_pruning_rate,
        "load_format=dummy": settings.load_format == "dummy",
        f"quantization={settings.quantization}": settings.quantization not in (None, "int8", "int4"),
        "enable_lora": settings.enable_lora,
        "tokenizer": settings.tokenizer,
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise SettingError(f"{name} needs a native family, and this model runs through transformers")


class LoadedFallback(LoadedModel):
    model: FallbackModel

    def __init__(self, front: Frontend, settings: Settings, ops: Ops) -> None:
        layout = cast(FallbackLayout, front.layout)
        self.settings = settings
        self.ops = ops
        self.head = None
        self._layout = layout
        with explaining_shortage(settings, ops, front.checkpoint):
            self.model = FallbackModel(layout, settings, ops)
        self._identity = self.model.identity() if settings.cache_dir else b""
        if layout.findings.is_native:
            media = LargestMedia(min(front.context, LARGE_ITEM_TOKENS), 1, lambda: self.model.examples)
            with ops.checking():
                self.budgets = size_budgets(settings, ops, self.model, front.context, media)
        else:
            self.budgets = _foreign_budgets(layout, settings, ops, front.context)

    def runner(self, budgets: Budgets, make: Callable[[], Runner] | None = None) -> LocalExecutor:
        cache = budgets.caches[0].kind
        if isinstance(cache, ForeignCache):
            return TransformersRunner(self.ops, self.model, cache, self._layout.vocabulary_size)
        return super().runner(budgets, make)


def _foreign_budgets(layout: FallbackLayout, settings: Settings, ops: Ops, max_model_len: int) -> Budgets:
    """transformers' caches are taken to keep the keys and values of every token in every layer, as most do."""
    for name, is_asked in {
        "speculative_config": settings.speculation,
        "kv_cache_dtype": settings.kv_cache_dtype != "auto",
        # Only on a CPU are the native products put under transformers' layers.
        f"quantization={settings.quantization} on a GPU": settings.quantization and not isinstance(ops, CpuOps),
    }.items():
        if is_asked:
            raise SettingError(
                f"{name} needs Mirada's own decoder, and this model runs on transformers' language model"
            )
    text = layout.text_config
    sizes = {name: size for name, size in text.to_dict().items() if isinstance(size, int) and size > 0}
    heads = sizes.get("num_attention_heads", 1)
    cache = ForeignCache(sizes.get("num_key_value_heads", heads), sizes.get("head_dim", text.hidden_size // heads))
    token_bytes = 2 * cache.heads * cache.head_dim * getattr(text, "num_hidden_layers", 1) * ops.dtype.itemsize
    if ops.memory:
        total, free, _ = ops.memory.read()
        usable = min(free, int(total * settings.gpu_memory_utilization)) // 2
    else:
        usable = min(total_memory() // 4, free_memory() // 2)
    defaults = device_defaults(on_gpu=bool(ops.memory))
    sequences = settings.max_num_seqs or defaults.sequences
    blocks = (settings.kv_cache_memory_bytes or usable) // (token_bytes * settings.block_size)
    if not blocks:
        raise SettingError(f"kv_cache_memory_bytes must be at least {token_bytes * settings.block_size} for this model")
    step_tokens = settings.max_num_batched_tokens or defaults.step_tokens
    return Budgets(
        caches=(GroupBudget(cache, min(blocks, sequences * cache.table_length(max_model_len, settings.block_size))),),
        block_size=settings.block_size,
        max_model_len=max_model_len,
        sequences=sequences,
        step_tokens=step_tokens,
        tokens_beside_streams=step_tokens,
        encoder_step_tokens=1,  # Units gain nothing from each other's company.
        encoder_cache_bytes=ENCODER_CACHE_BYTES,
        prefix_caching=False,
    )
