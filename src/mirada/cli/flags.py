"""Makes flags of a dataclass's fields, with their docstrings as help, so that each is declared once."""

import ast
import dataclasses
import functools
import inspect
import itertools
import json
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, TypeVar

from cyclopts import Group, Parameter, Token

from mirada.core.errors import SettingError

Command = TypeVar("Command", bound=Callable[..., None])

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def with_flags(
    source: type[Any], title: str, *, without: Collection[str] = (), show_defaults: bool = True
) -> Callable[[Command], Command]:
    """The command takes them as `**flags`, and picks out those that the user gave with `given`."""

    def decorate(command: Command) -> Command:
        group, signature, texts = Group.create_ordered(title), inspect.signature(command), _docstrings(source)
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
    return {field.name: flags[field.name] for field in dataclasses.fields(source) if flags.get(field.name) is not None}


def as_arguments(values: Mapping[str, Any]) -> list[str]:
    """The flags that would give these values."""
    spelled = {name: value if isinstance(value, str) else json.dumps(value) for name, value in values.items()}
    return [f"{_spelling(name)}={value}" for name, value in spelled.items()]


def _flag(field: dataclasses.Field[Any], group: Group, text: str) -> inspect.Parameter:
    union = typing.get_args(field.type) if isinstance(field.type, types.UnionType) else (field.type,)
    kind: Any = [option for option in union if option is not types.NoneType][-1]  # of `str | list[str]`, the list
    converter = None
    if typing.get_origin(kind) is dict:
        kind, text, converter = str, f"{text} As JSON.", functools.partial(_from_json, field.name)
    elif typing.get_origin(kind) is list:
        text += " Repeat the flag for more."
    flag = Parameter(name=_spelling(field.name), help=text, group=group, converter=converter, negative_iterable=())
    annotation = Annotated[kind | None, flag]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _spelling(name: str) -> str:
    return "--" + name.replace("_", "-")


def _from_json(name: str, _: object, tokens: Sequence[Token]) -> Any:
    try:
        return json.loads(tokens[0].value)
    except (ValueError, RecursionError) as error:
        raise SettingError(f"{_spelling(name)} is not valid JSON: {error}") from None


def _docstrings(source: type[Any]) -> dict[str, str]:
    """Python keeps no docstring of an attribute, so they are read from the source."""
    module = ast.parse(inspect.getsource(inspect.getmodule(source) or source))
    body = next(node.body for node in module.body if isinstance(node, ast.ClassDef) and node.name == source.__name__)
    return {
        ast.unparse(field.target): " ".join(ast.literal_eval(text.value).split())
        for field, text in itertools.pairwise(body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }
