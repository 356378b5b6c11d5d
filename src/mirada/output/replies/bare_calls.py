"""Calls as a JSON object with no tags around it, as Llama 3 writes them."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.output.replies.calls import NAME, Tool, arguments_rule, literal, text_without
from mirada.output.replies.json_calls import CallReader
from mirada.output.replies.stream import Parser, ReplyStream

_SPACE = r"[ \n\t]*"
_GAP = re.compile(_SPACE)
# Llama 3.2 often copies this member from the tool's description, before the name.
_TYPE = ('"type"', ":", '"function"', ",")
_KEY = ('"name"', ":", '"')


class BareCalls:
    """Only the name of an offered function, as an object's first member, tells a call from other JSON."""

    openings = ("<|python_tag|>{", "{")
    markers = ()
    tagged = False

    def read(self, stream: ReplyStream, functions: Mapping[str, Any], index: int) -> Parser[str | None]:
        taken: list[str] = []
        typed = yield from _skip_all(stream, _TYPE[:1], taken)
        if typed and not (yield from _skip_all(stream, _TYPE[1:], taken)):
            return "".join(taken)
        if not (yield from _skip_all(stream, _KEY, taken)):
            return "".join(taken)
        name = yield from stream.take_run(NAME)
        if name not in functions or not (yield from stream.skip('"')):
            return "".join(taken) + name
        yield from CallReader(stream, functions, index).read_after(name)
        yield from stream.space()
        yield from stream.skip(";")
        return None

    def write(self, name: str, arguments: Any) -> str:
        return json.dumps({"name": name, "parameters": arguments}, ensure_ascii=False)

    def grammar(self, tools: Sequence[Tool], parallel: bool) -> str:
        # The lexer never steps back, so only with lexemes as small as JSON's can a response format stand beside this.
        # A space is optional because that format's own rule for whitespace may take it.
        # A name is quoted twice: once as JSON, and once for Lark.
        names = (literal(literal(tool["function"]["name"])) for tool in tools)
        functions = " | ".join(f"{name} rest_{index}" for index, name in enumerate(names))
        start = 'start: call ("; " call)*' if parallel else "start: call"
        return "\n".join([start, rf'call: "{{" "\"name\"" ":" " "? ({functions})', *_rules_after_names(tools)])

    def grammar_among_text(self, tools: Sequence[Tool], parallel: bool) -> str:
        names = [literal(tool["function"]["name"] + '"') for tool in tools]
        calls = " | ".join(f"BEFORE_{index} rest_{index}" for index in range(len(tools)))
        return "\n".join(
            [
                "start: call* TEXT?" if parallel else "start: call | TEXT?",
                f"call: {calls}",
                rf"HEAD: /\{{{_SPACE}({_SPACE.join(_TYPE)}{_SPACE})?{_SPACE.join(_KEY)}/",
                "TEXT: " + text_without(f"HEAD ({' | '.join(names)})"),
                *(f"BEFORE_{index}: TEXT? HEAD {name}" for index, name in enumerate(names)),
                *_rules_after_names(tools),
            ]
        )


def _rules_after_names(tools: Sequence[Tool]) -> list[str]:
    """For each tool, the rule for what follows its name."""
    rules = []
    for index, tool in enumerate(tools):
        rules.append(rf'rest_{index}: "," " "? "\"parameters\"" ":" " "? arguments_{index} "}}"')
        rules.append(arguments_rule(index, tool["function"]))
    return rules


def _skip_all(stream: ReplyStream, words: Sequence[str], taken: list[str]) -> Parser[bool]:
    """Takes the words, with the whitespace before each, for as long as they come."""
    for word in words:
        taken.append((yield from stream.take_run(_GAP)))
        if not (yield from stream.skip(word)):
            return False
        taken.append(word)
    return True
