"""GBNF, llama.cpp's notation for grammars, in llguidance's Lark.

llguidance has a converter too, but it garbles escapes and sets of characters, and its time is quadratic in the rules.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.families.replies.calls import literal

_TOKEN = re.compile(
    r"""(?P<blank>\s+|\#[^\r\n]*)
      | (?P<rule>[\w-]++)[ \t]*+::=
      | (?P<name>[\w-]+)
      | "(?P<text>(?:[^"\\]|\\.)*+)"
      | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
      | (?P<repeat>[*+?]|\{\s*+(?:[0-9]++\s*+(?:,\s*+[0-9]*+)?|,\s*+[0-9]++)\s*+\})
      | (?P<any>\.) | (?P<open>\() | (?P<close>\)) | (?P<bar>\|)""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_CONTROLS = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "v": "\v"}
_ANY = "/(?s:.)/"

Token = re.Match[str]


def is_gbnf(text: str) -> bool:
    return bool(re.search(r"^[ \t]*root[ \t]*::=", text, re.MULTILINE))


def gbnf_as_lark(text: str) -> str:
    """A rule that reaches no recursion becomes a lexeme, which is matched as a regex: faster, and exact inside."""
    rules = _rules(text)
    lexemes = _without_recursion(rules)
    names = {name: f"{'RULE' if name in lexemes else 'rule'}_{index}" for index, name in enumerate(rules)}
    if "root" not in names:
        raise _invalid("it has no root rule")
    lines = (f"{names[name]}: {' '.join(_body(tokens, names))}" for name, tokens in rules.items())
    return "\n".join([f"start: {names['root']}", *lines])


def _rules(text: str) -> dict[str, list[Token]]:
    """The tokens of each, from its head up to the next one's."""
    rules: dict[str, list[Token]] = {}
    tokens, at = list[Token](), 0
    while at < len(text):
        token = _TOKEN.match(text, at)
        if token is None or not (rules or token.lastgroup in ("blank", "rule")):
            raise _unexpected(text, at)
        if token.lastgroup == "rule":
            tokens = rules[token["rule"]] = []
        if token.lastgroup != "blank":
            tokens.append(token)
        at = token.end()
    return rules


def _without_recursion(rules: Mapping[str, Sequence[Token]]) -> set[str]:
    needs = {name: {token["name"] for token in tokens if token["name"]} for name, tokens in rules.items()}
    users = defaultdict(list)
    for name, needed in needs.items():
        if missing := [other for other in needed if other not in rules]:
            raise _invalid(f"there is no rule {show(min(missing))}")
        for other in needed:
            users[other].append(name)
    found = [name for name, needed in needs.items() if not needed]
    for name in found:  # which grows meanwhile
        for user in users[name]:
            needs[user].remove(name)
            if not needs[user]:
                found.append(user)
    return set(found)


def _body(tokens: Sequence[Token], names: Mapping[str, str]) -> Iterator[str]:
    head, depth, last = tokens[0], 0, "open"
    for token in tokens[1:]:
        kind = str(token.lastgroup)
        depth += (kind == "open") - (kind == "close")
        if depth < 0 or (kind == "repeat" and last in ("open", "bar", "repeat")):
            raise _unexpected(token.string, token.start())
        if kind in ("bar", "close") and last in ("open", "bar"):
            yield '""'
        yield names[token[0]] if kind == "name" else _spelled(token)
        last = kind
    if depth:
        raise _invalid(f"rule {show(head['rule'])} lacks a closing parenthesis")
    if last in ("open", "bar"):
        yield '""'


def _spelled(token: Token) -> str:
    if token.lastgroup == "text":
        return literal("".join(map(_character, re.findall(_CHARACTER, token["text"], re.DOTALL))))
    if token.lastgroup == "any" or token["set"] == "^":
        return _ANY
    if token.lastgroup != "set":
        return "".join(token[0].split())
    members = token["set"].removeprefix("^")
    spans = [(_character(first), _character(last or first)) for first, last in _RANGE.findall(members)]
    if not spans or any(first > last for first, last in spans):
        raise _invalid(f"{show(token[0])} is empty, or has a range that runs backward")
    codes = "".join(rf"\x{{{ord(first):x}}}-\x{{{ord(last):x}}}" for first, last in spans)
    return f"/[{'^' * (members != token['set'])}{codes}]/"


def _character(written: str) -> str:
    if len(written) > 2:
        if (code := int(written[2:], 16)) <= 0x10FFFF and not 0xD800 <= code <= 0xDFFF:
            return chr(code)
    elif len(written) == 1 or not written[1].isalnum():
        return written[-1]
    elif written[1] in _CONTROLS:
        return _CONTROLS[written[1]]
    raise _invalid(f"{show(written)} is no character")


def _unexpected(text: str, at: int) -> RequestError:
    line = text.count("\n", 0, at) + 1
    return _invalid(f"line {line} has an unexpected {show(text[at : at + 20])}")


def _invalid(cause: str) -> RequestError:
    return RequestError(f"structured_outputs.grammar is not valid GBNF: {cause}", "structured_outputs.grammar")
