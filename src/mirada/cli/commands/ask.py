"""`mirada ask`"""

import json as json_format
import random
import sys
import time
from typing import TYPE_CHECKING, Any

from mirada.checkpoint.adapters.files import settings_for
from mirada.cli.flags import DEFAULT_MODEL, Switch, check_settings, given, schema_from, with_flags
from mirada.cli.question import Question, read_question
from mirada.cli.terminal import harmless, note, progress
from mirada.core.adapters import LoRARequest
from mirada.core.answer_length import find_cut, with_length
from mirada.core.config.settings import Settings
from mirada.core.errors import MiradaError, SettingError
from mirada.core.sampling import SamplingParams, asks_for_sampling
from mirada.media.fetch.urls import show_source

if TYPE_CHECKING:
    from mirada.core.outputs import RequestOutput
    from mirada.engine.defaults import GenerationDefaults
    from mirada.tasks.async_engine import AsyncEngine, OutputStream

_REQUEST_ID = "ask"
_POLL_SECONDS = 0.1


@with_flags(Settings, "Engine settings", without=("seed",))
@with_flags(SamplingParams, "Sampling", without=("n", "logprobs", "prompt_logprobs"), show_defaults=False)
def ask(
    question: str,
    /,
    *files: str,
    model: str = DEFAULT_MODEL,
    lora: str | None = None,
    system: str | None = None,
    pages: str | None = None,
    dpi: float | None = None,
    schema: str | None = None,
    json: Switch = False,
    timings: Switch = False,
    **flags: Any,
) -> None:
    """Answer one question, about pictures, documents, videos and recordings or without them.

    Examples:
      mirada ask "What is in this picture?" photo.jpg
      mirada ask "Read the invoice." invoice.pdf --pages 1 --schema invoice.json
      cat notes.txt | mirada ask "Summarise this."
      cat photo.jpg | mirada ask "What is this?" - --json

    The answer goes to stdout and runs until it ends or loops, unless --max-tokens sets a limit. It takes the likeliest tokens, unless the checkpoint asks for sampling, or you do with --temperature, --top-p, --top-k, --min-p or --seed.

    Parameters
    ----------
    question
        What to ask, or - to read that from stdin.
    files
        Pictures, documents, videos and recordings, as paths or URLs. - is stdin, which may hold text too.
    model
        A hub name or a folder.
    lora
        A LoRA adapter to answer with, as a hub name or a folder.
    system
        A system message.
    pages
        Which pages of each document, as in 2-5,7. By default, all.
    dpi
        The resolution at which a PDF is drawn. By default, 150.
    schema
        A JSON schema, or a file with one, that the answer must follow.
    json
        Print one line of JSON: the answer with its usage, warnings, media and timings.
    timings
        Say on stderr where the time went.
    """  # noqa: E501 (the help keeps line breaks)
    import asyncio

    settings = given(Settings, flags)
    sampling = given(SamplingParams, flags)
    adapter = None
    if lora is not None:
        settings = settings_for(lora) | settings
        adapter = LoRARequest(lora, 1, lora)
    # All that can be refused without the model is refused before the wait for it.
    if schema is not None:
        if "structured_outputs" in sampling:
            raise SettingError("--schema and --structured-outputs cannot go together")
        sampling["structured_outputs"] = {"json": schema_from(schema)}
    checked = check_settings(flags)
    SamplingParams(**with_length(sampling))
    asked = read_question(question, files, system, checked.limits, {"pages": pages, "dpi": dpi})

    started = time.perf_counter()
    from mirada.engine.engine import Engine
    from mirada.tasks.async_engine import AsyncEngine

    with Engine(model, **settings) as engine:
        note(f"Loaded in {time.perf_counter() - started:.1f} s.")
        params = _with_defaults(engine.defaults, sampling)
        output = asyncio.run(_answer(AsyncEngine(engine), asked, adapter, params, sampling, json))
    if timings:
        for name, seconds in output.timings.items():
            note(f"{name:<24}{seconds:>9}" if name.startswith("num_") else f"{name:<24}{seconds:>9.3f} s")
    answer = output.outputs[0]
    if answer.finish_reason == "error":
        raise MiradaError(f"the answer was broken off: {answer.stop_reason}")
    if schema is not None and (answer.finish_reason != "stop" or isinstance(answer.stop_reason, str)):
        raise MiradaError("the answer was cut before its JSON was complete")


