"""Puts the parts together: a checkpoint and settings in, a running step loop out."""

import contextlib
import itertools
import logging
import os
import random
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.quantization import fp8_block
from mirada.checkpoint.weights import RandomWeights, StoredWeights
from mirada.core.checks import check_request, check_setting
from mirada.core.errors import RequestError, SettingError
from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.settings import Settings
from mirada.engine.completion import Completion
from mirada.engine.defaults import read_defaults
from mirada.engine.loop import StepLoop
from mirada.engine.request import Listener, Request
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.select import select_ops
from mirada.prompt.builder import PromptBuilder, Room
from mirada.prompt.items import with_options
from mirada.prompt.template import template_source
from mirada.prompt.tokenizer import Tokenizer
from mirada.runner.runner import Runner
from mirada.runner.sizing import size_budgets
from mirada.scheduler.scheduler import Scheduler
from mirada.scheduler.sequence import Sequence

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Metric:
    name: str
    value: float


class Engine:
    """What `LLM` and `AsyncLLM` share. Every method is safe to call from any thread."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """`model` is a hub name or a folder. The settings are those of `mirada.core.settings.Settings`."""
        check_setting.that(isinstance(model, str | os.PathLike), "model", "a hub name or a folder", model)
        config = Settings.from_keywords(settings)
        ops = select_ops(config)
        checkpoint = Checkpoint(os.fspath(model), config.revision, config.hf_overrides)
        family = family_of(checkpoint)
        layout = family.load_layout(checkpoint)
        block = fp8_block(checkpoint, config.quantization)
        context = config.max_model_len or layout.decoder.context
        if context > layout.decoder.context:
            raise SettingError(f"max_model_len is {context}, but the model's context is {layout.decoder.context}")
        with _as_setting_error():
            self._tokenizer = _load_tokenizer(config, checkpoint, layout.shown_tokens)
            options = with_options(layout, layout.default_options, config.mm_processor_kwargs, config.media_io_kwargs)
        self._vocabulary = layout.decoder.vocabulary
        self._defaults = read_defaults(checkpoint, self._tokenizer.eos_token_id, self._vocabulary)

        dummy = config.load_format == "dummy"
        weights = RandomWeights(config.seed) if dummy else StoredWeights.open(checkpoint.weight_files(), block)
        network = family.model_class()(Loader(ops, weights), layout)
        weights.check_all_read()

        self._budgets = size_budgets(config, ops, network, context)
        self._room = Room(context, self._budgets.blocks * self._budgets.block_size)
        self._prompts = PromptBuilder(layout, self._tokenizer, self._room, options, config.limit_mm_per_prompt)
        self._seeds = random.Random(int(config.seed))
        self._sequence_ids, self._request_ids = itertools.count(), itertools.count()
        runner = Runner(ops, network, self._budgets, context, config.enforce_eager)
        self._loop = StepLoop(Scheduler(self._budgets), runner)
        self._close = weakref.finalize(self, self._loop.stop)  # also at exit, before the interpreter goes
        logger.info("%s on %s; context %d, KV cache %d tokens", model, ops.description, context, self._room.kv_cache)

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
        scheduler = self._loop.scheduler
        values = {
            "num_requests_running": len(scheduler.running),
            "num_requests_waiting": len(scheduler.waiting),
            "kv_cache_usage_perc": 1 - scheduler.pool.available / scheduler.pool.total,
            "num_preemptions": scheduler.preemptions,
            "encoder_units": scheduler.encoder.units_encoded,
            **{name: self._loop.counts[name] for name in ("prompt_tokens", "generation_tokens", "prefix_cache_hits")},
        }
        return [Metric(f"mirada:{name}", value) for name, value in values.items()]

    def _checked(self, params: SamplingParams | None, priority: int) -> SamplingParams:
        """A copy of the parameters, checked against this model."""
        check_request.integer("priority", priority)
        if params is None:
            return self.get_default_sampling_params()
        check_request.that(isinstance(params, SamplingParams), "sampling_params", "a SamplingParams", params)
        params = params.clone()
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            highest = max(getattr(params, name) or [0])
            check_request.that(highest < self._vocabulary, name, f"token ids below {self._vocabulary}", highest)
        return params

    def _request(
        self,
        prompt: Prompt,
        params: SamplingParams,
        listener: Listener,
        priority: int,
        request_id: str | None = None,
        streamed: bool = False,
    ) -> Request:
        # The last token of an answer is never computed, so it needs no room in the KV cache.
        room = min(self._room.context, self._room.kv_cache + 1) - len(prompt.token_ids)
        ends = self._defaults.end_tokens.union(params.stop_token_ids or ())
        spellings = [spelling for word in params.bad_words or () for spelling in _spellings(word)]
        words = (self._tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings)
        bad_words = tuple(word for word in words if word and word[-1] < self._vocabulary)
        seed = self._seeds.getrandbits(64) if params.seed is None else params.seed
        completions = []
        for index in range(params.n):
            own = params if index == 0 else params.clone(prompt_logprobs=None)
            numbers = random.Random(f"{seed}/{index}")
            sequence = Sequence(next(self._sequence_ids), prompt, own, numbers, priority, ends, bad_words)
            completions.append(Completion(index, sequence, self._tokenizer, min(room, params.max_tokens or room)))
        return Request(request_id or str(next(self._request_ids)), prompt, completions, listener, streamed)

    def _reset_prefix_cache(self) -> bool:
        self._loop.call(self._loop.scheduler.pool.forget_all)
        return True

    def _reset_mm_cache(self) -> None:
        self._loop.call(self._loop.scheduler.encoder.forget_all)


def _spellings(word: str) -> set[str]:
    """A word has other tokens after a space than at the start of a line."""
    return {word, bare, " " + bare} if (bare := word.lstrip()) else {word}


def _load_tokenizer(config: Settings, checkpoint: Checkpoint, shown: tuple[str, ...]) -> Tokenizer:
    source = Checkpoint(config.tokenizer) if config.tokenizer else checkpoint
    template = config.chat_template
    if template is None:
        template = template_source(source) or template_source(checkpoint)
    elif "{" not in template:
        try:
            template = Path(template).expanduser().read_text(encoding="utf-8-sig")
        except (OSError, ValueError) as error:
            raise SettingError(f"chat_template is neither a Jinja template nor a readable file: {error}") from None
    return Tokenizer(source, template, shown)


@contextlib.contextmanager
def _as_setting_error() -> Iterator[None]:
    """For values that a request may give too, and that share its checks."""
    try:
        yield
    except RequestError as error:
        raise SettingError(str(error)) from None
