"""Puts the parts together: a checkpoint and settings in, a running step loop out."""

import contextlib
import functools
import itertools
import logging
import os
import pkgutil
import random
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Self, TypeVar

from mirada.core.checks import check_request, check_setting
from mirada.core.engine_args import EngineArgs
from mirada.core.errors import EngineStoppedError, RequestError, SettingError
from mirada.core.expert_record import ExpertRecord
from mirada.core.machine import usable_cores
from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.settings import Settings
from mirada.core.structured import StructuredOutputsParams
from mirada.core.timings import Timings
from mirada.engine.completion import Completion
from mirada.engine.defaults import read_defaults
from mirada.engine.embedding import EMBED, Embedding
from mirada.engine.executors.started import Started
from mirada.engine.grammar import Grammar, Grammars
from mirada.engine.guide import Guide, Thinking
from mirada.engine.logprobs import LogprobList
from mirada.engine.loop import StepLoop
from mirada.engine.metrics import Metric
from mirada.engine.pools import MediaPools
from mirada.engine.replicas import Replicas
from mirada.engine.request import Listener, Request
from mirada.engine.vocabulary import Vocabulary
from mirada.prompt.cache import MediaCache
from mirada.prompt.disk import DiskCache
from mirada.prompt.draft import Room
from mirada.prompt.frontend import Frontend
from mirada.prompt.tokenizer import Tokenizer
from mirada.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)

MOST_MEDIA_THREADS = 8
PROMPT_TAIL_TOKENS = 64

T = TypeVar("T")


class Engine:
    """What `LLM` and `AsyncLLM` share. Every method is safe to call from any thread."""

    _logprob_list = LogprobList

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """`model` is a hub name or a folder. The settings are those of `mirada.core.settings.Settings`."""
        check_setting.that(isinstance(model, str | os.PathLike), "model", "a hub name or a folder", model)
        self.settings = config = Settings.from_keywords(settings)
        disk = DiskCache(config.cache_dir, int(config.cache_dir_gb * 2**30)) if config.cache_dir else None
        self._media = MediaCache(int(config.mm_processor_cache_gb * 2**30), disk)
        front = Frontend(os.fspath(model), config, self._media)
        self._tokenizer, self._prompts, context = front.tokenizer, front.prompts, front.context
        self._checkpoint, self._layout = front.checkpoint, front.layout
        self._vocabulary = front.layout.vocabulary_size
        self._defaults = read_defaults(front.checkpoint, self._tokenizer.eos_token_id, self._vocabulary)
        self._replies, thought = front.replies, front.replies.thinking
        markers = (thought.opening, thought.closing) if thought else None
        self._grammars = Grammars(
            functools.partial(Vocabulary, self._tokenizer, self._vocabulary, self._defaults.end_tokens, markers)
        )

        if config.speculation and front.layout.embeds:
            raise SettingError("speculative_config is for models that generate, and this one embeds")
        start = pkgutil.resolve_name(f"mirada.engine.executors.{'divided' if config.has_workers else 'local'}:start")
        started: Started = start(front, config, self._media.put_output if disk else None)
        self._loops, facts = started.loops, started.facts
        self._loop = self._loops[0] if len(self._loops) == 1 else Replicas(self._loops)
        self._budgets, self._on_gpu = facts.budgets, facts.on_gpu
        self._most_running = len(self._loops) * facts.budgets.sequences
        room = self._prompts.room = Room(context, self._budgets.longest)
        self._media.in_memory = self._loop.output_of
        if disk:
            disk.identity = facts.identity

        self._seeds = random.Random(int(config.seed))
        self._sequence_ids, self._request_ids = itertools.count(), itertools.count()
        self._pools = MediaPools(min(MOST_MEDIA_THREADS, 2 * usable_cores()))
        parts = started.stop, self._pools, self._media, self._grammars
        self._close = weakref.finalize(self, _stop, *parts)  # also at exit
        logger.info("Model: %s, context %d", model, context)
        logger.info("Device: %s", facts.device)
        logger.info("Memory: %s%s", facts.memory, f"; KV cache for {room.kv_cache} tokens" * (not front.layout.embeds))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests that are still running, and frees the weights and caches."""
        self._close()

    def get_tokenizer(self) -> Tokenizer:
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without sampling parameters gets: the checkpoint's values over the usual ones."""
        return SamplingParams(**self._defaults.sampling)

    def get_metrics(self) -> list[Metric]:
        return self._loop.metrics()

    def _in_pool(self, work: Callable[[], T], downloads: bool = False, documents: bool = False) -> Future[T]:
        try:
            return self._pools.submit(work, downloads, documents)
        except RuntimeError:
            self._loop.check_health()  # the engine was closed meanwhile
            raise

    def _checked(self, params: SamplingParams | None, priority: int) -> SamplingParams:
        """A copy of the parameters, checked against this model."""
        check_request.integer("priority", priority)
        if params is EMBED:
            return params
        if self._layout.embeds:
            problem = f"{self._checkpoint.name} cannot generate: it is an embedding model"
            raise RequestError(f"{problem}; use embed, or /v1/embeddings", "model")
        if params is None:
            return self.get_default_sampling_params()
        check_request.that(isinstance(params, SamplingParams), "sampling_params", "a SamplingParams", params)
        params = params.clone()
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            highest = max(getattr(params, name) or [0])
            check_request.that(highest < self._vocabulary, name, f"token ids below {self._vocabulary}", highest)
        return params

    def _compile(self, params: SamplingParams) -> Future[Grammar] | None:
        shape = params.structured_outputs
        return self._grammars.compile(shape) if isinstance(shape, StructuredOutputsParams) else None

    def _request(
        self,
        prompt: Prompt,
        timings: Timings,
        params: SamplingParams,
        grammar: Grammar | None,
        listener: Listener,
        priority: int,
        request_id: str | None = None,
        streamed: bool = False,
    ) -> Request:
        name = request_id or str(next(self._request_ids))
        if params is EMBED:
            sequence = Sequence(next(self._sequence_ids), prompt, params, self._seeds, priority)
            return Request(name, prompt, [Embedding(0, sequence, self._tokenizer, 1)], listener, streamed, timings)
        # The last token of an answer is never computed, so it needs no room in the KV cache.
        room = self._prompts.room.prompt + 1 - len(prompt.token_ids)
        ends = self._defaults.end_tokens.union(params.stop_token_ids or ())
        stops = frozenset(params.stop_token_ids or ()) if params.ignore_eos else ends
        spellings = [spelling for word in params.bad_words or () for spelling in _spellings(word)]
        words = (self._tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings)
        bad_words = tuple(word for word in words if word and word[-1] < self._vocabulary)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        completions, others = [], params.clone(prompt_logprobs=None) if params.n > 1 else params
        for index in range(params.n):
            own = others if index else params
            numbers = random.Random(f"{seed}/{index}")
            guide = Guide(grammar, stops, self._thinking(prompt)) if grammar else None
            sequence = Sequence(next(self._sequence_ids), prompt, own, numbers, priority, ends, bad_words, guide)
            most_tokens = min(room, params.max_tokens or room)
            completions.append(Completion(index, sequence, self._tokenizer, most_tokens, self._logprob_list))
        return Request(name, prompt, completions, listener, streamed, timings)

    def _thinking(self, prompt: Prompt) -> Thinking:
        spelled = b"".join(map(self._tokenizer.token_bytes, prompt.token_ids[-PROMPT_TAIL_TOKENS:]))
        tail = spelled.decode(errors="replace")
        return "begun" if self._replies.starts_thinking(tail) else "possible" if self._replies.may_think(tail) else "no"

    def _reset_prefix_cache(self) -> bool:
        self._on_each(lambda loop: loop.call(loop.scheduler.forget_prefixes))
        return True

    def _reset_mm_cache(self) -> None:
        self._media.clear()
        self._on_each(lambda loop: loop.call(loop.scheduler.encoder.forget_all))

    def _count_experts(self, counting: bool) -> None:
        self._check_experts()
        self._on_each(lambda loop: loop.ask_runner(lambda runner: runner.count_experts(counting)))

    def _dump_experts(self) -> dict[str, Any]:
        self._check_experts()
        each = self._on_each(lambda loop: loop.ask_runner(lambda runner: runner.take_expert_loads()))
        loads = {pool: list(map(sum, zip(*(one[pool] for one in each), strict=True))) for pool in sorted(each[0])}
        return ExpertRecord(self._checkpoint.name, loads).to_json()

    def _check_experts(self) -> None:
        if self._layout.embeds or not self._layout.decoder.experts:
            raise RequestError(f"{self._checkpoint.name} has no experts", "model")

    def _on_each(self, work: Callable[[StepLoop[Any]], T]) -> list[T]:
        """For the replicas that are alive."""
        results = []
        for loop in self._loops:
            with contextlib.suppress(EngineStoppedError):
                results.append(work(loop))
        if not results:
            self._loop.check_health()
        return results


def _stop(loops: Callable[[], None], pools: MediaPools, media: MediaCache, grammars: Grammars) -> None:
    loops()
    pools.close()
    media.clear()
    grammars.close()


def _spellings(word: str) -> set[str]:
    """A word has other tokens after a space than at the start of a line."""
    return {word, bare, " " + bare} if (bare := word.lstrip()) else {word}
