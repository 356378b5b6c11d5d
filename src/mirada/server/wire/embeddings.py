"""The body and the reply of /v1/embeddings."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from pydantic import SkipValidation
from typing_extensions import TypedDict

from mirada.server.wire.base import Body
from mirada.server.wire.chat import Message
from mirada.server.wire.sampling import Json
from mirada.server.wire.shared import MediaEntry

Conversations = list[Message] | list[list[Message]]


class EmbeddingItem(TypedDict, total=False):
    """A text, or the URL of an item."""

    text: str | None
    image: str | None
    video: str | None


class EmbeddingBody(Body):
    model: str | None = None
    input: SkipValidation[
        str | list[str] | list[int] | list[list[int]] | list[EmbeddingItem] | Conversations | None
    ] = None
    """One text or a list of them, each a string, token ids or an item. It may also hold what `messages` does."""
    messages: SkipValidation[Conversations | None] = None
    """A conversation with one image or with text, or a list of those."""
    encoding_format: Literal["float", "base64"] | None = None
    """base64 is of little-endian float32."""
    dimensions: int | None = None
    """Only the model's own."""
    truncate_prompt_tokens: int | None = None
    """Keeps so many tokens of a text, its end token included; -1 for the context."""
    padding: Literal["max_length", "do_not_pad"] | None = None
    """Texts are padded as the model was trained, so this can only confirm that."""
    add_special_tokens: bool | None = None
    """The model's start and end tokens are always added. False may stand beside `messages`, where it means that
    a template adds them."""
    priority: int | None = None
    mm_processor_kwargs: Json | None = None
    cache_salt: str | None = None

    alternatives = ("input", "messages")
    ignored = ("user", "request_id")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "add_generation_prompt": (False,),
        "continue_final_message": (False,),
        "chat_template": (),
        "chat_template_kwargs": ({},),
        "media_io_kwargs": ({},),
        "truncation_side": ("right",),
        "use_activation": (True,),
        "embed_dtype": ("float32",),
        "endianness": ("native", "little"),
    }


class EmbeddingEntry(TypedDict):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingUsage(TypedDict):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(TypedDict):
    id: str
    object: Literal["list"]
    created: int
    model: str
    data: list[EmbeddingEntry]
    usage: EmbeddingUsage
    media: list[MediaEntry]
    timings: dict[str, float]
