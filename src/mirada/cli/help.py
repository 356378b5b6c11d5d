"""`--help` as plain text. cyclopts' own takes as long again to import and to lay out."""

import inspect
import shutil
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from cyclopts import App, Argument

import mirada

_EXAMPLES = (
    'mirada ask "What is in this picture?" photo.jpg',
    'mirada ask "What is the total?" invoice.pdf --pages 1',
    'mirada batch photos/ --prompt "Describe it." --output captions.jsonl',
    "mirada serve HuggingFaceTB/SmolVLM-256M-Instruct",
)
_COLUMN = 30
_LEAST_WIDTH = 60


def overview(commands: Iterable[Callable[..., Any]]) -> str:
    rows = [_row(command.__name__, _description(command)[0], column=14) for command in commands]
    head = ["Usage: mirada COMMAND [ARGUMENTS]", "", str(mirada.__doc__), "", "Commands:", *rows]
    tail = _wrapped("mirada COMMAND --help lists a command's flags, and mirada --version gives the version.")
    return "\n".join([*head, "", "Examples:", *(f"  {example}" for example in _EXAMPLES), "", tail])


def help_for(command: Callable[..., Any]) -> str:
    shown = [one for one in App(default_command=command).assemble_argument_collection(parse_docstring=True) if one.show]
    places = [_names(argument) for argument in shown if argument.is_positional_only() or argument.is_var_positional()]
    lines = [" ".join(["Usage: mirada", command.__name__, *places, "[FLAGS]"]), ""]
    lines += (line if " mirada " in f" {line}" else _wrapped(line) for line in _description(command))
    groups: dict[str, list[Argument]] = {}
    for argument in shown:
        title = next(iter(argument.parameter.group or ()))  # type: ignore[arg-type]
        groups.setdefault(title if isinstance(title, str) else title.name, []).append(argument)
    for title, arguments in groups.items():
        lines += ["", f"{title}:", *(_row(_names(one), " ".join(_facts(one))) for one in arguments)]
    return "\n".join(lines)


def _description(command: Callable[..., Any]) -> list[str]:
    return (inspect.getdoc(command) or "").partition("\nParameters\n")[0].strip().splitlines()


def _names(argument: Argument) -> str:
    if argument.is_var_positional():
        return f"[{argument.name} ...]"
    return ", ".join(name for name in argument.names if name not in argument.negatives)


def _facts(argument: Argument) -> Iterator[str]:
    yield " ".join((argument.parameter.help or "").split())
    if choices := argument.get_choices():
        yield f"[choices: {', '.join(choices)}]"
    default = argument.field_info.default
    if default is not argument.field_info.empty and default is not None and default is not False:
        yield f"[default: {default}]"
    if argument.negatives and (default is True or "[default: True]" in (argument.parameter.help or "")):
        yield f"[off: {argument.negatives[0]}]"


def _row(name: str, text: str, column: int = _COLUMN) -> str:
    start = f"  {name} ".ljust(column)
    if len(start) == column:
        return _wrapped(text, start, column)
    return f"  {name}\n" + _wrapped(text, " " * column, column)


def _wrapped(text: str, start: str = "", indent: int = 0) -> str:
    width = max(_LEAST_WIDTH, shutil.get_terminal_size().columns - 1)
    lines = textwrap.wrap(text, width - indent, break_on_hyphens=False, break_long_words=False)
    return start + ("\n" + " " * indent).join(lines)
