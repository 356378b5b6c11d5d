"""Translates GBNF, llama.cpp's notation for grammars, into llguidance's Lark.

llguidance has a converter too, but it garbles escapes and sets of characters, and its time is quadratic in the rules.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.output.replies.calls import literal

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
"""A piece of GBNF's syntax. Its `lastgroup` is its kind."""


def is_gbnf(text: str) -> bool:
    return bool(re.search(r"^[ \t]*root[ \t]*::=", text, re.MULTILINE))


def gbnf_as_lark(text: str) -> str:
    """A rule that reaches no recursion becomes a lexeme, which is matched as a regex: faster, and exact inside."""
    rules = _split_into_rules(text)
    lexemes = _rules_without_recursion(rules)
    lark_names = {}
    for index, name in enumerate(rules):
        # In Lark, a name in capitals is a lexeme's.
        lark_names[name] = f"RULE_{index}" if name in lexemes else f"rule_{index}"
    if "root" not in lark_names:
        raise _invalid("it has no root rule")
    lines = [f"start: {lark_names['root']}"]
    for name, tokens in rules.items():
        body = " ".join(_rule_body(tokens, lark_names))
        lines.append(f"{lark_names[name]}: {body}")
    return "\n".join(lines)


def _split_into_rules(text: str) -> dict[str, list[Token]]:
    """The tokens of each rule, from its head up to the next one's."""
    rules: dict[str, list[Token]] = {}
    tokens: list[Token] = []
    position = 0
    while position < len(text):
        token = _TOKEN.match(text, position)
        if token is None or not (rules or token.lastgroup in ("blank", "rule")):
            raise _unexpected(text, position)
        if token.lastgroup == "rule":
            tokens = []
            rules[token["rule"]] = tokens
        if token.lastgroup != "blank":
            tokens.append(token)
        position = token.end()
    return rules


def _rules_without_recursion(rules: Mapping[str, Sequence[Token]]) -> set[str]:
    """They are those that a topological sort reaches."""
    needs = {name: {token["name"] for token in tokens if token["name"]} for name, tokens in rules.items()}
    users = defaultdict(list)
    for name, needed in needs.items():
        missing = [other for other in needed if other not in rules]
        if missing:
            raise _invalid(f"there is no rule {show(min(missing))}")
        for other in needed:
            users[other].append(name)
    ready = [name for name, needed in needs.items() if not needed]
    found = set()
    while ready:
        name = ready.pop()
        found.add(name)
        for user in users[name]:
            needs[user].remove(name)
            if not needs[user]:
                ready.append(user)
    return found


def _rule_body(tokens: Sequence[Token], lark_names: Mapping[str, str]) -> Iterator[str]:
    """Lark has no empty alternative, so each one becomes an empty string."""
    head, *body = tokens
    depth = 0
    previous = "open"
    for token in body:
        kind = str(token.lastgroup)
        if kind == "open":
            depth += 1
        elif kind == "close":
            depth -= 1
        if depth < 0 or (kind == "repeat" and previous in ("open", "bar", "repeat")):
            raise _unexpected(token.string, token.start())
        if kind in ("bar", "close") and previous in ("open", "bar"):
            yield '""'
        yield lark_names[token[0]] if kind == "name" else _in_lark(token)
        previous = kind
    if depth:
        raise _invalid(f"rule {show(head['rule'])} lacks a closing parenthesis")
    if previous in ("open", "bar"):
        yield '""'


def _in_lark(token: Token) -> str:
    if token.lastgroup == "text":
        characters = re.findall(_CHARACTER, token["text"], re.DOTALL)
        return literal("".join(map(_unescaped, characters)))
    if token.lastgroup == "any" or token["set"] == "^":
        return _ANY
    if token.lastgroup == "set":
        return _character_class(token)
    # An operator is the same in both notations, but Lark allows no spaces inside it.
    return "".join(token[0].split())


def _character_class(token: Token) -> str:
    negation = "^" if token["set"].startswith("^") else ""
    members = token["set"].removeprefix("^")
    ranges = [(_unescaped(first), _unescaped(last or first)) for first, last in _RANGE.findall(members)]
    if not ranges or any(first > last for first, last in ranges):
        raise _invalid(f"{show(token[0])} is empty, or has a range that runs backward")
    codes = "".join(rf"\x{{{ord(first):x}}}-\x{{{ord(last):x}}}" for first, last in ranges)
    return f"/[{negation}{codes}]/"


def _unescaped(written: str) -> str:
    """The character that a match of `_CHARACTER` stands for."""
    if len(written) > 2:
        code = int(written[2:], 16)
        is_surrogate = 0xD800 <= code <= 0xDFFF
        if code <= 0x10FFFF and not is_surrogate:
            return chr(code)
    elif len(written) == 1 or not written[1].isalnum():
        return written[-1]
    elif written[1] in _CONTROLS:
        return _CONTROLS[written[1]]
    raise _invalid(f"{show(written)} is no character")


def _unexpected(text: str, position: int) -> RequestError:
    line = text.count("\n", 0, position) + 1
    return _invalid(f"line {line} has an unexpected {show(text[position : position + 20])}")


def _invalid(cause: str) -> RequestError:
    return RequestError(f"structured_outputs.grammar is not valid GBNF: {cause}", "structured_outputs.grammar")
