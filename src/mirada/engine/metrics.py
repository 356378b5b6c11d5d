"""What the engine counts, under vLLM's names."""

import bisect
import itertools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

from mirada.core.outputs import FinishReason, RequestOutput
from mirada.core.timings import Preparing
from mirada.engine.request import Request
from mirada.scheduler.drafting import Drafting

PREFIX = "mirada:"

SECONDS = tuple(round(digit * 10.0**power, 4) for power in range(-3, 4) for digit in (1, 1.5, 2.5, 5, 7.5))
_COUNTS = tuple(digit * 10.0**power for power in range(6) for digit in (1, 2, 5))

_GAUGES = {
    "num_requests_running": "Sequences that hold KV blocks.",
    "num_requests_waiting": "Sequences that wait for their turn.",
    "kv_cache_usage_perc": "The part of the KV cache in use, from 0 to 1.",
}
_COUNTERS = {
    "num_preemptions": "Times that a sequence lost its KV blocks to another.",
    "encoder_units": "Tiles, images and groups of frames that were encoded.",
    "prompt_tokens": "Prompt tokens, cached or not.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens that were looked for in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that came from the prefix cache.",
    "mm_cache_queries": "Media items in prompts.",
    "mm_cache_hits": "Media items of which nothing had to be encoded.",
}
_MEDIA_STAGES = {
    stage: f"request_{stage}_seconds"
    for stage in (*get_args(Preparing), "preprocessor_total_time", "encoder_forward_time")
}
_HISTOGRAMS = {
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
    **{name: f"The {stage} of a request with media." for stage, name in _MEDIA_STAGES.items()},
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
    _GAUGES | _COUNTERS | _HISTOGRAMS | _DRAFTS | _SCALE | {"request_success": "Answers that ended, by reason."}
)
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


class _Tally:
    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds, self._counts, self._sum = bounds, [0] * (len(bounds) + 1), 0.0

    def add(self, value: float) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += 1
        self._sum += value

    def read(self, name: str) -> Histogram:
        counts = list(itertools.accumulate(self._counts.copy()))
        buckets = dict(zip([*map(str, self._bounds), "+Inf"], counts, strict=True))
        return Histogram(name, {}, counts[-1], self._sum, buckets)


class Recorder:
    """One thread writes. Others may read without a lock, since no container ever changes its size."""

    def __init__(self) -> None:
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._reasons: dict[str, int] = dict.fromkeys(get_args(FinishReason), 0)
        self._tallies = {name: _Tally(SECONDS if name.endswith("_seconds") else _COUNTS) for name in _HISTOGRAMS}

    def tokens(self, count: int, since_last: float | None) -> None:
        self._counts["generation_tokens"] += count
        if since_last is not None:
            self._tallies["inter_token_latency_seconds"].add(since_last)

    def prefilled(self, request: Request) -> None:
        prompt, counts = request.prompt, self._counts
        counts["prompt_tokens"] += len(prompt.token_ids)
        counts["prefix_cache_queries"] += len(prompt.token_ids)
        counts["prefix_cache_hits"] += request.completions[0].sequence.cached_tokens
        counts["mm_cache_queries"] += len(prompt.media)
        counts["mm_cache_hits"] += sum(not request.units_encoded[item] for item in range(len(prompt.media)))
        self._tallies["time_to_first_token_seconds"].add(_before_first_token(request.timings.report()))

    def ended(self, output: RequestOutput) -> None:
        """A request that was cut short says nothing about lengths and times."""
        for answer in output.outputs:
            self._reasons[answer.finish_reason or "abort"] += 1
        lengths, times = [len(answer.token_ids) for answer in output.outputs], output.timings
        begun = all(answer.token_ids or answer.finish_reason == "stop" for answer in output.outputs)
        if not begun or any(answer.finish_reason == "abort" for answer in output.outputs):
            return
        decode = times["decode_time"]
        values = [
            ("e2e_request_latency_seconds", _before_first_token(times) + decode),
            *((f"request_{stage}_seconds", times[stage]) for stage in ("queue_time", "prefill_time", "decode_time")),
            ("request_inference_time_seconds", times["encoder_forward_time"] + times["prefill_time"] + decode),
            ("request_prompt_tokens", len(output.prompt_token_ids)),
            *(("request_generation_tokens", length) for length in lengths),
            ("request_max_num_generation_tokens", max(lengths)),
            ("request_params_n", len(lengths)),
        ]
        if max(lengths) > 1:
            values.append(("request_time_per_output_token_seconds", decode / (max(lengths) - 1)))
        if output.media:
            values += [(name, times[stage]) for stage, name in _MEDIA_STAGES.items()]
        for name, value in values:
            self._tallies[name].add(value)

    def read(self, gauges: Mapping[str, float], counts: Mapping[str, int]) -> list[Metric]:
        """The arguments are what the scheduler counts itself."""
        return [
            *(Gauge(PREFIX + name, {}, gauges[name]) for name in _GAUGES),
            *(Counter(PREFIX + name, {}, count) for name, count in {**self._counts, **counts}.items()),
            *(Counter(f"{PREFIX}request_success", {"finished_reason": why}, n) for why, n in self._reasons.items()),
            *(tally.read(PREFIX + name) for name, tally in self._tallies.items()),
        ]


def draft_metrics(drafting: Drafting | None) -> list[Metric]:
    if not drafting:
        return []
    metrics: list[Metric] = [Counter(f"{PREFIX}spec_decode_num_drafts", {}, drafting.rounds)]
    for kind, counts in (("draft", drafting.drafted.copy()), ("accepted", drafting.accepted.copy())):
        name = f"{PREFIX}spec_decode_num_{kind}_tokens"
        metrics.append(Counter(name, {}, sum(counts)))
        metrics += [Counter(f"{name}_per_pos", {"position": str(n)}, count) for n, count in enumerate(counts)]
    return metrics


def balancing_metrics(moved: int, imbalance: float) -> list[Metric]:
    return [Counter(f"{PREFIX}eplb_experts_moved", {}, moved), Gauge(f"{PREFIX}eplb_imbalance", {}, imbalance)]


def routing_metrics(alive: int, routed: Sequence[int]) -> list[Metric]:
    counters = [Counter(f"{PREFIX}requests_routed", {"replica": str(n)}, count) for n, count in enumerate(routed)]
    return [Gauge(f"{PREFIX}num_replicas_alive", {}, alive), *counters]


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
    value: Any = _NOT_SUMMED.get(first.name, sum)([part.value for part in parts])
    return replace(first, value=value)


def _before_first_token(times: Mapping[str, float]) -> float:
    stages = ("preprocessor_total_time", "queue_time", "encoder_forward_time", "prefill_time")
    return sum(times[stage] for stage in stages)
