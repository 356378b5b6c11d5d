"""The engine: a loaded model, and the step loop that runs requests on it.

Everything that answers a user is a client of this class, and runs a request in the same way:

    task = GenerateTask(engine, params)
    planned = engine.prompts.plan_prompt(engine.prompts.parse(prompt))
    request = engine.prepare(planned, task, listener, request_id)
    engine.submit([request])
    engine.abort(request)  # if the client leaves
"""

import contextlib
import functools
import itertools
import logging
import os
import random
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from mirada.core.checks import check_setting
from mirada.core.config.no_effect import log_ignored_settings
from mirada.core.config.settings import Settings
from mirada.core.errors import EngineStoppedError, RequestError, SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.engine.defaults import GenerationDefaults, read_defaults
from mirada.engine.executors.running import RunningModel, start_model
from mirada.engine.loop import StepLoop
from mirada.engine.metrics import Metric
from mirada.engine.pools import MediaPools, PoolName
from mirada.engine.replicas import Replicas
from mirada.engine.request import EngineTask, Listener, OutputT, Request
from mirada.output.grammar.compiler import GrammarCompiler
from mirada.output.grammar.vocabulary import GrammarVocabulary
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.frontend import Frontend
from mirada.prompt.media.cache import MediaCache
from mirada.prompt.media.disk import DiskCache
from mirada.prompt.planned import PlannedPrompt
from mirada.runner.loading import adapter_library

logger = logging.getLogger(__name__)

GIB = 2**30

T = TypeVar("T")


