"""Checks a dataclass against its annotations.

pydantic would do this, but it comes only with the server extra, and it is too slow to import for `mirada --help`.

A field may be `bool`, `int`, `float`, `str`, a `Literal`, a `dict`, a `list`, or one of those or None. `Annotated`
narrows a type with the constraints below. Any other annotation, such as a wider union, is left to the class.
"""

import dataclasses
import functools
import math
import operator
import re
import types
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from mirada.core.checks import Checks

Checker = Callable[[Checks, str, Any], None]
"""Takes the checks that raise the right kind of error, a field's name and its value."""


class FieldRule(ABC):
    @abstractmethod
    def checker(self, kind: Any) -> Checker:
        """`kind` is the annotated type. The checker stands in for that type's own."""


@dataclass(frozen=True)
class Range(FieldRule):
    """For an `int` or a `float`. Both ends are included."""

    least: float = -math.inf
    most: float = math.inf

    def checker(self, kind: Any) -> Checker:
        method = Checks.integer if kind is int else Checks.number
        return lambda check, name, value: method(check, name, value, self.least, self.most)


@dataclass(frozen=True)
class Positive(FieldRule):
    """For a `float` above 0."""

    most: float = math.inf

    def checker(self, kind: Any) -> Checker:
        return lambda check, name, value: check.positive(name, value, self.most)


@dataclass(frozen=True)
class Matches(FieldRule):
    """For a `str` that matches a regular expression as a whole. `wanted` completes the words "it must be"."""

    pattern: str
    wanted: str

    def checker(self, kind: Any) -> Checker:
        return Satisfies(lambda text: isinstance(text, str) and re.fullmatch(self.pattern, text), self.wanted).checker(
            kind
        )


@dataclass(frozen=True)
class Satisfies(FieldRule):
    """For any other condition. It sees only values that the constraints before it have passed."""

    condition: Callable[[Any], object]
    wanted: str

    def checker(self, kind: Any) -> Checker:
        return lambda check, name, value: check.that(self.condition(value), name, self.wanted, value)


Count = Annotated[int, Range(1)]


def check_fields(instance: Any, check: Checks, prefix: str = "") -> None:
    """`prefix` goes before a field's name in a message, as in "eplb_config."."""
    kind: type = type(instance)
    for name, is_optional, checker in _field_checkers(kind):
        value = getattr(instance, name)
        if value is not None or not is_optional:
            checker(check, prefix + name, value)


def field_names(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]


def union_members(annotation: Any) -> tuple[Any, ...]:
    """The members other than None. An annotation that is no union is its own only member."""
    if get_origin(annotation) not in (Union, types.UnionType):
        return (annotation,)
    return tuple(member for member in get_args(annotation) if member is not types.NoneType)


def plain_type(annotation: Any) -> Any:
    """The type without None and without constraints, for a parser that leaves the checking to `check_fields`."""
    origin = get_origin(annotation)
    if origin in (Union, types.UnionType):
        return functools.reduce(operator.or_, map(plain_type, union_members(annotation)))
    if origin is Annotated:
        return plain_type(get_args(annotation)[0])
    if origin is list:
        return types.GenericAlias(list, plain_type(get_args(annotation)[0]))
    return str if origin is Literal else annotation


@functools.cache
def _field_checkers(kind: type) -> list[tuple[str, bool, Checker]]:
    """Annotations are read once for each class, since every request checks its sampling parameters."""
    checkers = []
    for field in dataclasses.fields(kind):
        members = union_members(field.type)
        is_optional = types.NoneType in get_args(field.type)
        if len(members) == 1:
            checkers += [(field.name, is_optional, checker) for checker in _checkers(members[0])]
    return checkers


def _checkers(annotation: Any) -> list[Checker]:
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return [constraint.checker(arguments[0]) for constraint in arguments[1:]]
    if origin is Literal:
        return [lambda check, name, value: check.choice(name, value, arguments)]
    if origin is list:
        return [_list_checker(arguments[0])]
    if origin is dict:
        return [lambda check, name, value: check.that(isinstance(value, dict), name, "a dict", value)]
    plain: dict[Any, Checker] = {bool: Checks.flag, int: Checks.integer, float: Checks.number, str: Checks.string}
    return [plain[annotation]] if annotation in plain else []


def _list_checker(item_type: Any) -> Checker:
    """Items are looked at only if they have constraints, since a list of token ids can be long."""
    item_checkers = _checkers(item_type) if get_origin(item_type) is Annotated else []

    def check_list(check: Checks, name: str, items: Any) -> None:
        check.that(isinstance(items, list | tuple), name, "a list", items)
        for checker in item_checkers:
            for item in items:
                checker(check, f"each of {name}", item)

    return check_list
