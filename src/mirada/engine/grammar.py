"""Compiles the shape that a request asks for. llguidance is imported only when one does."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from mirada.core.errors import EngineStoppedError, RequestError
from mirada.core.step import Mask
from mirada.core.structured import StructuredOutputsParams
from mirada.engine import grammar_trial
from mirada.engine.lark import as_lark, one_line
from mirada.engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

CACHED_GRAMMARS = 16
COMPILING_THREADS = 2
TRIED_ABOVE = 2048  # characters; a shorter grammar compiles faster than a process starts
SECONDS_PER_TOKEN = 0.25  # of processor time, for work that llguidance does not count
_SETTING_STACK = threading.Lock()
_WORK_PER_TOKEN = {"step_lexer_fuel": 200_000, "step_max_items": 50_000, "max_items_in_row": 2000}
# Otherwise a fixed text gets one tokenisation, which may hold a special, a banned or a disallowed token.
_ANY_TOKENISATION = '\n%llguidance {"no_forcing": true}\n'
_DEAD_END = "no token of this model can continue the text"


@dataclass(eq=False)
class Grammar:
    vocabulary: Vocabulary
    matcher: "LLMatcher"
    """At the start. Its copies share the states of its lexer."""
    first: Mask
    spoiled: bool = False
    """A copy has failed, which may have left the lexer unfit for others."""


class Grammars:
    """Compiles in threads of its own, so that requests without a grammar never queue behind one."""

    def __init__(self, make_vocabulary: Callable[[], Vocabulary]) -> None:
        self._make_vocabulary = make_vocabulary
        self._vocabulary: Vocabulary | None = None
        self._building, self._caching = threading.Lock(), threading.Lock()
        self._cache: OrderedDict[str, Grammar] = OrderedDict()
        self._pool = ThreadPoolExecutor(COMPILING_THREADS, "mirada-grammar")

    def compile(self, shape: StructuredOutputsParams) -> Future[Grammar]:
        key = repr(shape)
        if grammar := self._cached(key):
            done: Future[Grammar] = Future()
            done.set_result(grammar)
            return done
        with _SETTING_STACK:
            usual = threading.stack_size(grammar_trial.STACK_BYTES)  # the pool starts its threads as work arrives
            try:
                return self._pool.submit(lambda: self._cached(key) or self._compile(key, shape))
            except RuntimeError as error:
                raise EngineStoppedError(f"the engine cannot compile a grammar: {error}") from None
            finally:
                threading.stack_size(usual)

    def vocabulary(self) -> Vocabulary:
        with self._building:
            self._vocabulary = self._vocabulary or self._make_vocabulary()
            return self._vocabulary

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self._cache, self._vocabulary = OrderedDict(), None

    def _cached(self, key: str) -> Grammar | None:
        with self._caching:
            if (grammar := self._cache.pop(key, None)) is None or grammar.spoiled:
                return None
            self._cache[key] = grammar
            return grammar

    def _compile(self, key: str, shape: StructuredOutputsParams) -> Grammar:
        from llguidance import LLMatcher, LLParserLimits

        vocabulary, field = self.vocabulary(), f"structured_outputs.{shape.kind}"
        lark = as_lark(shape) + _ANY_TOKENISATION
        if len(lark) > TRIED_ABOVE and not grammar_trial.compiles_in_time(lark):
            raise RequestError(f"{field} is too complex to compile in {grammar_trial.SECONDS} s", field)
        limits = LLParserLimits(**_WORK_PER_TOKEN, verbose_errors=False, precompute_large_lexemes=True)
        matcher = LLMatcher(vocabulary.llguidance, lark, log_level=0, limits=limits)
        first, _, failure = look_ahead(matcher.deep_copy(), vocabulary)
        if failure:
            raise RequestError(f"{field} cannot be enforced: {failure}", field)
        grammar = Grammar(vocabulary, matcher, first)
        with self._caching:
            self._cache[key] = grammar
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar


def look_ahead(matcher: "LLMatcher", vocabulary: Vocabulary, *taken: int) -> tuple[Mask, bool, str | None]:
    """After `taken`: the text tokens that may come next, whether the text may end here, and why neither, if so."""
    started = time.thread_time()
    for token in taken:
        matcher.consume_token(token)
    may_end = matcher.is_accepting()
    tokens = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(vocabulary.text)) & vocabulary.text
    if matcher.is_error():
        return tokens, False, one_line(matcher.get_error().replace("NoExtensionBias", _DEAD_END))
    if time.thread_time() - started > SECONDS_PER_TOKEN:
        return tokens, False, f"it is too complex: one token took over {SECONDS_PER_TOKEN} s"
    return tokens, may_end, None if may_end or tokens.any() else _DEAD_END
