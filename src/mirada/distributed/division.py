"""Refuses, before anything is loaded, sizes that do not divide the model."""

import logging
from collections.abc import Iterable

from mirada.core.config.scale import DEEP_EP
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.layers.config import DecoderConfig, ExpertsConfig
from mirada.layers.stages import possible_cuts
from mirada.prompt.frontend import Frontend

logger = logging.getLogger(__name__)


def check_division(front: Frontend, settings: Settings) -> ExpertRecord | None:
    """Returns the record that gives the experts' first placement."""
    name = front.checkpoint.name
    _, stages, shards = settings.sizes
    check_backend(settings)
    if front.layout.embeds:
        if stages * shards > 1 or settings.expert_ranks > 1:
            raise SettingError(f"{name} cannot be divided among devices; data_parallel_size alone works with it")
        return None
    decoder = front.layout.decoder
    _check_shards(decoder, shards)
    _check_stages(decoder, stages)
    if settings.expert_ranks == 1:
        return None
    if not decoder.experts:
        raise SettingError(f"enable_expert_parallel is for a mixture of experts, and {name} has none")
    return _check_experts(decoder.experts, list(decoder.expert_layers), settings)


def check_backend(settings: Settings) -> None:
    """Workers ask again, once they know their device."""
    if settings.all2all_backend in DEEP_EP and settings.expert_ranks > 1 and settings.device == "cpu":
        raise SettingError(f"all2all_backend={settings.all2all_backend} needs GPUs; use auto")


def _check_shards(decoder: DecoderConfig, shards: int) -> None:
    mixers = dict.fromkeys(decoder.mixers)
    for mixer in mixers:
        if not mixer.divides_among(shards):
            counts = range(1, decoder.width + 1)
            fitting = _either(count for count in counts if all(one.divides_among(count) for one in mixers))
            raise SettingError(f"tensor_parallel_size {shards} does not divide the {mixer.describe()}; use {fitting}")


def _check_stages(decoder: DecoderConfig, stages: int) -> None:
    most = 1 + len(possible_cuts(decoder))
    if stages <= most:
        return
    if most == len(decoder.layers):
        problem = "is more than the layers"
    else:
        problem = "would put layers that share a KV cache on different stages"
    raise SettingError(f"pipeline_parallel_size {stages} {problem}; use 1 to {most}")


def _check_experts(experts: ExpertsConfig, layers: list[int], settings: Settings) -> ExpertRecord | None:
    balancing = settings.balancing
    ranks = settings.expert_ranks
    for name in balancing.unread:
        logger.warning("eplb_config.%s has no effect here.", name)
    places = settings.enable_eplb or balancing.initial_record or balancing.num_redundant_experts is not None
    slots = balancing.slots(experts.count, ranks) if places else experts.count
    if slots % ranks:
        fitting = _either(count for count in range(2, slots + 1) if slots % count == 0)
        raise SettingError(
            f"{slots} experts do not divide among {ranks} devices (tensor_parallel_size times data_parallel_size); "
            f"use {fitting}, or set eplb_config.num_redundant_experts to {slots - experts.count + -slots % ranks}"
        )
    if not balancing.initial_record:
        return None
    record = ExpertRecord.read(balancing.initial_record)
    pools_per_layer = 2 if experts.second_pool else 1
    pools = [(layer, pool) for layer in layers for pool in range(pools_per_layer)]
    record.check_fits(pools, experts.count)
    return record


def _either(counts: Iterable[int]) -> str:
    *others, last = map(str, counts)
    return f"{', '.join(others)} or {last}" if others else last