class Engine:
    """Every method is safe to call from any thread."""

    def __init__(self, model: str | os.PathLike[str], **keywords: Any) -> None:
        """`model` is a hub name or a folder. The keywords are the fields of `Settings`."""
        check_setting.that(isinstance(model, str | os.PathLike), "model", "a hub name or a folder", model)
        settings = Settings.from_keywords(keywords)
        log_ignored_settings(keywords)
        self.settings = settings
        disk = DiskCache(settings.cache_dir, int(settings.cache_dir_gb * GIB)) if settings.cache_dir else None
        self._media_cache = MediaCache(int(settings.mm_processor_cache_gb * GIB), disk)

        frontend = Frontend(os.fspath(model), settings, self._media_cache)
        self.checkpoint = frontend.checkpoint
        self.layout = frontend.layout
        self.tokenizer = frontend.tokenizer
        self.prompts = frontend.prompts
        self.replies = frontend.replies
        self.defaults = read_defaults(self.checkpoint, self.tokenizer.eos_token_id, self.layout.vocabulary_size)
        self.grammars = _grammar_compiler(frontend, self.defaults)
        if settings.speculation and self.layout.embeds:
            raise SettingError("speculative_config is for models that generate, and this one embeds")

        running = start_model(frontend, settings, self._media_cache.put_output if disk else None)
        self.loops = running.loops
        """One for each data-parallel replica."""
        self.loop = self.loops[0] if len(self.loops) == 1 else Replicas(self.loops)
        """Where requests go: the only loop, or the router in front of several."""
        self.budgets = running.summary.budgets
        self.on_gpu = running.summary.on_gpu
        self.prompts.capacity = PromptCapacity(frontend.context, self.budgets.kv_cache_tokens)
        self._media_cache.in_memory = self.loop.output_of
        if disk:
            disk.identity = running.summary.identity
        self.adapter_targets = running.summary.adapter_targets
        if settings.enable_lora:
            self.prompts.find_adapter = adapter_library(self.checkpoint, settings, self.adapter_targets).get

        self._seeds = random.Random(int(settings.seed))
        self._sequence_ids = itertools.count()
        self._pools = MediaPools()
        # A finaliser also runs when the engine is dropped, and when the interpreter exits.
        self._close = weakref.finalize(self, _close, running.stop, self._pools, self._media_cache, self.grammars)
        self._log_start(model, running)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests that are still running, and frees the weights and caches."""
        self._close()

    # ---- Requests

    def prepare(
        self,
        planned: PlannedPrompt,
        task: EngineTask[OutputT],
        listener: Listener[OutputT],
        request_id: str,
        *,
        priority: int = 0,
        streamed: bool = False,
    ) -> Request[OutputT]:
        """Decodes the prompt's media, or refuses the prompt. With media this is slow, so call it in `run_in_pool`."""
        return Request(request_id, task, planned.finish(), planned.timings, listener, priority, streamed)

    def submit(self, requests: Sequence[Request[Any]]) -> None:
        """Requests that are submitted together are scheduled together.

        Their ranks and seeds follow the order of submission, so they do not depend on which was prepared first.
        """
        for request in requests:
            request.answers = request.task.new_answers(request, self._sequence_ids, self._seeds)
        self.loop.submit(requests)

    def abort(self, request: Request[Any]) -> None:
        """The request's listener gets its last output. This does nothing if the request has already ended."""
        self.loop.abort(request)

    def run_in_pool(self, work: Callable[[], T], pool: PoolName = "decoding") -> Future[T]:
        """Runs work on media in the engine's bounded pools of threads."""
        try:
            return self._pools.submit(work, pool)
        except RuntimeError:
            # A pool refuses work once the engine is closed, which has an error of its own.
            self.check_health()
            raise

    # ---- State

    @property
    def max_running(self) -> int:
        """The most sequences that run at once, over all replicas."""
        return len(self.loops) * self.budgets.sequences

    def check_health(self) -> None:
        """Raises `EngineStoppedError` if the engine can answer no more."""
        self.loop.check_health()

    def get_metrics(self) -> list[Metric]:
        return self.loop.metrics()

    def reset_prefix_cache(self) -> None:
        self._on_live_replicas(lambda loop: loop.call(loop.scheduler.forget_prefixes))

    def reset_mm_cache(self) -> None:
        """Forgets the media seen so far, and its uuids. What is in `cache_dir` stays."""
        self._media_cache.clear()
        self._on_live_replicas(lambda loop: loop.call(loop.scheduler.encoder.forget_all))

    def release_caches(self) -> None:
        """Lets go of the prefixes, pixels and encoder outputs that are kept for later requests. The uuids stay."""
        self._media_cache.pixels.clear()
        self.reset_prefix_cache()
        self._on_live_replicas(lambda loop: loop.call(loop.scheduler.encoder.forget_all))

    def count_experts(self, counting: bool) -> None:
        """Starts or stops counting the tokens that choose each expert."""
        self._require_experts()
        self._on_live_replicas(lambda loop: loop.ask_runner(lambda runner: runner.count_experts(counting)))

    def dump_expert_record(self) -> dict[str, Any]:
        """The counts since the last dump, summed over the replicas, as JSON values."""
        self._require_experts()
        by_replica = self._on_live_replicas(lambda loop: loop.ask_runner(lambda runner: runner.take_expert_loads()))
        totals = {}
        for pool in sorted(by_replica[0]):
            by_expert = zip(*(loads[pool] for loads in by_replica), strict=True)
            totals[pool] = [sum(counts) for counts in by_expert]
        return ExpertRecord(self.checkpoint.name, totals).to_json()

    def _require_experts(self) -> None:
        if self.layout.embeds or not self.layout.decoder.experts:
            raise RequestError(f"{self.checkpoint.name} has no experts", "model")

    def _on_live_replicas(self, work: Callable[[StepLoop[Any]], T]) -> list[T]:
        """Raises if none is alive."""
        results = []
        for loop in self.loops:
            with contextlib.suppress(EngineStoppedError):
                results.append(work(loop))
        if not results:
            self.check_health()
        return results

    def _log_start(self, model: str | os.PathLike[str], running: RunningModel) -> None:
        capacity = self.prompts.capacity
        memory = running.summary.memory
        if not self.layout.embeds:
            memory += f"; KV cache for {capacity.kv_cache} tokens"
        logger.info("Model: %s, context %d", model, capacity.context)
        logger.info("Device: %s", running.summary.device)
        logger.info("Memory: %s", memory)


def _grammar_compiler(frontend: Frontend, defaults: GenerationDefaults) -> GrammarCompiler:
    """Its vocabulary is slow to make, so that waits for the first request with a grammar."""
    thinking = frontend.replies.thinking
    markers = (thinking.opening, thinking.closing) if thinking else None
    size = frontend.layout.vocabulary_size
    return GrammarCompiler(functools.partial(GrammarVocabulary, frontend.tokenizer, size, defaults.end_tokens, markers))


def _close(stop_model: Callable[[], None], pools: MediaPools, cache: MediaCache, grammars: GrammarCompiler) -> None:
    stop_model()
    pools.close()
    cache.clear()
    grammars.close()
