"""Keeps the logprobs of a prompt or an answer as they arrive."""

import struct
from collections.abc import Sequence
from typing import Any

from mirada.core.outputs import Logprob, Logprobs
from mirada.core.utils.lazy import Mapped
from mirada.output.partial import ListPrefix
from mirada.output.tokenizer import TokenSpeller

_PACKED_ENTRY = struct.Struct("<idi")
"""A token, its logprob and its rank."""


class LogprobList:
    """Has an item for each position. The first token of a prompt has no logprob, so its item is None.

    Packed, they take a tenth of the memory, and become objects each time that they are read. That suits a server,
    which holds those of many long answers, and reads each just to send it.
    """

    def __init__(self, tokenizer: TokenSpeller, packed: bool) -> None:
        self._tokenizer = tokenizer
        self._packed = packed
        self._positions: list[Any] = []

    def __len__(self) -> int:
        return len(self._positions)

    def append(self, entries: Logprobs | None) -> None:
        if entries is None:
            self._positions.append(None)
        elif self._packed:
            self._positions.append(_pack(entries))
        else:
            self._positions.append(self._with_text(entries))

    def view(self) -> Sequence[Any]:
        """The positions so far, without a copy. Later positions do not join it."""
        if self._packed:
            return Mapped(self._unpack, range(len(self._positions)))
        return ListPrefix(self._positions)

    def snapshot(self) -> Sequence[Any]:
        """As `view`, but a list unless they are packed."""
        return self.view() if self._packed else list(self._positions)

    def _unpack(self, position: int) -> Logprobs | None:
        packed = self._positions[position]
        if packed is None:
            return None
        entries = {token: Logprob(logprob, rank) for token, logprob, rank in _PACKED_ENTRY.iter_unpack(packed)}
        return self._with_text(entries)

    def _with_text(self, entries: Logprobs) -> Logprobs:
        for token, entry in entries.items():
            entry.decoded_token = self._tokenizer.token_bytes(token).decode(errors="replace")
        return entries


def _pack(entries: Logprobs) -> bytes:
    return b"".join(_PACKED_ENTRY.pack(token, entry.logprob, entry.rank) for token, entry in entries.items())
