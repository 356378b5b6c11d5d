"""A checkpoint's tokenizer, with the few methods that users of the reference's reach for."""

import functools
import math
import re
import secrets
from collections.abc import Sequence
from typing import Any

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import check_request
from mirada.core.errors import RequestError
from mirada.families.base import BREAK
from mirada.prompt.text.plain_data import plain_data
from mirada.prompt.text.template import ChatTemplate, Message
from mirada.prompt.text.token_kinds import TokenKinds, is_markup
from mirada.prompt.text.tokenizers.long_text import PIECE, encode_in_pieces
from mirada.prompt.text.tokenizers.vocabulary import delete_when_normalising, load_backend, spelling_of, token_roles

JOINER = str(secrets.randbelow(9 * 10**29) + 10**29)
"""Put inside a special token's spelling, it makes that spelling ordinary text.

The tokenizer looks for special tokens first and deletes the joiner after. It is made of digits so that no
template filter can change it, and is random so that no user can type it.
"""

# A byte-level vocabulary spells a printable byte as itself, and the others with the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF |= {chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))}
_BYTE_TOKEN = re.compile("<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    """Safe to use from many threads: nothing changes after it is made."""

    def __init__(self, checkpoint: Checkpoint, chat_template: str | None, kinds: TokenKinds | None = None) -> None:
        kinds = kinds or TokenKinds()
        config = checkpoint.json("tokenizer_config.json")
        self._backend = load_backend(checkpoint, config)
        delete_when_normalising(self._backend, JOINER)

        self._join = " ".join if self._backend.decoder is None else self._backend.decoder.decode
        # The decoder shows by two examples how the vocabulary spells bytes.
        self._is_byte_level = self._join(["a\u0120"]) == "a "
        self._has_byte_fallback = self._join(["<0x61>"]) == "a"
        self.token_bytes = functools.lru_cache(1 << 15)(self._token_bytes)
        """What a token adds in the middle of a text. It may be a part of a character. Every step asks for some."""

        self.special_tokens = _named_tokens(checkpoint, config)
        """By role, such as "eos_token"."""
        self.eos_token = self.special_tokens.get("eos_token")
        self.eos_token_id = self._backend.token_to_id(self.eos_token) if self.eos_token else None
        added = self._backend.get_added_tokens_decoder()
        self.all_special_ids = sorted(token_id for token_id, token in added.items() if token.special)

        self.chat_template = chat_template
        self._template = None if chat_template is None else ChatTemplate(chat_template, self.special_tokens)
        self._compiled = functools.lru_cache(8)(functools.partial(ChatTemplate, special_tokens=self.special_tokens))

        self._markup = [token.content for token in added.values() if is_markup(token.content)]
        self._control: set[str] = set()
        named = set(self.special_tokens.values())
        for token_id, token in added.items():
            has_role = token_id in kinds.end_ids or token.content in named
            if has_role or (token.special and kinds.is_control(token.content)):
                self._control.add(token.content)
        skipped = self.control_tokens(self._template) - set(kinds.content)
        self.skipped_ids = frozenset(
            token_id for token_id in self.all_special_ids if added[token_id].content in skipped
        )
        """The special tokens that an answer's text leaves out."""

    def __len__(self) -> int:
        return int(self._backend.get_vocab_size())

    def control_tokens(self, template: ChatTemplate | None) -> set[str]:
        """Those that frame turns and media under this template, special or not, and those that mean nothing."""
        return self._control | {token for token in self._markup if template and template.writes(token)}

    @functools.cached_property
    def framing(self) -> tuple[list[int], list[int]]:
        """The ids that `add_special_tokens` puts before a text, and those after it."""
        encoding = self._backend.encode("a")
        places = [index for index, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: places[0]], encoding.ids[places[-1] + 1 :]) if places else ([], [])

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.encode_up_to(math.inf, text, add_special_tokens)[0]

    def encode_up_to(self, most: float, text: str, add_special_tokens: bool) -> tuple[list[int], bool]:
        """The ids, and whether they are all. Of a long text, little is read beyond the first `most`."""
        if len(text) <= PIECE:
            return self._encode(text, add_special_tokens), True
        start, end = self.framing if add_special_tokens else ([], [])
        ids = list(start)
        for piece in encode_in_pieces(self._encode, text):
            if len(ids) > most:
                return ids, False
            ids += piece
        ids += end
        return ids, True

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        is_pretokenized = BREAK in text
        batch: list[Any] = [text.split(BREAK) if is_pretokenized else text]
        try:
            # The batch call releases the GIL.
            return list(self._backend.encode_batch_fast(batch, is_pretokenized, add_special_tokens)[0].ids)
        except (TypeError, UnicodeError):
            raise RequestError("the text is not valid Unicode: it has a lone surrogate", "prompt") from None

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return str(self._backend.decode(list(token_ids), skip_special_tokens=skip_special_tokens))

    def _token_bytes(self, token_id: int) -> bytes:
        spelling = self._backend.id_to_token(token_id)
        if spelling is None:  # A model's vocabulary may be padded.
            return b""
        if self._is_byte_level and all(character in _BYTE_OF for character in spelling):
            return bytes(_BYTE_OF[character] for character in spelling)
        byte = _BYTE_TOKEN.fullmatch(spelling)
        if byte and self._has_byte_fallback:
            return bytes.fromhex(byte[1])
        return str(self._join(["a", spelling]))[1:].encode()  # A decoder may strip the first token's space.

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> Any:
        """None for a token that is not in the vocabulary."""
        find = self._backend.token_to_id
        return find(tokens) if isinstance(tokens, str) else [find(token) for token in tokens]

    def convert_ids_to_tokens(self, ids: Sequence[int]) -> list[str | None]:
        return [self._backend.id_to_token(token) for token in ids]

    def template(self, source: str | None = None) -> ChatTemplate:
        """The model's chat template, or the one given."""
        if source is not None:
            check_request.that(isinstance(source, str), "chat_template", "a string", source)
            return self._compiled(source)
        if self._template is None:
            raise RequestError("this model has no chat template; give one with the chat_template setting", "messages")
        return self._template

    def apply_chat_template(
        self,
        conversation: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        **variables: Any,
    ) -> Any:
        """Token ids or text; for a list of conversations, a list of those."""
        for name in ("return_tensors", "return_dict"):
            check_request.that(not variables.get(name), name, "left out, since this gives lists", variables.get(name))
        template = self.template(chat_template)
        variables = plain_data(variables, "a variable")

        def apply(given: Any) -> str | list[int]:
            messages = plain_data(given, "messages")
            valid = isinstance(messages, list) and messages and all(isinstance(one, dict) for one in messages)
            check_request.that(valid, "messages", "a list of at least one dict with a role and content", given)
            messages = [{key: value for key, value in one.items() if value is not None} for one in messages]
            text = template.render(messages, add_generation_prompt, continue_final_message, variables)
            return self.encode(text, add_special_tokens=False) if tokenize else text

        batched = conversation and isinstance(conversation[0], list | tuple)
        return list(map(apply, conversation)) if batched else apply(conversation)


def _named_tokens(checkpoint: Checkpoint, config: Config) -> dict[str, str]:
    tokens = {}
    for role, token in token_roles(checkpoint, config).items():
        spelling = spelling_of(token)
        if role.endswith("_token") and spelling is not None:
            tokens[role] = spelling
    return tokens
