"""Lists what is public. `python -m tests.surface` adds what is new to the pin, and never takes anything out."""

import dataclasses
import functools
import importlib
import inspect
import re
import textwrap
import typing
from pathlib import Path
from unittest.mock import MagicMock

from cyclopts import App

import mirada
from mirada.batch import records
from mirada.batch.output import tables
from mirada.cli.main import COMMANDS
from mirada.core import expert_record
from mirada.core.config import limits, scale, settings, speculation
from mirada.core.outputs import FinishReason
from mirada.core.timings import Timings
from mirada.engine import metrics
from mirada.families import registry
from mirada.output.replies.format import THINKING_FORMATS, TOOL_FORMATS
from mirada.prompt.media import disk
from mirada.server.app import ROUTES
from mirada.server.exporter import Exporter
from mirada.server.openapi import describe
from mirada.server.settings import ServerSettings
from mirada.tasks.transcription.records import TranscriptionOptions

PIN = Path(__file__).parent / "recorded" / "surface.txt"
_PRIVATE = {"StructuredOutputsParams": {"kind"}}


def surface() -> dict[str, set[str]]:
    """Each subject's words. A word has no space in it."""
    parts = (*_python(), *_settings(), *_commands(), *_http(), *_stored())
    return {subject: {str(word).replace(" ", "") for word in words} for subject, words in parts}


def pinned() -> dict[str, set[str]]:
    blocks = (block.partition("\n") for block in PIN.read_text().strip().split("\n\n"))
    return {subject: set(words.split()) for subject, _, words in blocks if subject}


def beyond(these, those) -> list[str]:
    found = [f"{subject}: {word}" for subject, words in these.items() for word in words - those.get(subject, set())]
    return sorted([*found, *these.keys() - those.keys()])


@functools.cache
def flags_of(command) -> list[str]:
    return [name for argument in _arguments(command) for name in argument.names if name.startswith("-")]


def _python():
    yield "mirada", mirada.__all__
    results = (metrics.Counter, metrics.Gauge, metrics.Histogram)  # of get_metrics
    for kind in (*(getattr(mirada, name) for name in mirada.__all__), *results):
        name = kind.__name__
        if issubclass(kind, Exception):
            yield f"class {name}", [base.__name__ for base in kind.__mro__[1:-3]]
            continue
        members = {key for key in dir(kind) if not key.startswith("_") or key.endswith(("enter__", "exit__"))}
        members -= _PRIVATE.get(name, set())
        fields = {field.name for field in dataclasses.fields(kind)} if dataclasses.is_dataclass(kind) else set()
        yield f"class {name}", members | fields
        if not name.endswith(("Output", "Logprob", "Segment", "Transcription")) and kind not in results:
            yield f"{name}()", _parameters(kind)
        for key in members - fields:
            if callable(method := getattr(kind, key)) and not key.startswith("_"):
                yield "async " * inspect.iscoroutinefunction(method) + f"{name}.{key}()", _parameters(method)
    yield "finish reasons", typing.get_args(FinishReason)
    yield "timings", Timings().report()
    yield "metrics", [metrics.PREFIX + name for name in metrics.DESCRIPTIONS]
    yield "entry-point groups", [registry.ENTRY_POINTS]


def _parameters(function):
    """With its place, if it can be given by that, and its default."""
    for place, one in enumerate(one for one in inspect.signature(function).parameters.values() if one.name != "self"):
        start = {one.KEYWORD_ONLY: "", one.VAR_KEYWORD: "**", one.VAR_POSITIONAL: "*"}.get(one.kind, f"{place}:")
        yield start + one.name + f"={one.default!r}" * (one.default is not one.empty)


def _settings():
    for subject, kind in {"settings": settings.Settings, "server settings": ServerSettings}.items():
        yield subject, [*_parameters(kind), *(f"{flag.name}={flag.default!r}" for flag in kind.ignored_flags)]
    yield "transcription options", _parameters(TranscriptionOptions)
    yield "keys of media_limits", limits.KEYS
    for name, kind in {"speculative_config": speculation.Speculation, "eplb_config": scale.Balancing}.items():
        yield f"keys of {name}", [field.name for field in dataclasses.fields(kind) if field.name != "unread"]
    yield "values of dtype", typing.get_args(settings.Dtype)
    yield "values of load_format", typing.get_args(settings.LoadFormat)
    yield "values of distributed_executor_backend", typing.get_args(scale.ExecutorBackend)
    yield "values of all2all_backend", typing.get_args(scale.All2AllBackend)
    yield "values of tool_call_parser", TOOL_FORMATS
    yield "values of reasoning_parser", THINKING_FORMATS


def _arguments(command):
    function = getattr(importlib.import_module(f"mirada.cli.commands.{command}"), command)
    return App(default_command=function).assemble_argument_collection()


def _commands():
    for command in COMMANDS:
        arguments = _arguments(command)
        places = [one.name for one in arguments if one.is_positional_only() or one.is_var_positional()]
        choices = [f"{one.name}={choice}" for one in arguments for choice in one.get_choices() or ()]
        yield f"mirada {command}", [*(f"{n}:{name}" for n, name in enumerate(places)), *flags_of(command), *choices]


def _http():
    description = describe(ROUTES)
    schemas = description["components"]["schemas"]
    for path, methods in description["paths"].items():
        for method, operation in methods.items() if not path.startswith("/playground/") else ():
            sides = {"takes": operation.get("requestBody", {}), "gives": operation["responses"]["200"]}
            for verb, side in sides.items():
                roots = [kind["schema"] for kind in side.get("content", {}).values()]
                yield f"{method.upper()} {path} {verb}", [word for root in roots for word in _fields(root, schemas)]
    idle = MagicMock(server=ServerSettings(), names=["model"], engine=MagicMock(get_metrics=list))
    names = re.findall(r"^# TYPE (\S+)", Exporter(idle, MagicMock()).text().decode(), re.MULTILINE)
    yield "metrics of the server", [name for name in names if not name.startswith("process_")]


def _fields(schema, schemas, path="", within=()):
    """The dotted path of each field, and the words that it may hold."""
    if not isinstance(schema, dict) or (reference := schema.get("$ref")) in within:
        return
    if reference:
        yield from _fields(schemas[reference.rpartition("/")[2]], schemas, path, (*within, reference))
    values = schema.get("enum", [schema.get("const")])
    yield from (f"{path}={value}" for value in values if value and isinstance(value, str))
    for name, inner in schema.get("properties", {}).items():
        yield (longer := f"{path}.{name}".removeprefix("."))
        yield from _fields(inner, schemas, longer, within)
    for inner in (*schema.get("anyOf", ()), *schema.get("oneOf", ()), schema.get("items"), schema.get("contentSchema")):
        yield from _fields(inner, schemas, path, within)


def _stored():
    yield "versions of the disk cache", [disk.VERSION]
    yield "versions of a batch job", [records.VERSION]
    yield "versions of an expert record", [expert_record.VERSION]
    yield "columns of a batch row", [f"{place}:{name}" for place, name in enumerate(tables.FIELDS)]


def _block(subject, words):
    lines = textwrap.wrap(" ".join(sorted(words)), 116, break_long_words=False, break_on_hyphens=False)
    return "\n    ".join([subject, *lines])


if __name__ == "__main__":
    old, new = pinned(), surface()
    blocks = (_block(name, old.get(name, set()) | new.get(name, set())) for name in sorted(old | new))
    PIN.write_text("\n\n".join(blocks) + "\n")
