"""Compiles the grammar that a request asks for. llguidance is imported only when one does."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np

from mirada.core.errors import EngineStoppedError, RequestError
from mirada.core.step import Mask
from mirada.core.structured import StructuredOutputsParams
from mirada.output.grammar import trial as grammar_trial
from mirada.output.grammar.lark import as_lark, one_line
from mirada.output.grammar.vocabulary import GrammarVocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

T = TypeVar("T")

CACHED_GRAMMARS = 16
COMPILING_THREADS = 2
TRIED_ABOVE = 2048
"""A grammar of more characters is first tried in a process. A shorter one compiles faster than a process starts."""
SECONDS_PER_TOKEN = 0.25
"""The processor time that one token may take, as a bound on the work that llguidance does not count."""
_STACK_SIZE_LOCK = threading.Lock()
WORK_PER_TOKEN = {"step_lexer_fuel": 1_000_000, "step_max_items": 50_000, "max_items_in_row": 10_000}
# Otherwise a fixed text gets one tokenisation, which may hold a special, a banned or a disallowed token.
_ANY_TOKENISATION = '\n%llguidance {"no_forcing": true}\n'
_DEAD_END = "no token of this model can continue the text"


class LookAhead(NamedTuple):
    next_tokens: Mask
    """The text tokens that may come next."""
    may_end: bool
    failure: str | None
    """Why the text can neither go on nor end, if that is so."""


class Grammar:
    """The copies of a matcher share its lexer, and so its states. Once that exceeds a limit, it fails them all."""

    def __init__(self, vocabulary: GrammarVocabulary, lark: str) -> None:
        started = time.thread_time()
        self.vocabulary = vocabulary
        self._lark = lark
        self.matcher = self._compile()
        """It stays at the start of the text. Each answer takes a copy."""
        self.first_tokens, self.may_be_empty, self.failure = look_ahead(self.matcher.deep_copy(), vocabulary)
        self.quick = time.thread_time() - started <= SECONDS_PER_TOKEN
        """Whether a step can wait for it to be compiled again."""
        self.spoiled = False
        """Whether a copy has failed, which may have left the lexer unfit for others."""

    def unshared_matcher(self) -> "LLMatcher":
        """A matcher at the start, with a lexer of its own."""
        with ThreadPoolExecutor(1, "mirada-grammar") as pool:
            return _on_a_large_stack(pool, self._compile).result()

    def _compile(self) -> "LLMatcher":
        from llguidance import LLMatcher, LLParserLimits

        limits = LLParserLimits(**WORK_PER_TOKEN, verbose_errors=False, precompute_large_lexemes=True)
        return LLMatcher(self.vocabulary.llguidance, self._lark, log_level=0, limits=limits)


class GrammarCompiler:
    """Compiles in threads of its own, so that requests without a grammar never queue behind one."""

    def __init__(self, make_vocabulary: Callable[[], GrammarVocabulary]) -> None:
        self._make_vocabulary = make_vocabulary
        self._vocabulary: GrammarVocabulary | None = None
        self._vocabulary_lock = threading.Lock()
        self._cache: OrderedDict[str, Grammar] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._pool = ThreadPoolExecutor(COMPILING_THREADS, "mirada-grammar")

    def compile(self, shape: StructuredOutputsParams) -> Future[Grammar]:
        key = repr(shape)
        if grammar := self._cached(key):
            done: Future[Grammar] = Future()
            done.set_result(grammar)
            return done
        return _on_a_large_stack(self._pool, lambda: self._cached(key) or self._compile(key, shape))

    def vocabulary(self) -> GrammarVocabulary:
        with self._vocabulary_lock:
            self._vocabulary = self._vocabulary or self._make_vocabulary()
            return self._vocabulary

    def close(self) -> None:
        self._pool.shutdown(wait=False)
        self._cache = OrderedDict()
        self._vocabulary = None

    def _cached(self, key: str) -> Grammar | None:
        with self._cache_lock:
            grammar = self._cache.pop(key, None)
            if grammar is None or grammar.spoiled:
                return None
            # It goes back in as the most recently used.
            self._cache[key] = grammar
            return grammar

    def _compile(self, key: str, shape: StructuredOutputsParams) -> Grammar:
        vocabulary = self.vocabulary()
        field = f"structured_outputs.{shape.kind}"
        lark = as_lark(shape) + _ANY_TOKENISATION
        if len(lark) > TRIED_ABOVE and not grammar_trial.compiles_in_time(lark):
            raise RequestError(f"{field} is too complex to compile in {grammar_trial.SECONDS} s", field)
        grammar = Grammar(vocabulary, lark)
        if grammar.failure:
            raise RequestError(f"{field} cannot be enforced: {grammar.failure}", field)
        with self._cache_lock:
            self._cache[key] = grammar
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar


def _on_a_large_stack(pool: ThreadPoolExecutor, work: Callable[[], T]) -> Future[T]:
    with _STACK_SIZE_LOCK:
        # A pool starts its threads as work arrives, and they take the size that is set at that moment.
        usual = threading.stack_size(grammar_trial.STACK_BYTES)
        try:
            return pool.submit(work)
        except RuntimeError as error:
            raise EngineStoppedError(f"the engine cannot compile a grammar: {error}") from None
        finally:
            threading.stack_size(usual)


def look_ahead(matcher: "LLMatcher", vocabulary: GrammarVocabulary, *taken: int) -> LookAhead:
    """Advances the matcher by the tokens `taken`, and sees what may follow."""
    started = time.thread_time()
    for token in taken:
        matcher.consume_token(token)
    may_end = matcher.is_accepting()
    tokens = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(vocabulary.text)) & vocabulary.text
    if matcher.is_error():
        return LookAhead(tokens, False, one_line(matcher.get_error().replace("NoExtensionBias", _DEAD_END)))
    if time.thread_time() - started > SECONDS_PER_TOKEN:
        return LookAhead(tokens, False, f"it is too complex: one token took over {SECONDS_PER_TOKEN} s")
    if not (may_end or tokens.any()):
        return LookAhead(tokens, False, _DEAD_END)
    return LookAhead(tokens, may_end, None)
