"""The fields that chat and text completions share, and their meaning as `SamplingParams`."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal

from pydantic import Field, SkipValidation, create_model

from mirada.core.config.fields import plain_type
from mirada.core.errors import RequestError
from mirada.core.sampling import SamplingParams, checked_extra_args
from mirada.server.wire.base import Body

Json = dict[str, Any]

_AS_JSON = {"structured_outputs": Json, "repetition_detection": Json, "logit_bias": dict[str, float]}
_TYPES: Json = {
    field.name: _AS_JSON.get(field.name, plain_type(field.type)) for field in dataclasses.fields(SamplingParams)
}
del _TYPES["logprobs"], _TYPES["prediction"]  # Each API spells these in its own way.


def sampling_body(wanted: Callable[[str], bool], convert: bool = False) -> type[Body]:
    """A base with those fields of `SamplingParams`, which checks them itself. A form's text needs `convert`."""
    types = {name: kind | None for name, kind in _TYPES.items() if wanted(name)}
    fields: Json = {name: (kind if convert else Annotated[kind, SkipValidation], None) for name, kind in types.items()}
    return create_model("Sampling", __base__=Body, **fields)


if TYPE_CHECKING:
    _Sampling = Body
else:
    _Sampling = sampling_body(lambda name: True)


def constraint_spellings(body: Body, **fields: str) -> dict[str, str]:
    """The engine knows every constraint as structured_outputs. `fields` has the body's own field for each kind."""
    return {} if body.given("structured_outputs") else {f"structured_outputs.{k}": v for k, v in fields.items()}


class StreamOptions(Body):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None
    """With include_usage, every chunk has the usage so far."""

    ignored = ("include_obfuscation",)


class JsonSchemaFormat(Body):
    json_schema: Json | None = Field(None, alias="schema")

    ignored = ("name", "description", "strict")  # A schema is always enforced.


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchemaFormat | None = None

    def constraint(self) -> Json | None:
        if self.type != "json_schema":
            return {"json_object": True} if self.type == "json_object" else None
        if self.json_schema is None or self.json_schema.json_schema is None:
            raise RequestError("response_format.json_schema.schema is required", "response_format.json_schema.schema")
        return {"json": self.json_schema.json_schema}


class GenerationBody(_Sampling):
    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    response_format: ResponseFormat | None = None
    regex: str | None = None
    """SGLang's spelling of structured_outputs.regex."""
    ebnf: str | None = None
    """SGLang's spelling of structured_outputs.grammar."""
    guided_regex: str | None = None
    """An older spelling of structured_outputs.regex in vLLM, which olmOCR sends."""
    vllm_xargs: Json | None = None
    """With {"no_repeat_ngram_size": N}, no run of N tokens comes twice in an answer."""
    priority: int | None = None
    """Lower goes first."""
    cache_salt: str | None = None
    """Requests with different salts share no cache."""
    return_token_ids: bool | None = None

    ignored: ClassVar[tuple[str, ...]] = ("user", "request_id", "rid", "session_id", "stream_interval")
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("use_beam_search", "return_tokens_as_token_ids", "return_hidden_states"), (False,)),
        **dict.fromkeys(("truncate_prompt_tokens", "logprob_token_ids", "thinking_token_budget"), ()),
        **dict.fromkeys(("kv_transfer_params", "lora_path", "stop_regex", "custom_logit_processor"), ()),
        "no_stop_trim": (False,),
        "length_penalty": (1,),
        "spaces_between_special_tokens": (True, False),  # Our tokenizers never add any.
    }

    def sampling(self, defaults: Mapping[str, Any], **own: Any) -> SamplingParams:
        """`own` are the fields that this API spells in its own way."""
        if self.vllm_xargs is not None:
            if self.given("extra_args"):
                raise RequestError("extra_args is another name for vllm_xargs, so give only one", "extra_args")
            own["extra_args"] = checked_extra_args("vllm_xargs", self.vllm_xargs)
        return SamplingParams(**{**defaults, **self.given(*_TYPES), "structured_outputs": self.constraint(), **own})

    def spellings(self) -> dict[str, str]:
        grammar = "tools" if self.ebnf is None else "ebnf"
        regex = "regex" if self.guided_regex is None else "guided_regex"
        return constraint_spellings(self, json="response_format.json_schema.schema", regex=regex, grammar=grammar)

    def constraint(self) -> Any:
        spellings = {
            "structured_outputs": self.given("structured_outputs").get("structured_outputs"),
            "response_format": self.response_format and self.response_format.constraint(),
            "regex": None if self.regex is None else {"regex": self.regex},
            "guided_regex": None if self.guided_regex is None else {"regex": self.guided_regex},
            "ebnf": None if self.ebnf is None else {"grammar": self.ebnf},
        }
        given = [name for name, value in spellings.items() if value is not None]
        if len(given) > 1:
            raise RequestError(f"{given[0]} and {given[1]} cannot both constrain the answer", given[1])
        return spellings[given[0]] if given else None
