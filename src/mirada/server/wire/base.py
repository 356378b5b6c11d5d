"""What all request bodies share."""

import threading
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError

_BUILDING = threading.Lock()  # A validator is built at its first use, which older pydantic cannot do in two threads.


def _describe_rest(schema: dict[str, Any], body: type["Body"]) -> None:
    if body.alternatives:
        schema["anyOf"] = [{"required": [name]} for name in body.alternatives]
    schema["properties"] |= {name: {"description": "Ignored."} for name in body.ignored}
    for name, harmless in body.refused.items():
        schema["properties"][name] = {"description": "Not supported.", "enum": [None, *harmless]}


class Body(BaseModel):
    """A JSON object whose keys are all known. Null means absent."""

    model_config = ConfigDict(
        strict=True,
        defer_build=True,
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        json_schema_extra=_describe_rest,
    )

    is_form: ClassVar[bool] = False
    """Whether it comes as a multipart form instead."""
    alternatives: ClassVar[tuple[str, ...]] = ()
    """Optional fields of which the route needs one."""
    ignored: ClassVar[tuple[str, ...]] = ()
    """The peers' fields that cannot change an answer."""
    refused: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """The peers' fields that cannot be honoured, with the values that ask for nothing."""

    @classmethod
    def read(cls, given: dict[str, Any]) -> Self:
        with _BUILDING:
            cls.model_rebuild()
        try:
            return cls.model_validate(given)
        except ValidationError as failure:
            raise _refusal(failure.errors(), given) from None

    def given(self, *names: str) -> dict[str, Any]:
        """Those of these fields that the client gave."""
        return {name: getattr(self, name) for name in names if getattr(self, name) is not None}

    def spellings(self) -> Mapping[str, str]:
        """This body's names for the fields that the engine calls otherwise. The route's refusals use them."""
        return {}

    @model_validator(mode="before")
    @classmethod
    def _known(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        fields = present(given)
        own = [field.alias or name for name, field in cls.model_fields.items()]
        check.names("field", fields, [*own, *cls.ignored, *cls.refused])
        for name, harmless in cls.refused.items():
            if name in fields and present(fields[name]) not in harmless:
                raise RequestError(f"{name} is not supported by this server", name)
        return {name: fields[name] for name in own if name in fields}


def present(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, dict) else value


def _refusal(errors: list[ErrorDetails], given: dict[str, Any]) -> RequestError:
    """A union gives an error for each of its members. The one that got furthest into the value says most."""
    error = max(errors, key=lambda error: (len(_steps(error, given)), error["type"] == "value_error"))
    steps = _steps(error, given)
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in steps).removeprefix(".")
    cause = error.get("ctx", {}).get("error")
    if isinstance(cause, RequestError):
        field = ".".join(part for part in (path, cause.field) if part)
        return RequestError(f"{path}: {cause}" if path else str(cause), field)
    if error["type"] == "missing":
        return RequestError(f"{path} is required", path)
    wanted = dict.fromkeys(_wanted(other) for other in errors if _steps(other, given) == steps)
    return RequestError(f"{path} must be {' or '.join(wanted)}, not {show(error['input'])}", path)


def _wanted(error: ErrorDetails) -> str:
    """pydantic's message, as words that can follow "it must be"."""
    if error["type"] == "string_too_long":
        return f"a string of at most {error['ctx']['max_length']} characters"
    return error["msg"].removeprefix("Input should be ").partition(" or instance of ")[0]


def _steps(error: ErrorDetails, value: Any) -> list[int | str]:
    """The error's place, without the names of union members that pydantic puts in it."""
    steps = []
    for step in error["loc"]:
        is_key = isinstance(value, dict) and step in value
        is_index = isinstance(value, list) and isinstance(step, int)
        if is_key or is_index:
            steps.append(step)
            value = value[step]
    if error["type"] == "missing" and steps[-1:] != list(error["loc"][-1:]):
        steps.append(error["loc"][-1])
    return steps
