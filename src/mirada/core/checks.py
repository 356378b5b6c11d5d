"""Checks of values that users give, with messages that say what would do instead."""

import difflib
import math
import numbers
import re
import reprlib
from collections.abc import Collection, Iterable
from typing import Any, TypeGuard

from mirada.core.errors import MiradaError, RequestError, SettingError

MOST_SHOWN_CHARACTERS = 400
_LARGEST = 1e300  # A larger number could not always be made a float, or be written in a message.


def is_int(value: object) -> TypeGuard[int]:
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def show(value: object) -> str:
    """A user's value as it may stand in a message: short, quoted, on one line."""
    short = reprlib.Repr()
    short.maxstring = 200
    short.maxother = 200
    short.maxlevel = 3
    try:
        text = re.sub(r"\n\s*", " ", short.repr(value))  # An array is written in several lines.
    except ValueError:  # Python refuses to write an integer of thousands of digits.
        return f"a very long {type(value).__name__}"
    return text if len(text) <= MOST_SHOWN_CHARACTERS else text[:MOST_SHOWN_CHARACTERS] + "..."


class Checks:
    """Checks that raise one kind of error."""

    def __init__(self, error: type[MiradaError]) -> None:
        self._error = error

    def that(self, holds: object, name: str, wanted: str, value: object) -> None:
        if not holds:
            raise self._refusal(f"{name} must be {wanted}, not {show(value)}", name)

    def integer(self, name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
        if not (is_int(value) and abs(int(value)) <= _LARGEST and least <= value <= most):
            self.that(False, name, "an integer" + _span(least, most), value)

    def number(self, name: str, value: Any, least: float = -math.inf, most: float = math.inf) -> None:
        if not (_is_finite(value) and least <= value <= most):
            self.that(False, name, "a number" + _span(least, most), value)

    def positive(self, name: str, value: Any, most: float = math.inf) -> None:
        if not (_is_finite(value) and 0 < value <= most):
            limit = f" and at most {most}" if most < math.inf else ""
            self.that(False, name, "a number above 0" + limit, value)

    def string(self, name: str, value: object) -> None:
        self.that(isinstance(value, str), name, "a string", value)

    def flag(self, name: str, value: object) -> None:
        self.that(isinstance(value, bool), name, "true or false", value)

    def choice(self, name: str, value: object, choices: Collection[str]) -> None:
        self.that(isinstance(value, str) and value in choices, name, "one of " + ", ".join(choices), value)

    def names(self, kind: str, given: Iterable[object], known: Collection[str]) -> None:
        """Refuses a name that is not known, and suggests the nearest. `kind` is a word such as "setting"."""
        for name in given:
            if name not in known:
                field = name[:100] if isinstance(name, str) else show(name)
                nearest = difflib.get_close_matches(field, known, n=1)
                hint = f"did you mean {nearest[0]!r}?" if nearest else f"known: {', '.join(known) or 'none'}"
                raise self._refusal(f"unknown {kind} {show(name)}; {hint}", field)

    def _refusal(self, message: str, name: str) -> MiradaError:
        return RequestError(message, name) if self._error is RequestError else self._error(message)


def _is_finite(value: Any) -> bool:
    real: bool = isinstance(value, numbers.Real) and not isinstance(value, bool)
    return real and bool(abs(value) <= _LARGEST)


def _span(least: float, most: float) -> str:
    if most < math.inf:
        return f" from {least} to {most}"
    return f" of at least {least}" if least > -math.inf else ""


check_request = Checks(RequestError)
check_setting = Checks(SettingError)


def depth_of(root: dict[str, Any]) -> int:
    """How deep JSON values nest, found without recursion."""
    depth = 0
    level: list[Any] = [root]
    while level:
        depth += 1
        parents = level
        level = []
        for parent in parents:
            children = parent.values() if isinstance(parent, dict) else parent
            level += [child for child in children if isinstance(child, dict | list)]
    return depth
