"""What this folder needs of a tokenizer."""

from collections.abc import Collection
from typing import Protocol


class TokenSpeller(Protocol):
    @property
    def skipped_ids(self) -> Collection[int]:
        """The special tokens that `skip_special_tokens` leaves out of a text."""

    def token_bytes(self, token_id: int, /) -> bytes:
        """What a token adds in the middle of a text. It may be a part of a character."""

    def encode(self, text: str, add_special_tokens: bool) -> list[int]: ...
