"""Every shape of an answer as a grammar in llguidance's Lark."""

import json
import re
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.schema.restate import enforceable
from mirada.core.structured import StructuredOutputsParams
from mirada.output.grammar.gbnf import gbnf_as_lark, is_gbnf
from mirada.output.replies.calls import ONE_LINE, literal

WHITESPACE = r" |\n[ \t]{0,20}"
_TEMPERATURE = re.compile(r"^[ \t?!]*+[\w-]++[ \t]*+\[[^\]\n]*\btemperature[ \t]*+=", re.MULTILINE)
_QUOTED_LINE = re.compile(r"\s*(\d* ?\||\^|<)")
_POSITION = re.compile(r"^at \d+\(\d+\): ")
_KEPT_CHARACTERS = 200
"""A long message keeps so much of each of its ends."""


def one_line(message: str) -> str:
    """One of llguidance's messages, without the lines that quote the grammar."""
    lines = [line for line in message.splitlines() if not _QUOTED_LINE.match(line)]
    text = " ".join(" ".join(lines).split())
    text = _POSITION.sub("", text)
    if len(text) > 2 * _KEPT_CHARACTERS:
        text = f"{text[:_KEPT_CHARACTERS]} ... {text[-_KEPT_CHARACTERS:]}"
    # The advice that follows names an option of llguidance's, which a user cannot set.
    text = text.partition(" Enable 'coerce")[0]
    return "".join(character if character.isprintable() else "?" for character in text)


def as_lark(shape: StructuredOutputsParams) -> str:
    if shape.regex is not None:
        return _from_regex(shape.regex)
    if shape.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, shape.choice))
    if shape.grammar is not None:
        return _from_grammar(shape.grammar)
    given = '{"type": "object"}' if shape.json_object else shape.json
    schema = enforceable(given, shape.disable_additional_properties)
    return "start: %json " + json.dumps(schema | {"x-guidance": _spacing(shape)})


def either(*grammars: str) -> str:
    """A grammar for any of these. Each must begin with its start rule, and no other rule's name may occur twice."""
    named = {f"option_{index}": grammar.removeprefix("start") for index, grammar in enumerate(grammars)}
    return "\n".join([f"start: {' | '.join(named)}", *(name + rules for name, rules in named.items())])


def _spacing(shape: StructuredOutputsParams) -> dict[str, Any]:
    if shape.disable_any_whitespace:
        return ONE_LINE
    pattern = WHITESPACE if shape.whitespace_pattern is None else shape.whitespace_pattern
    return {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}


def _from_regex(regex: str) -> str:
    from llguidance import regex_to_lark

    # llguidance would silently drop a last backslash that escapes nothing.
    last_backslashes = len(regex) - len(regex.rstrip("\\"))
    if last_backslashes % 2:
        field = "structured_outputs.regex"
        raise RequestError(f"{field} ends with a backslash that escapes nothing", field)
    return f"start: /{regex_to_lark(regex, 'd')}/" if regex else 'start: ""'


def _from_grammar(text: str) -> str:
    if is_gbnf(text):
        return gbnf_as_lark(text)
    # llguidance leaves a rule's temperature to the sampler, which would ignore it.
    if _TEMPERATURE.search(text):
        field = "structured_outputs.grammar"
        raise RequestError(f"{field}: a rule cannot have a temperature of its own", field)
    return text
