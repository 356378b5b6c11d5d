"""Refuses, before anything is loaded, sizes that do not divide the model."""

import logging
from collections.abc import Iterable

from mirada.core.errors import SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.core.scale import DEEP_EP
from mirada.core.settings import Settings
from mirada.layers.config import DecoderConfig, ExpertsConfig
from mirada.prompt.frontend import Frontend

logger = logging.getLogger(__name__)


def check_division(front: Frontend, settings: Settings) -> ExpertRecord | None:
    """Returns the record that gives the experts' first placement."""
    name, (_, stages, shards) = front.checkpoint.name, settings.sizes
    check_backend(settings)
    if not front.layout.divisible:
        if stages * shards > 1 or settings.expert_ranks > 1:
            raise SettingError(f"{name} cannot be divided among devices; data_parallel_size alone works with it")
        return None
    decoder = front.layout.decoder
    if shards not in (fitting := _shard_counts(decoder)):
        heads = f"{decoder.heads} attention heads with {decoder.kv_heads} for keys and values"
        raise SettingError(f"tensor_parallel_size {shards} does not divide the {heads}; use {_either(fitting)}")
    if stages > decoder.layers:
        raise SettingError(f"pipeline_parallel_size {stages} is more than the layers; use 1 to {decoder.layers}")
    if settings.expert_ranks == 1:
        return None
    if not decoder.experts:
        raise SettingError(f"enable_expert_parallel is for a mixture of experts, and {name} has none")
    return _check_experts(decoder.experts, settings)


def check_backend(settings: Settings) -> None:
    """Workers ask again, once they know their device."""
    if settings.all2all_backend in DEEP_EP and settings.expert_ranks > 1 and settings.device == "cpu":
        raise SettingError(f"all2all_backend={settings.all2all_backend} needs GPUs; use auto")


def _shard_counts(decoder: DecoderConfig) -> list[int]:
    counts = (count for count in range(1, decoder.heads + 1) if decoder.heads % count == 0)
    return [count for count in counts if decoder.kv_heads % count == 0 or count % decoder.kv_heads == 0]


def _check_experts(experts: ExpertsConfig, settings: Settings) -> ExpertRecord | None:
    balancing, ranks = settings.balancing, settings.expert_ranks
    for name in balancing.unread:
        logger.warning("eplb_config.%s has no effect here.", name)
    places = settings.enable_eplb or balancing.initial_record or balancing.num_redundant_experts is not None
    if (slots := balancing.slots(experts.count, ranks) if places else experts.count) % ranks:
        fitting = _either(count for count in range(2, slots + 1) if slots % count == 0)
        raise SettingError(
            f"{slots} experts do not divide among {ranks} devices (tensor_parallel_size times data_parallel_size); "
            f"use {fitting}, or set eplb_config.num_redundant_experts to {slots - experts.count + -slots % ranks}"
        )
    if not balancing.initial_record:
        return None
    record = ExpertRecord.read(balancing.initial_record)
    pools = [(layer, pool) for layer in sorted(experts.layers) for pool in range(1 + bool(experts.second_pool))]
    record.check_fits(pools, experts.count)
    return record


def _either(counts: Iterable[int]) -> str:
    *others, last = map(str, counts)
    return f"{', '.join(others)} or {last}" if others else last
