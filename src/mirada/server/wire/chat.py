"""The body of a chat completion."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NotRequired

from pydantic import Field, SkipValidation, WithJsonSchema, with_config
from typing_extensions import TypedDict

from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.prompt.messages import PART_TYPES, ROLES
from mirada.server.wire.base import Body
from mirada.server.wire.sampling import GenerationBody, Json

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Verbosity = Literal["low", "medium", "high"]

# The engine checks messages and tools. These types only describe them.


@with_config(extra="allow")
class Part(TypedDict):
    """Its content stands under the name of its type, as in {"type": "image_url", "image_url": {"url": ...}}."""

    type: Annotated[str, WithJsonSchema({"enum": list(PART_TYPES)})]
    text: NotRequired[str | None]
    image_url: NotRequired[str | Json | None]
    video_url: NotRequired[str | Json | None]
    file: NotRequired[str | Json | None]
    uuid: NotRequired[str | None]


@with_config(extra="allow")
class Message(TypedDict):
    role: Annotated[str, WithJsonSchema({"enum": list(ROLES)})]
    content: NotRequired[str | list[str | Part] | None]
    tool_calls: NotRequired[list[Json] | None]
    tool_call_id: NotRequired[str | None]
    reasoning: NotRequired[str | None]


@with_config(extra="allow")
class Function(TypedDict):
    name: str
    description: NotRequired[str | None]
    parameters: NotRequired[Json | None]


@with_config(extra="allow")
class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class FunctionName(Body):
    name: str


class NamedTool(Body):
    type: Literal["function"]
    function: FunctionName


class PredictedPart(Body):
    type: Literal["text"]
    text: str

    ignored = ("cache_control", "prompt_cache_breakpoint")


class PredictedOutput(Body):
    type: Literal["content"]
    content: str | Annotated[list[PredictedPart], Field(fail_fast=True)]

    @property
    def text(self) -> str:
        return self.content if isinstance(self.content, str) else "".join(part.text for part in self.content)


class Conversation(Body):
    """All that decides a chat's prompt."""

    messages: SkipValidation[list[Message]]
    tools: SkipValidation[list[Tool] | None] = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None
    reasoning_effort: Effort | None = None
    """Given to the chat template. "none" turns thinking off where the template can."""
    verbosity: Verbosity | None = None
    """A hint, given to the chat template."""

    def options(self) -> dict[str, Any]:
        """The fields of a `Chat`."""
        options = self.given("tools", "add_generation_prompt", "continue_final_message")
        variables = self.given("reasoning_effort", "verbosity")
        if self.reasoning_effort:
            variables["enable_thinking"] = self.reasoning_effort != "none"
        if self.continue_final_message:
            options.setdefault("add_generation_prompt", False)
        variables |= self.chat_template_kwargs or {}
        return options | self.given("mm_processor_kwargs", "media_io_kwargs") | {"chat_template_kwargs": variables}


class ChatBody(Conversation, GenerationBody):
    max_completion_tokens: int | None = Field(None, ge=1)
    """Wins over max_tokens."""
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    tool_choice: Literal["none", "auto", "required"] | NamedTool | None = None
    parallel_tool_calls: bool | None = None
    include_reasoning: bool | None = None
    echo: bool | None = None
    """With continue_final_message, the reply begins with the text that it continues."""
    prediction: PredictedOutput | str | None = None
    """Text that much of the answer is likely to repeat. It makes decoding faster, and never changes the answer."""

    ignored: ClassVar[tuple[str, ...]] = (
        *GenerationBody.ignored,
        *("store", "metadata", "safety_identifier", "service_tier", "stream_reasoning"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_control"),
    )
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.refused,
        **dict.fromkeys(("chat_template", "audio", "moderation", "web_search_options", "documents"), ()),
        "add_special_tokens": (False,),
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "separate_reasoning": (True,),
    }

    def sampling(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        prediction = self.prediction.text if isinstance(self.prediction, PredictedOutput) else self.prediction
        return super().sampling(defaults, prediction=prediction, **own)
