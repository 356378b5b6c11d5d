"""Makes flags of a dataclass's fields, with their docstrings as help, so that each is declared once."""

import ast
import dataclasses
import inspect
import itertools
import json
import types
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter

from mirada.core.checks import show
from mirada.core.errors import SettingError
from mirada.core.settings import Settings
from mirada.core.structured import MAX_CONSTRAINT_LENGTH

Command = TypeVar("Command", bound=Callable[..., None])
Switch = Annotated[bool, Parameter(negative=())]

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SHORT = {  # vLLM's
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
}


def with_flags(
    source: type[Any], title: str, *, without: Collection[str] = (), show_defaults: bool = True
) -> Callable[[Command], Command]:
    """The command takes them as `**flags`, and picks out those that the user gave with `given`."""

    def decorate(command: Command) -> Command:
        group, signature, texts = Group.create_ordered(title), inspect.signature(command), docstrings(source)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for field in dataclasses.fields(source):
            if field.name not in without:
                default = f" [default: {field.default}]" if show_defaults and field.default is not None else ""
                parameters.append(_flag(field, group, texts[field.name] + default))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(source: type[Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    return {
        field.name: _from_json(field.name, value) if typing.get_origin(_kind(field)) is dict else value
        for field in dataclasses.fields(source)
        if (value := flags.get(field.name)) is not None
    }


def check_settings(flags: Mapping[str, Any]) -> Settings:
    """As the engine will, but without the wait for it."""
    return Settings.from_keywords(given(Settings, flags))


def schema_from(text_or_path: str) -> dict[str, Any]:
    """The value of --schema: a JSON schema, or the path of a file that holds one."""
    text: str | bytes = text_or_path
    if not text_or_path.lstrip().startswith(("{", "[")):
        most = 16 * MAX_CONSTRAINT_LENGTH  # a file may be indented, and in UTF-16
        try:
            with Path(text_or_path).expanduser().open("rb") as file:
                text = file.read(most + 1)
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SettingError(f"--schema {show(text_or_path)} is neither JSON nor a readable file: {cause}") from None
        if len(text) > most:
            raise SettingError(f"--schema {show(text_or_path)} has more than {most} bytes")
    if not isinstance(schema := _from_json("schema", text), dict):
        raise SettingError(f"--schema must be a JSON object, not {show(schema)}")
    return schema


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The command line that would give these `flags`."""
    repeated = {name: value if isinstance(value, list) else [value] for name, value in flags.items()}
    return [f"{_spelling(name)}={value}" for name, values in repeated.items() for value in values if value is not None]


def _kind(field: dataclasses.Field[Any]) -> Any:
    union = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else (field.type,)
    return [option for option in union if option is not types.NoneType][-1]  # of `str | list[str]`, the list


def _flag(field: dataclasses.Field[Any], group: Group, text: str) -> inspect.Parameter:
    kind = _kind(field)
    if typing.get_origin(kind) is dict:
        kind, text = str, f"{text} As JSON."
    elif typing.get_origin(kind) is list:
        text += " Repeat the flag for more."
    flag = Parameter(
        name=_spelling(field.name), alias=_SHORT.get(field.name), help=text, group=group, negative_iterable=()
    )
    return _parameter(field.name, kind, flag)


def _parameter(name: str, kind: Any, flag: Parameter) -> inspect.Parameter:
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{_spelling(name)} is not valid JSON: {error}") from None


def docstrings(source: type[Any]) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    module = ast.parse(inspect.getsource(inspect.getmodule(source) or source))
    body = next(node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == source.__name__)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
