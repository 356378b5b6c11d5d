"""Reads JSON Lines: a manifest, or requests in OpenAI's batch format."""

import json
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from mirada.batch.inputs.columns import Record
from mirada.batch.records import Item, JobError, Json, as_id
from mirada.core.checks import check_request as check
from mirada.core.checks import depth_of, is_int, show
from mirada.core.errors import RequestError

CHAT = "/v1/chat/completions"
ROUTES = (CHAT, "/v1/completions", "/v1/embeddings", "/v1/responses")
MAX_DEPTH = 128


def jsonl_records(lines: Iterable[str], name: str) -> Iterator[Record]:
    first = True
    for number, line in enumerate(map(str.strip, lines), 1):
        if not line:
            continue
        if first and (line == "{" or line.startswith("[")):
            raise JobError(f"{name} must have one JSON object on each line; jq -c can write it so")
        first = False
        try:
            value, repeated = _parsed(line)
        except (ValueError, RecursionError) as error:
            yield number, [], f"it is not JSON: {getattr(error, 'msg', error)}"
            continue
        if isinstance(value, dict) and depth_of(value) <= MAX_DEPTH:
            yield number, list(value.items()), f"it has the key {show(repeated[0])} twice" if repeated else None
        else:
            yield number, [], f"it must be a JSON object, nested at most {MAX_DEPTH} deep"


def _parsed(line: str) -> tuple[Any, list[str]]:
    """The line's value, and the keys that one of its objects repeats. A parser would silently take the last."""
    repeated: list[str] = []

    def as_dict(pairs: list[tuple[str, Any]]) -> Json:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            repeated.append(Counter(key for key, _ in pairs).most_common(1)[0][0])
        return fields

    return json.loads(line, object_pairs_hook=as_dict), repeated


def is_request(record: Record) -> bool:
    cells = dict(record[1])
    return isinstance(cells.get("body"), dict) and ("custom_id" in cells or "url" in cells)


def request_items(records: Iterable[Record], name: str) -> Iterator[Item]:
    lines: dict[str, int] = {}
    for line, cells, fault in records:
        fields = dict(cells)
        given = fields.get("custom_id")
        url = fields.get("url", CHAT)
        body = fields.get("body")
        named = is_int(given) or (isinstance(given, str) and given)
        own = as_id(str(given)) if named else f"line {line}"
        if lines.setdefault(own, line) != line:
            raise JobError(f"{name} has the custom_id {show(own)} on lines {lines[own]} and {line}; ids must differ")
        try:
            if fault:
                raise RequestError(fault)
            check.that(named, "custom_id", "a string", given)
            check.choice("method", fields.get("method", "POST"), ["POST"])
            check.choice("url", url, ROUTES)
            check.that(isinstance(body, dict), "body", "an object", body)
            check.that(not fields["body"].get("stream"), "body.stream", "false in a batch", True)
            yield Item(own, request={"url": url, "body": body})
        except RequestError as error:
            yield Item(own, error=f"line {line}: {error}")
