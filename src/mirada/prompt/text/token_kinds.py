"""Tells the tokens that frame a conversation from those that carry a model's content.

A tokenizer's files call both special. The first kind is left out of answers, and is ordinary text when it is typed into
a message. The second, such as the markers of a box or a cell, keeps its id in a message and stays in an answer.
"""

import re
from collections.abc import Collection
from dataclasses import dataclass

from mirada.checkpoint.files import Checkpoint

_MARKUP = re.compile(r"<.+>|\[.+\]")
# Vocabularies carry tokens for padding, for pre-training and for their makers' other models, which no template writes.
_SPARE_WORDS = (
    "pad|unk|[gs]mask|reserved|unused|extra|placeholder|control|dummy|blank|fim|tts|crop|repo|reponame|jupyter|vision"
    "|system|user|assistant|observation|role|turn|im|eot|eom|sop|eop|cls|[be]o[saiv]|(?:start|end)oftext"
    "|(?:begin|start|end) of (?:text|sentence|image|video|audio)|(?:image|video|audio) (?:start|end|sep|soft)"
    "|header id|python tag|file sep|gh stars|issue (?:start|comment|closed)|empty output|row col"
)
_SPARE = re.compile(rf"\b(?:{_SPARE_WORDS})\b|^(?:s|mask|image|video|audio|filename)$")


@dataclass(frozen=True)
class TokenKinds:
    """What is known of a model's tokens apart from its tokenizer's files."""

    content: Collection[str] = ()
    control: Collection[str] = ()
    end_ids: Collection[int] = ()
    others_are_content: bool = False
    """Whether a special token counts as content when nothing else tells. Not in a model that writes no markup."""

    def is_control(self, token: str) -> bool:
        """For a special token that has no role, ends no answer, and is not written by the chat template."""
        words = " ".join(re.findall("[a-z]+", token.lower()))
        return token in self.control or not self.others_are_content or bool(_SPARE.search(words))


def is_markup(token: str) -> bool:
    """Whether it is in brackets, unlike the digits, runs of spaces and words that vocabularies add too."""
    return bool(_MARKUP.fullmatch(token))


def end_ids(checkpoint: Checkpoint) -> tuple[int, ...]:
    """The tokens that end an answer, beside the tokenizer's own."""
    sources = (checkpoint.json("generation_config.json"), checkpoint.config, checkpoint.config.section("text_config"))
    for source in sources:
        if "eos_token_id" in source:
            return tuple(source.integers("eos_token_id"))
    return ()
