"""The items of a response's input."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import AfterValidator, BeforeValidator, Field, SkipValidation, with_config
from typing_extensions import TypedDict

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.server.wire.base import Body
from mirada.server.wire.sampling import Json

TO_FIRST_ERROR = Field(fail_fast=True)

_CHAT_PARTS = ("text", "refusal", "image_url", "video_url", "audio_url", "input_audio", "file")
_AS_CHAT_PART = {
    "input_text": "text",
    "output_text": "text",
    "input_image": "image_url",
    "input_video": "video_url",
    "input_file": "file",
    **{kind: kind for kind in (*_CHAT_PARTS, "image_embeds", "video_embeds", "audio_embeds")},
}


def of_type(*kinds: str, default: str | None = None) -> BeforeValidator:
    """Judges an object's type before its other fields, which mean nothing if the type is not supported."""

    def checked(given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        kind = default if given.get("type") is None else given["type"]
        check.choice("type", kind, kinds)
        return {**given, "type": kind}

    return BeforeValidator(checked)


@with_config(extra="allow")
class InputPart(TypedDict):
    """input_text, output_text, refusal, input_image, input_video, input_file, or a part of a chat's message."""

    type: str
    text: NotRequired[str | None]
    image_url: NotRequired[str | Json | None]
    video_url: NotRequired[str | Json | None]
    file_data: NotRequired[str | None]
    file_url: NotRequired[str | None]
    detail: NotRequired[str | None]


def _as_chat_part(part: Any) -> Json:
    """The engine checks the rest."""
    if not isinstance(part, dict):
        raise RequestError(f"a part must be an object with a type, not {show(part)}")
    check.choice("type", part.get("type"), _AS_CHAT_PART)
    if part.get("file_id") is not None:
        raise RequestError("file_id is not supported by this server; send a URL or a data URL", "file_id")
    return part | {"type": _AS_CHAT_PART[part["type"]]}


_Content = str | Annotated[list[Annotated[SkipValidation[InputPart], AfterValidator(_as_chat_part)]], TO_FIRST_ERROR]


class InputMessage(Body):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Content
    status: Literal["in_progress", "completed", "incomplete"] | None = None
    """If the last item is an assistant's message that is not completed, the answer continues it."""

    ignored = ("id", "phase", "cache_control")


class _OfFunction(Body):
    call_id: str

    ignored: ClassVar[tuple[str, ...]] = ("id", "status", "caller", "async", "async_", "parsed_arguments", "created_by")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {"namespace": ()}


class PastCall(_OfFunction):
    type: Literal["function_call"]
    name: str
    arguments: str


class CallOutput(_OfFunction):
    type: Literal["function_call_output"]
    name: str | None = None
    output: _Content


class ThoughtText(Body):
    type: Literal["reasoning_text", "summary_text"]
    text: str


class PastThought(Body):
    type: Literal["reasoning"]
    content: Annotated[list[ThoughtText], TO_FIRST_ERROR] | None = None
    summary: Annotated[list[ThoughtText], TO_FIRST_ERROR] | None = None
    """Read where there is no content."""

    ignored = ("id", "status")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {"encrypted_content": ("",)}


InputItem = Annotated[
    InputMessage | PastCall | CallOutput | PastThought,
    Field(discriminator="type"),
    of_type("message", "function_call", "function_call_output", "reasoning", default="message"),
]
