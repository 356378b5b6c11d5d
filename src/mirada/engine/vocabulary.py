"""A model's tokens as a grammar sees them, and sets of them as packed bits."""

import re
from collections.abc import Collection, Iterable
from types import SimpleNamespace

import numpy as np

from mirada.core.step import Mask
from mirada.prompt.tokenizer import Tokenizer

_GAP = re.compile(rb"[ \n]{1,4}")


class Vocabulary:
    def __init__(
        self, tokenizer: Tokenizer, size: int, end_tokens: Collection[int], markers: tuple[str, str] | None
    ) -> None:
        """`size` is the model's, which may be padded. `markers` open and close a thought."""
        import llguidance

        self.size = size
        self.spellings = [tokenizer.token_bytes(token) for token in range(size)]
        # No UTF-8 has the byte FF, with which llguidance marks special tokens.
        texts = [b"" if b"\xff" in spelling else spelling for spelling in self.spellings]
        for token in (*tokenizer.skipped_ids, *end_tokens):
            if token < size:
                texts[token] = b""
        self.text = self.mask(token for token, text in enumerate(texts) if text)
        self.ends = self.mask(end_tokens) if end_tokens else ~self.text
        # It gets an end token of its own, past the model's: which tokens end an answer differs by request.
        described = SimpleNamespace(eos_token_id=size, bos_token_id=None, tokens=[*texts, b"\xff<end>"])
        wrapper = llguidance.TokenizerWrapper(described)
        bare = llguidance.LLTokenizer(wrapper, slices=[])  # in two calls, since each holds the GIL
        self.llguidance = bare.with_slices(bare.general_slices())

        opening, closing = (marker.strip() for marker in markers or ("", ""))
        self.opening, self.closing = tokenizer.encode(opening, add_special_tokens=False), closing.encode()
        self.gap = self.mask(token for token, text in enumerate(texts) if markers and _GAP.fullmatch(text))
        free = self.text | self.mask(tokenizer.encode(closing, add_special_tokens=False))
        risky = [token for token, text in enumerate(texts) if markers and self.closing[-1] in text[:-1]]
        self.thought = {
            begun: free & ~self.mask(token for token in risky if self.closing in begun + texts[token][:-1])
            for begun in (self.closing[:length] for length in range(len(self.closing)))
        }
        """For each beginning of the closing marker, the tokens that do not run on past its end."""

    def mask(self, tokens: Iterable[int]) -> Mask:
        flags = np.zeros(self.size, bool)
        flags[[token for token in tokens if token < self.size]] = True
        return np.packbits(flags, bitorder="little")
