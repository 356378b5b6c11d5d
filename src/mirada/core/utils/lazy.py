"""A sequence whose items are made as they are read."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, overload

T = TypeVar("T")


class Mapped(Sequence[T]):
    """`map(function, *sources)`, to be read any number of times. No item is kept, so it takes no memory for them."""

    def __init__(self, function: Callable[..., T], *sources: Sequence[Any]) -> None:
        self._function = function
        self._sources = sources

    def __len__(self) -> int:
        return min(map(len, self._sources))

    def __iter__(self) -> Iterator[T]:
        return map(self._function, *self._sources)

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> "Mapped[T]": ...

    def __getitem__(self, index: int | slice) -> "T | Mapped[T]":
        parts = [source[index] for source in self._sources]
        return Mapped(self._function, *parts) if isinstance(index, slice) else self._function(*parts)


def chained(first: Sequence[T], second: Sequence[T]) -> Sequence[T]:
    """`first + second`, without reading either."""
    count = len(first)
    return Mapped(lambda index: first[index] if index < count else second[index - count], range(count + len(second)))
