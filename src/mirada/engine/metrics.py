"""The engine's metrics, under vLLM's names: what each one means, and the records that hold their readings."""

import statistics
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from mirada.core.timings import Preparing

PREFIX = "mirada:"

# These are the upper bounds of the histograms' buckets.
SECONDS = tuple(round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2.5, 5, 7.5))
COUNTS = tuple(digit * 10.0**power for power in range(6) for digit in (1, 2, 5))

_GAUGES = {
    "num_requests_running": "Sequences that hold KV blocks.",
    "num_requests_waiting": "Sequences that wait for their turn.",
    "kv_cache_usage_perc": "The part of the KV cache in use, from 0 to 1.",
}
COUNTERS = {
    "num_preemptions": "Times that a sequence lost its KV blocks to another.",
    "encoder_units": "Tiles, images and groups of frames that were encoded.",
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that came from the prefix cache.",
    "mm_cache_queries": "Media items in prompts.",
    "mm_cache_hits": "Media items of which nothing had to be encoded.",
}
MEDIA_STAGES = {
    stage: f"request_{stage}_seconds"
    for stage in (*get_args(Preparing), "preprocessor_total_time", "encoder_forward_time")
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Between two tokens of an answer.",
    "e2e_request_latency_seconds": "From a request's arrival to its end.",
    "request_queue_time_seconds": "Time before the first token that was not spent on the request.",
    "request_prefill_time_seconds": "The decoder's time before the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_inference_time_seconds": "Encoder, prefill and decode time together.",
    "request_time_per_output_token_seconds": "A request's mean time between tokens.",
    "request_prompt_tokens": "The length of a prompt.",
    "request_generation_tokens": "The length of an answer.",
    "request_max_num_generation_tokens": "The length of a request's longest answer.",
    "request_params_n": "A request's number of answers.",
    **{name: f"The {stage} of a request with media." for stage, name in MEDIA_STAGES.items()},
}
_DRAFTS = {
    "spec_decode_num_drafts": "Times that a sequence's step had drafted tokens.",
    "spec_decode_num_draft_tokens": "Drafted tokens.",
    "spec_decode_num_accepted_tokens": "Drafted tokens that were accepted.",
    "spec_decode_num_draft_tokens_per_pos": "Drafted tokens, by their position in the draft.",
    "spec_decode_num_accepted_tokens_per_pos": "Accepted tokens, by their position in the draft.",
}
_SCALE = {
    "num_replicas_alive": "Data-parallel replicas that serve.",
    "requests_routed": "Requests that were sent to a replica.",
    "eplb_experts_moved": "Copies of experts that balancing has put on another device.",
    "eplb_imbalance": "The busiest device's load of experts over the mean, where 1 is even.",
}
DESCRIPTIONS = (
    _GAUGES | COUNTERS | HISTOGRAMS | _DRAFTS | _SCALE | {"request_success": "Answers that ended, by reason."}
)
# Over several replicas, all other metrics are summed.
_NOT_SUMMED: dict[str, Callable[[list[float]], float]] = {
    f"{PREFIX}kv_cache_usage_perc": statistics.fmean,
    f"{PREFIX}eplb_imbalance": max,
}


@dataclass(frozen=True)
class Metric:
    name: str
    labels: dict[str, str]


@dataclass(frozen=True)
class Counter(Metric):
    value: int


@dataclass(frozen=True)
class Gauge(Metric):
    value: float


@dataclass(frozen=True)
class Histogram(Metric):
    count: int
    sum: float
    buckets: dict[str, int]
    """For each upper bound, and last for "+Inf", the observations up to it."""


def balancing_metrics(moved: int, imbalance: float) -> list[Metric]:
    return [Counter(f"{PREFIX}eplb_experts_moved", {}, moved), Gauge(f"{PREFIX}eplb_imbalance", {}, imbalance)]


def routing_metrics(alive: int, routed: Sequence[int]) -> list[Metric]:
    """`routed` has the number of requests that each replica was sent."""
    readings: list[Metric] = [Gauge(f"{PREFIX}num_replicas_alive", {}, alive)]
    for replica, count in enumerate(routed):
        readings.append(Counter(f"{PREFIX}requests_routed", {"replica": str(replica)}, count))
    return readings


def merged(metrics: Iterable[Metric]) -> list[Metric]:
    """One for each name and labels, from those of several replicas."""
    alike: dict[object, list[Metric]] = {}
    for metric in metrics:
        alike.setdefault((metric.name, *metric.labels.items()), []).append(metric)
    return [_total(parts) for parts in alike.values()]


def _total(parts: list[Any]) -> Metric:
    first: Counter | Gauge | Histogram = parts[0]
    if isinstance(first, Histogram):
        buckets = {bound: sum(part.buckets[bound] for part in parts) for bound in first.buckets}
        return replace(first, count=buckets["+Inf"], sum=sum(part.sum for part in parts), buckets=buckets)
    combine = _NOT_SUMMED.get(first.name, sum)
    value: Any = combine([part.value for part in parts])
    return replace(first, value=value)
