"""vLLM's other way to give a dict: `--limit-mm-per-prompt.image 2` is `--limit-mm-per-prompt '{"image": 2}'`."""

import itertools
import json
import re
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import SettingError

_DOTTED = re.compile(r"(--[\w-]+)((?:\.[\w-]+){1,16})(?:=(.*))?", re.DOTALL)


def undotted(arguments: list[str]) -> list[str]:
    """Each dict's dotted flags become one flag with JSON."""
    plain: list[str] = []
    dicts: dict[str, Any] = {}
    rest = iter(arguments)
    for argument in rest:
        if argument == "--":
            rest = itertools.chain([argument], rest)
            break
        match = _DOTTED.fullmatch(argument)
        if not match:
            plain.append(argument)
            continue
        flag, keys, text = match.groups()
        if text is None:
            text = next(rest, None)
            if text is None or text.startswith("--"):
                raise SettingError(f"{show(argument)} needs a value")
        *path, key = (flag.replace("_", "-") + keys).split(".")
        place = dicts
        for name in path:
            place = place.setdefault(name, {}) if isinstance(place, dict) else place
        if not isinstance(place, dict) or key in place:
            raise SettingError(f"{show(flag + keys)} is given twice")
        place[key] = _value(text)
    try:
        return [*plain, *(f"{flag}={json.dumps(value)}" for flag, value in dicts.items()), *rest]
    except RecursionError:
        raise SettingError("the value of a dotted flag is nested too deeply") from None


def _value(text: str) -> Any:
    try:
        return json.loads({"True": "true", "False": "false"}.get(text, text))
    except (ValueError, RecursionError):
        return text
