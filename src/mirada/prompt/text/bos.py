"""Warns of prompts that lack their BOS token or have two, for a model that then answers badly.

Such a prompt is left as it is, since the reference and vLLM would give the model the same ids.
"""

import logging
from collections.abc import Sequence

from mirada.families.base import Layout
from mirada.prompt.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class BosCheck:
    """It gives each of its two warnings once."""

    def __init__(self, layout: Layout, tokenizer: Tokenizer) -> None:
        self._token = tokenizer.special_tokens.get("bos_token") if layout.needs_bos else None
        self._id = tokenizer.convert_tokens_to_ids(self._token) if self._token else None
        self._given: set[str] = set()

    def __call__(self, ids: Sequence[int]) -> None:
        if self._id is None:
            return
        if ids[0] != self._id:
            self._warn("A prompt does not begin with %s, so this model may answer badly. Write it there, or use chat.")
        elif len(ids) > 1 and ids[1] == self._id:
            self._warn("A prompt begins with %s twice, so this model may answer badly. Leave it out of the text.")

    def _warn(self, message: str) -> None:
        if message not in self._given:
            self._given.add(message)
            logger.warning(message, self._token)
