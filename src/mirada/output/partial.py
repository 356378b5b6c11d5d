"""The outputs of an answer that is still growing.

Each output of a stream holds the whole answer so far. To copy its lists for every token would make the cost of an
answer grow with the square of its length, so these outputs share the lists, and copy only what is read.
"""

from collections.abc import Iterator, Sequence
from typing import Any, TypeVar, overload

from mirada.core.outputs import CompletionOutput

T = TypeVar("T")


class ListPrefix(Sequence[T]):
    """The items that a list has now. The list may only grow at its end. A slice of this is a new list."""

    __slots__ = ("_items", "_length")

    def __init__(self, items: list[T]) -> None:
        self._items = items
        self._length = len(items)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[T]:
        return iter(self[:])

    @overload
    def __getitem__(self, index: int) -> T: ...

    @overload
    def __getitem__(self, index: slice) -> list[T]: ...

    def __getitem__(self, index: int | slice) -> T | list[T]:
        if not isinstance(index, slice):
            return self._items[range(self._length)[index]]
        start, stop, step = index.indices(self._length)
        if step < 0:
            return self[:][index]
        return self._items[start:stop:step]


def _list_when_read(name: str) -> Any:
    """A field that may be given a `ListPrefix`, and turns that into a list when it is first read."""

    def read(output: CompletionOutput) -> Any:
        fields = vars(output)
        if isinstance(fields[name], ListPrefix):
            fields[name] = fields[name][:]
        return fields[name]

    def write(output: CompletionOutput, value: Any) -> None:
        output.__dict__[name] = value

    return property(read, write)


class PartialOutput(CompletionOutput):
    """To its reader it is a `CompletionOutput` like any other, with lists of its own."""

    token_ids = _list_when_read("token_ids")
    logprobs = _list_when_read("logprobs")
