"""A model's tokens as a grammar sees them, and sets of them as packed bits."""

import re
from collections.abc import Collection, Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING

import numpy as np

from mirada.core.step import Mask
from mirada.output.tokenizer import TokenSpeller

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_GAP = re.compile(rb"[ \n]{1,4}")


class GrammarVocabulary:
    def __init__(
        self, tokenizer: TokenSpeller, size: int, end_tokens: Collection[int], markers: tuple[str, str] | None
    ) -> None:
        """`size` is the model's, which may be padded. `markers` open and close a thought."""
        self.size = size
        self.spellings = [tokenizer.token_bytes(token) for token in range(size)]
        texts = _texts(self.spellings, special=[*tokenizer.skipped_ids, *end_tokens])
        self.text = self.mask(token for token, text in enumerate(texts) if text)
        """The tokens that a grammar can match."""
        self.ends = self.mask(end_tokens) if end_tokens else ~self.text
        self.llguidance = _llguidance_tokenizer(texts)

        self.opening: list[int] = []
        """The tokens of the marker that opens a thought."""
        self.closing = b""
        self.gap = self.mask(())
        """The whitespace that may follow a thought."""
        self.thought: dict[bytes, Mask] = {}
        """For each beginning of the closing marker, the tokens that may follow it inside a thought."""
        if markers:
            opening, closing = (marker.strip() for marker in markers)
            self.opening = tokenizer.encode(opening, add_special_tokens=False)
            self.closing = closing.encode()
            self.gap = self.mask(token for token, text in enumerate(texts) if _GAP.fullmatch(text))
            self.thought = self._thought_masks(texts, tokenizer.encode(closing, add_special_tokens=False))

    def mask(self, tokens: Iterable[int]) -> Mask:
        flags = np.zeros(self.size, bool)
        flags[[token for token in tokens if token < self.size]] = True
        return np.packbits(flags, bitorder="little")

    def _thought_masks(self, texts: list[bytes], closing_tokens: list[int]) -> dict[bytes, Mask]:
        """A token may end the closing marker, but not run on past it, since the grammar would miss that text."""
        allowed = self.text | self.mask(closing_tokens)
        candidates = [token for token, text in enumerate(texts) if self.closing[-1] in text[:-1]]
        masks = {}
        for length in range(len(self.closing)):
            start = self.closing[:length]
            running_on = [token for token in candidates if self.closing in start + texts[token][:-1]]
            masks[start] = allowed & ~self.mask(running_on)
        return masks


def _texts(spellings: list[bytes], special: Iterable[int]) -> list[bytes]:
    """Each token's text, which is empty if a grammar must never match the token."""
    # No UTF-8 has the byte FF, with which llguidance marks special tokens.
    texts = [b"" if b"\xff" in spelling else spelling for spelling in spellings]
    for token in special:
        if token < len(texts):
            texts[token] = b""
    return texts


def _llguidance_tokenizer(texts: list[bytes]) -> "LLTokenizer":
    import llguidance

    # It gets an end token of its own, past the model's, since the tokens that end an answer differ by request.
    described = SimpleNamespace(eos_token_id=len(texts), bos_token_id=None, tokens=[*texts, b"\xff<end>"])
    # The slices are made in a call of their own, since each call holds the GIL for as long as it lasts.
    unsliced = llguidance.LLTokenizer(llguidance.TokenizerWrapper(described), slices=[])
    return unsliced.with_slices(unsliced.general_slices())
