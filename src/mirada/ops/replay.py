"""Steps that a back end has recorded, and runs again without their Python."""

import bisect
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

from torch import Tensor

Computation = Callable[[], Any]
"""Computes from tensors that stay in place, and gives a tensor or a sequence of them."""
Record = Callable[[Computation, Sequence[Tensor]], Computation]
"""Takes a computation and those of its inputs that it overwrites. Gives a faster way to do the same."""


class Replays:
    """The recordings of one caller. The back end decides which sizes are worth one, and how they are made."""

    def __init__(
        self, record: Record | None = None, sizes: Sequence[int] = (), flexible: bool = False, warms_up: bool = False
    ) -> None:
        """`sizes` are the numbers of rows that are replayed, in rising order. Without `record`, none is."""
        self._record = record
        self._sizes = sizes if record else ()
        self._recordings: dict[Hashable, Computation] = {}
        self.flexible = flexible
        """Whether a recording may hold torch calls and rows of padding. Otherwise it holds only `Ops` and views.

        Rows of padding are those past the last of `Batch.starts`, and their slot is -1.
        """
        self.warm_up_sizes = sizes[::-1] if warms_up else ()
        """Those to run before the first request. The largest come first, so that the others reuse their memory."""

    @property
    def recorded(self) -> Collection[Hashable]:
        """The keys so far."""
        return self._recordings.keys()

    @property
    def most_rows(self) -> int:
        return max(self._sizes, default=0)

    def size_for(self, rows: int) -> int | None:
        """The rows of the recording that serves so many, or None if they run operation by operation."""
        index = bisect.bisect_left(self._sizes, rows)
        if index < len(self._sizes) and (self.flexible or self._sizes[index] == rows):
            return self._sizes[index]
        return None

    def run(self, key: Hashable, computation: Computation, overwrites: Sequence[Tensor] = ()) -> Any:
        """Replays what is recorded under `key`, which is `computation` the first time.

        The result is valid until the next call.
        """
        if key not in self._recordings:
            assert self._record
            self._recordings[key] = self._record(computation, overwrites)
        return self._recordings[key]()
