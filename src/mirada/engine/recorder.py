"""Keeps one step loop's metrics."""

import bisect
import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, get_args

from mirada.core.outputs import FinishReason
from mirada.engine import metrics
from mirada.engine.metrics import PREFIX, Counter, Gauge, Histogram, Metric
from mirada.engine.request import Request
from mirada.scheduler.drafting import Drafting
from mirada.scheduler.scheduler import Scheduler


class _Buckets:
    """The observations of one histogram."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self._sum = 0.0

    def add(self, value: float, times: int = 1) -> None:
        self._counts[bisect.bisect_left(self._bounds, value)] += times
        self._sum += value * times

    def read(self, name: str) -> Histogram:
        cumulative = list(itertools.accumulate(self._counts.copy()))
        labels = [*map(str, self._bounds), "+Inf"]
        return Histogram(name, {}, cumulative[-1], self._sum, dict(zip(labels, cumulative, strict=True)))


class MetricsRecorder:
    """One thread writes. Others may read without a lock, since no container ever changes its size."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._counts = dict.fromkeys(metrics.COUNTERS, 0)
        self._finish_reasons: dict[str, int] = dict.fromkeys(get_args(FinishReason), 0)
        self._histograms = {
            name: _Buckets(metrics.SECONDS if name.endswith("_seconds") else metrics.COUNTS)
            for name in metrics.HISTOGRAMS
        }

    def record_tokens(self, generated: int, gaps: Sequence[float]) -> None:
        """For one step. `gaps` has the seconds since the token before, for each sequence that had one."""
        self._counts["generation_tokens"] += generated
        # Streams that share their steps have the same gap.
        for gap, times in collections.Counter(gaps).items():
            self._histograms["inter_token_latency_seconds"].add(gap, times)

    def record_prefill(self, request: Request[Any]) -> None:
        prompt = request.prompt
        cached_items = [item for item in range(len(prompt.media)) if not request.units_encoded[item]]
        self._counts["prompt_tokens"] += len(prompt.token_ids)
        self._counts["prefix_cache_queries"] += len(prompt.token_ids)
        self._counts["prefix_cache_hits"] += request.cached_tokens
        self._counts["mm_cache_queries"] += len(prompt.media)
        self._counts["mm_cache_hits"] += len(cached_items)
        self._histograms["time_to_first_token_seconds"].add(_time_to_first_token(request.timings.report()))

    def record_end(self, request: Request[Any]) -> None:
        for answer in request.answers:
            self._finish_reasons[answer.finish_reason or "abort"] += 1
        if _was_cut_short(request):
            return
        for name, value in _observations(request):
            self._histograms[name].add(value)

    def read(self) -> list[Metric]:
        scheduler = self._scheduler
        gauges = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": scheduler.caches.usage,
        }
        counts = self._counts | {
            "num_preemptions": scheduler.preemptions,
            "encoder_units": scheduler.encoder.units_encoded,
        }
        readings: list[Metric] = [Gauge(PREFIX + name, {}, value) for name, value in gauges.items()]
        readings += [Counter(PREFIX + name, {}, count) for name, count in counts.items()]
        for reason, count in self._finish_reasons.items():
            readings.append(Counter(f"{PREFIX}request_success", {"finished_reason": reason}, count))
        readings += [histogram.read(PREFIX + name) for name, histogram in self._histograms.items()]
        if scheduler.drafting:
            readings += _draft_metrics(scheduler.drafting)
        return readings


def _was_cut_short(request: Request[Any]) -> bool:
    """Such a request says nothing about lengths and times. An embedding has no tokens even when it is whole."""
    for answer in request.answers:
        if answer.finish_reason == "abort" or not (answer.token_ids or answer.finish_reason == "stop"):
            return True
    return False


def _observations(request: Request[Any]) -> list[tuple[str, float]]:
    """What a request that ran to its end adds to the histograms."""
    times = request.final_timings
    decode_time = times["decode_time"]
    lengths = [len(answer.token_ids) for answer in request.answers]
    longest = max(lengths)
    observations = [
        ("e2e_request_latency_seconds", _time_to_first_token(times) + decode_time),
        ("request_queue_time_seconds", times["queue_time"]),
        ("request_prefill_time_seconds", times["prefill_time"]),
        ("request_decode_time_seconds", decode_time),
        ("request_inference_time_seconds", times["encoder_forward_time"] + times["prefill_time"] + decode_time),
        ("request_prompt_tokens", len(request.prompt.token_ids)),
        ("request_max_num_generation_tokens", longest),
        ("request_params_n", len(lengths)),
    ]
    observations += [("request_generation_tokens", length) for length in lengths]
    if longest > 1:
        observations.append(("request_time_per_output_token_seconds", decode_time / (longest - 1)))
    if request.prompt.media:
        observations += [(name, times[stage]) for stage, name in metrics.MEDIA_STAGES.items()]
    return observations


def _time_to_first_token(times: Mapping[str, float]) -> float:
    stages = ("preprocessor_total_time", "queue_time", "encoder_forward_time", "prefill_time")
    return sum(times[stage] for stage in stages)


def _draft_metrics(drafting: Drafting) -> list[Metric]:
    readings: list[Metric] = [Counter(f"{PREFIX}spec_decode_num_drafts", {}, drafting.rounds)]
    by_position = {"draft": drafting.drafted.copy(), "accepted": drafting.accepted.copy()}
    for kind, counts in by_position.items():
        name = f"{PREFIX}spec_decode_num_{kind}_tokens"
        readings.append(Counter(name, {}, sum(counts)))
        for position, count in enumerate(counts):
            readings.append(Counter(f"{name}_per_pos", {"position": str(position)}, count))
    return readings
