"""Compiles the shape that a request asks for. llguidance is imported only when one does."""

import json
import re
import threading
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from mirada.core.errors import EngineStoppedError, RequestError
from mirada.core.schema import enforceable
from mirada.core.step import Mask
from mirada.core.structured import StructuredOutputsParams
from mirada.engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from llguidance import LLMatcher

CACHED_GRAMMARS = 16
COMPILING_THREADS = 2
# llguidance follows references by recursion, and the longest chain that a request can hold overflows a usual stack.
_STACK_BYTES = 512 << 20
_SETTING_STACK = threading.Lock()
WHITESPACE = r" |\n[ \t]{0,20}"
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
            usual = threading.stack_size(_STACK_BYTES)  # the pool starts its threads as work arrives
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
        limits = LLParserLimits(**_WORK_PER_TOKEN, verbose_errors=False, precompute_large_lexemes=True)
        matcher = LLMatcher(vocabulary.llguidance, _lark(shape) + _ANY_TOKENISATION, log_level=0, limits=limits)
        first, _, failure = look_ahead(matcher.deep_copy(), vocabulary)
        if failure:
            raise RequestError(f"{field} cannot be enforced: {failure}", field)
        grammar = Grammar(vocabulary, matcher, first)
        with self._caching:
            self._cache[key] = grammar
            if len(self._cache) > CACHED_GRAMMARS:
                self._cache.popitem(last=False)
        return grammar


def look_ahead(matcher: "LLMatcher", vocabulary: Vocabulary) -> tuple[Mask, bool, str | None]:
    """The text tokens that may come next, whether the text may end here, and why neither, if so."""
    may_end = matcher.is_accepting()
    tokens = np.frombuffer(matcher.compute_bitmask(), np.uint8, len(vocabulary.text)) & vocabulary.text
    if matcher.is_error():
        return tokens, False, _one_line(matcher.get_error().replace("NoExtensionBias", _DEAD_END))
    return tokens, may_end, None if may_end or tokens.any() else _DEAD_END


def _one_line(message: str) -> str:
    """Without the lines that quote the grammar."""
    lines = [line for line in message.splitlines() if not re.match(r"\s*(\d* ?\||\^|<)", line)]
    words = re.sub(r"^at \d+\(\d+\): ", "", " ".join(" ".join(lines).split()))
    short = words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"
    return "".join(letter if letter.isprintable() else "?" for letter in short.partition(" Enable 'coerce")[0])


def _lark(shape: StructuredOutputsParams) -> str:
    from llguidance import regex_to_lark

    if shape.regex is not None:
        return f"start: /{regex_to_lark(shape.regex)}/" if shape.regex else 'start: ""'
    if shape.choice is not None:
        literals = " | ".join(json.dumps(one, ensure_ascii=False) for one in shape.choice)
        return "start: CHOICE\nCHOICE: " + literals.replace("\x7f", r"\u007f")
    if shape.grammar is not None:
        return _from_grammar(shape.grammar)
    schema = enforceable('{"type": "object"}' if shape.json_object else shape.json, shape.disable_additional_properties)
    return "start: %json " + json.dumps(schema | {"x-guidance": _spacing(shape)})


def _spacing(shape: StructuredOutputsParams) -> dict[str, Any]:
    if shape.disable_any_whitespace:
        return {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    pattern = WHITESPACE if shape.whitespace_pattern is None else shape.whitespace_pattern
    return {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}


def _from_grammar(text: str) -> str:
    from llguidance.gbnf_to_lark import gbnf_to_lark

    field = "structured_outputs.grammar"
    if not re.search(r"^[ \t]*root\s*::=", text, re.MULTILINE):
        return text
    try:
        return gbnf_to_lark(text)
    except Exception as error:  # it raises no narrower class
        raise RequestError(f"{field} is not valid GBNF: {_one_line(str(error))}", field) from None
