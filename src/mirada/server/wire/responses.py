"""The body of a request for a response."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from mirada.core.errors import RequestError
from mirada.core.sampling import MAX_LOGPROBS
from mirada.prompt.text.tools import MAX_TOOLS
from mirada.server.wire.base import Body
from mirada.server.wire.chat import Effort, Verbosity
from mirada.server.wire.responses_input import TO_FIRST_ERROR, InputItem, of_type
from mirada.server.wire.sampling import Json, constraint_spellings, sampling_body

MAX_ITEMS = 10_000
MAX_METADATA = 256


def _at_most(limit: int) -> BeforeValidator:
    """Entries are counted before any is checked."""

    def counted(given: Any) -> Any:
        if isinstance(given, list | dict) and len(given) > limit:
            raise RequestError(f"{len(given)} entries are more than the limit of {limit}")
        return given

    return BeforeValidator(counted)


def _finite(schema: Json) -> Json:
    """The reply repeats it, and a number such as 1e999 could not be written."""
    try:
        json.dumps(schema, allow_nan=False)
    except ValueError:
        raise RequestError("a number is too large") from None
    return schema


_Schema = Annotated[Json, AfterValidator(_finite)]


class FunctionTool(Body):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: _Schema | None = None
    strict: bool | None = None

    ignored = ("output_schema", "defer_loading", "async", "cache_control")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {"allowed_callers": (["direct"],)}


class NamedFunction(Body):
    type: Literal["function"]
    name: str


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    json_schema: _Schema | None = Field(None, alias="schema")
    description: str | None = None
    strict: bool | None = None
    """A schema is always enforced."""


class TextOptions(Body):
    format: TextFormat = TextFormat(type="text", schema=None)
    verbosity: Verbosity | None = None


class ReasoningOptions(Body):
    effort: Effort | None = None

    ignored = ("summary", "generate_summary")  # The whole thought is given.
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {"context": ("auto",), "mode": ("standard",), "experimental": ()}


if TYPE_CHECKING:
    _Sampling = Body
else:
    _Sampling = sampling_body(lambda name: name not in ("n", "max_tokens", "prompt_logprobs", "extra_args"))


class AsInChat(_Sampling):
    """The fields that a chat completion has under the same name."""

    model: str | None = None
    stream: bool | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool | None = None
    chat_template_kwargs: Json | None = None
    mm_processor_kwargs: Json | None = None
    media_io_kwargs: Json | None = None
    vllm_xargs: Json | None = None
    priority: int | None = None
    cache_salt: str | None = None


class ResponsesBody(AsInChat):
    input: Annotated[str | Annotated[list[InputItem], TO_FIRST_ERROR], _at_most(MAX_ITEMS)]
    instructions: str | None = None
    tools: Annotated[list[Annotated[FunctionTool, of_type("function")]], TO_FIRST_ERROR, _at_most(MAX_TOOLS)] = Field(
        default_factory=list
    )
    tool_choice: Annotated[Literal["none", "auto", "required"] | NamedFunction, of_type("function")] = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = None
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    include: Annotated[list[str], TO_FIRST_ERROR] = Field(default_factory=list)
    """Only "message.output_text.logprobs" adds anything."""
    metadata: Annotated[dict[str, str], _at_most(MAX_METADATA)] = Field(default_factory=dict)

    ignored: ClassVar[tuple[str, ...]] = (
        *("store", "stream_options", "max_tool_calls", "user", "safety_identifier", "service_tier", "storage_routing"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "request_id", "session_id"),
        "cache_control",
    )
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "background_options", "moderation"), ()),
        **dict.fromkeys(("access_programs", "image", "previous_input_messages", "thinking_token_budget"), ()),
        **dict.fromkeys(("kv_transfer_params", "ec_transfer_params", "mm_payload"), ()),
        **dict.fromkeys(("background", "enable_response_messages", "return_mm_kwargs", "watermarking"), (False,)),
        "context_management": ([],),
        "truncation": ("disabled",),
        "spaces_between_special_tokens": (True, False),  # Our tokenizers never add any.
    }

    def spellings(self) -> dict[str, str]:
        return constraint_spellings(self, json="text.format.schema", grammar="tools")

    @property
    def wants_logprobs(self) -> bool:
        return "message.output_text.logprobs" in self.include
