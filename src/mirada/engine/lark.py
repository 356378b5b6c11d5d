"""Every shape of an answer as a grammar in llguidance's Lark."""

import json
import re
from typing import Any

from mirada.core.errors import RequestError
from mirada.core.schema import enforceable
from mirada.core.structured import StructuredOutputsParams
from mirada.engine.gbnf import gbnf_as_lark, is_gbnf
from mirada.families.replies.calls import ONE_LINE, literal

WHITESPACE = r" |\n[ \t]{0,20}"
_TEMPERATURE = re.compile(r"^[ \t?!]*+[\w-]++[ \t]*+\[[^\]\n]*\btemperature[ \t]*+=", re.MULTILINE)


def one_line(message: str) -> str:
    """One of llguidance's messages, without the lines that quote the grammar."""
    lines = [line for line in message.splitlines() if not re.match(r"\s*(\d* ?\||\^|<)", line)]
    words = re.sub(r"^at \d+\(\d+\): ", "", " ".join(" ".join(lines).split()))
    short = words if len(words) <= 400 else f"{words[:200]} ... {words[-200:]}"
    return "".join(letter if letter.isprintable() else "?" for letter in short.partition(" Enable 'coerce")[0])


def as_lark(shape: StructuredOutputsParams) -> str:
    from llguidance import regex_to_lark

    if shape.regex is not None:
        if (len(shape.regex) - len(shape.regex.rstrip("\\"))) % 2:  # llguidance would drop it
            field = "structured_outputs.regex"
            raise RequestError(f"{field} ends with a backslash that escapes nothing", field)
        return f"start: /{regex_to_lark(shape.regex, 'd')}/" if shape.regex else 'start: ""'
    if shape.choice is not None:
        return "start: CHOICE\nCHOICE: " + " | ".join(map(literal, shape.choice))
    if shape.grammar is not None:
        return _from_grammar(shape.grammar)
    schema = enforceable('{"type": "object"}' if shape.json_object else shape.json, shape.disable_additional_properties)
    return "start: %json " + json.dumps(schema | {"x-guidance": _spacing(shape)})


def either(*grammars: str) -> str:
    """Each begins with its start rule, and no two have another rule of the same name."""
    named = {f"option_{index}": grammar.removeprefix("start") for index, grammar in enumerate(grammars)}
    return "\n".join([f"start: {' | '.join(named)}", *(name + rules for name, rules in named.items())])


def _spacing(shape: StructuredOutputsParams) -> dict[str, Any]:
    if shape.disable_any_whitespace:
        return ONE_LINE
    pattern = WHITESPACE if shape.whitespace_pattern is None else shape.whitespace_pattern
    return {"whitespace_pattern": pattern} if pattern else {"whitespace_flexible": False}


def _from_grammar(text: str) -> str:
    if is_gbnf(text):
        return gbnf_as_lark(text)
    if _TEMPERATURE.search(text):  # llguidance leaves it to the sampler
        field = "structured_outputs.grammar"
        raise RequestError(f"{field}: a rule cannot have a temperature of its own", field)
    return text
