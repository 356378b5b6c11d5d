"""Makes flags of a dataclass's fields, with their docstrings as help, so that each is declared once."""

import ast
import dataclasses
import inspect
import itertools
import json
import typing
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

from cyclopts import Group, Parameter

from mirada.core.checks import show
from mirada.core.config.fields import plain_type, union_members
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.structured import MAX_CONSTRAINT_LENGTH

Command = TypeVar("Command", bound=Callable[..., None])
Switch = Annotated[bool, Parameter(negative=())]

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_SHORT_NAMES = {
    "tensor_parallel_size": "-tp",
    "pipeline_parallel_size": "-pp",
    "data_parallel_size": "-dp",
    "enable_expert_parallel": "-ep",
}


class _Flag(NamedTuple):
    name: str
    kind: Any
    default: Any


def with_flags(
    source: type[Any], title: str, *, without: Collection[str] = (), show_defaults: bool = True
) -> Callable[[Command], Command]:
    """The command takes them as `**flags`, and picks out those that the user gave with `given`."""

    def decorate(command: Command) -> Command:
        group = Group.create_ordered(title)
        signature = inspect.signature(command)
        texts = docstrings(source)
        texts |= {flag.name: f"Has no effect. {flag.reason}" for flag in getattr(source, "ignored_flags", ())}
        parameters = [one for one in signature.parameters.values() if one.kind is not one.VAR_KEYWORD]
        for flag in _flags_of(source):
            if flag.name not in without:
                default = f" [default: {flag.default}]" if show_defaults and flag.default is not None else ""
                parameters.append(_parameter(flag, group, texts[flag.name] + default))
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def given(source: type[Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags of that dataclass that the user gave, as keywords."""
    keywords = {}
    for flag in _flags_of(source):
        value = flags.get(flag.name)
        if value is not None:
            keywords[flag.name] = _from_json(flag.name, value) if typing.get_origin(flag.kind) is dict else value
    return keywords


def check_settings(flags: Mapping[str, Any]) -> Settings:
    """Checks them as the engine will, but without the wait for it."""
    return Settings.from_keywords(given(Settings, flags))


def schema_from(text_or_path: str) -> dict[str, Any]:
    """The value of --schema: a JSON schema, or the path of a file that holds one."""
    text: str | bytes = text_or_path
    if not text_or_path.lstrip().startswith(("{", "[")):
        most = 16 * MAX_CONSTRAINT_LENGTH  # A file may be indented, and in UTF-16.
        try:
            with Path(text_or_path).expanduser().open("rb") as file:
                text = file.read(most + 1)
        except (OSError, ValueError, RuntimeError) as error:
            cause = getattr(error, "strerror", None) or error
            raise SettingError(f"--schema {show(text_or_path)} is neither JSON nor a readable file: {cause}") from None
        if len(text) > most:
            raise SettingError(f"--schema {show(text_or_path)} has more than {most} bytes")
    schema = _from_json("schema", text)
    if not isinstance(schema, dict):
        raise SettingError(f"--schema must be a JSON object, not {show(schema)}")
    return schema


def as_arguments(flags: Mapping[str, Any]) -> list[str]:
    """The command line that would give these `flags`."""
    arguments = []
    for name, value in flags.items():
        if value is not None:
            values = value if isinstance(value, list) else [value]
            arguments += [f"{flag_spelling(name)}={one}" for one in values]
    return arguments


def _flags_of(source: type[Any]) -> list[_Flag]:
    flags = []
    for field in dataclasses.fields(source):
        # A flag has one type, so of a union such as `str | list[str]` it takes the last and most general member.
        kind = union_members(plain_type(field.type))[-1]
        flags.append(_Flag(field.name, kind, field.default))
    return flags + [_Flag(flag.name, flag.kind, flag.default) for flag in getattr(source, "ignored_flags", ())]


def _parameter(flag: _Flag, group: Group, text: str) -> inspect.Parameter:
    kind: Any = flag.kind
    if typing.get_origin(kind) is dict:
        kind = str
        text += " As JSON."
    elif typing.get_origin(kind) is list:
        text += " Repeat the flag for more."
    options = Parameter(
        name=flag_spelling(flag.name), alias=_SHORT_NAMES.get(flag.name), help=text, group=group, negative_iterable=()
    )
    annotation = Annotated[kind | None, options]
    return inspect.Parameter(flag.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def flag_spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_json(name: str, text: str | bytes) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{flag_spelling(name)} is not valid JSON: {error}") from None


def docstrings(source: type[Any]) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    module = ast.parse(inspect.getsource(inspect.getmodule(source) or source))
    body = next(node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == source.__name__)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