def _with_defaults(defaults: "GenerationDefaults", sampling: dict[str, Any]) -> SamplingParams:
    samples = defaults.do_sample or asks_for_sampling(sampling)
    greedy = {} if samples else {"temperature": 0}
    params = defaults.sampling_params().clone(**with_length(sampling), **greedy)
    # The engine's own seed is fixed, and would give every run the same answer.
    return params.clone(seed=random.getrandbits(63)) if params.seed is None else params


async def _answer(
    engine: "AsyncEngine",
    asked: Question,
    adapter: LoRARequest | None,
    params: SamplingParams,
    sampling: dict[str, Any],
    as_json: bool,
) -> "RequestOutput":
    """`sampling` has the fields of `params` that the user gave."""
    from mirada.prompt.inputs import Chat

    started = time.perf_counter()
    outputs = engine.generate(Chat(messages=asked.messages, lora_request=adapter), params, _REQUEST_ID)
    output = await _first(engine, outputs)
    first = time.perf_counter()
    early_tokens = len(output.outputs[0].token_ids)
    warnings = _media_warnings(asked, output)
    for warning in warnings:
        note(f"Warning: {warning}")
    if as_json:
        while not output.finished:
            output = await anext(outputs)
    else:
        output = await _write(output, outputs)

    tokens = len(output.outputs[0].token_ids)
    if cut := find_cut(output.outputs[0].finish_reason, tokens, sampling):
        warnings.append(cut.message)
        note(f"Warning: {cut.message}.")
    if as_json:
        print(json_format.dumps(_record(output, [*asked.warnings, *warnings])), flush=True)
    rate = ""
    if tokens > early_tokens:
        rate = f" at {(tokens - early_tokens) / (time.perf_counter() - first):.0f} tokens/s"
    note(f"Prompt: {len(output.prompt_token_ids)} tokens in {first - started:.2f} s. Answer: {tokens} tokens{rate}.")
    return output


def _media_warnings(asked: Question, output: "RequestOutput") -> list[str]:
    """Each names its file, and is given once, however many pages of a document have it."""
    warnings = []
    for (file, _), item in zip(asked.files, output.media, strict=True):
        warnings += [f"{show_source(file)}: {warning}" for warning in item["warnings"]]
    return list(dict.fromkeys(warnings))


async def _first(engine: "AsyncEngine", outputs: "OutputStream") -> "RequestOutput":
    """Shows the encoder's progress until there is an output."""
    import asyncio

    first = asyncio.ensure_future(anext(outputs))
    with progress("units") as show:
        while not first.done():
            if request := engine.submitted(_REQUEST_ID):
                encoded, units = request.encoder_progress()
                show("Encoding" if encoded < units else "Reading the prompt", encoded, units)
            else:
                show("Preparing", 0, None)
            await asyncio.wait([first], timeout=_POLL_SECONDS)
    return first.result()


def _record(output: "RequestOutput", warnings: list[str]) -> dict[str, Any]:
    answer = output.outputs[0]
    prompt = len(output.prompt_token_ids)
    tokens = len(answer.token_ids)
    return {
        "text": answer.text.removeprefix(" "),
        "finish_reason": answer.finish_reason,
        "usage": {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens},
        "warnings": warnings,
        "media": output.media,
        "timings": output.timings,
    }


async def _write(output: "RequestOutput", rest: "OutputStream") -> "RequestOutput":
    """Writes the answer as it grows, and gives the last output."""
    clean = harmless if sys.stdout.isatty() else str
    written = ""
    try:
        while True:
            text = output.outputs[0].text.removeprefix(" ")
            print(clean(text[len(written) :]), end="", flush=True)
            written = text
            if output.finished:
                return output
            output = await anext(rest)
    finally:
        if not written.endswith("\n"):
            print(flush=True)
