"""Keeps the logprobs of a prompt or an answer as they arrive."""

import struct
from collections.abc import Sequence
from typing import Any

from mirada.core.lazy import Mapped
from mirada.core.outputs import Logprob, Logprobs
from mirada.prompt.tokenizer import Tokenizer

_ENTRY = struct.Struct("<idi")  # a token, its logprob and its rank


class LogprobList:
    """As objects, which is how a Python caller gets them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._positions: list[Any] = []

    def append(self, entries: Logprobs | None) -> None:
        self._positions.append(entries and self._spelled(entries))

    def so_far(self) -> Sequence[Any]:
        """What was appended. Later positions do not join it."""
        return list(self._positions)

    def _spelled(self, entries: Logprobs) -> Logprobs:
        for token, entry in entries.items():
            entry.decoded_token = self._tokenizer.token_bytes(token).decode(errors="replace")
        return entries


class PackedLogprobs(LogprobList):
    """As bytes, in a tenth of the memory. A server holds those of many long answers, and reads each just to send it."""

    def append(self, entries: Logprobs | None) -> None:
        packed = (_ENTRY.pack(token, entry.logprob, entry.rank) for token, entry in (entries or {}).items())
        self._positions.append(b"".join(packed))

    def so_far(self) -> Sequence[Any]:
        return Mapped(lambda index: self._unpacked(self._positions[index]), range(len(self._positions)))

    def _unpacked(self, packed: bytes) -> Logprobs | None:
        entries = {token: Logprob(logprob, rank) for token, logprob, rank in _ENTRY.iter_unpack(packed)}
        return self._spelled(entries) if entries else None
