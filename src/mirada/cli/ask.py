"""`mirada ask`"""

import json as json_format
import random
import sys
import time
from typing import TYPE_CHECKING, Any

from mirada.cli.flags import DEFAULT_MODEL, Switch, check_settings, given, schema_from, with_flags
from mirada.cli.question import Question, read_question
from mirada.cli.terminal import harmless, note, progress
from mirada.core.answer_length import find_cut, with_length
from mirada.core.errors import MiradaError, SettingError
from mirada.core.sampling import SamplingParams
from mirada.core.settings import Settings
from mirada.media.urls import show_source

if TYPE_CHECKING:
    from mirada.core.outputs import RequestOutput
    from mirada.engine.async_llm import AsyncLLM, Stream

_ASKS_FOR_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}
_REQUEST_ID, _POLL_SECONDS = "ask", 0.1


@with_flags(Settings, "Engine settings", without=("seed",))
@with_flags(SamplingParams, "Sampling", without=("n", "logprobs", "prompt_logprobs"), show_defaults=False)
def ask(
    question: str,
    /,
    *files: str,
    model: str = DEFAULT_MODEL,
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

    settings, sampling = given(Settings, flags), given(SamplingParams, flags)
    # All that can be refused without the model is refused before the wait for it.
    if schema is not None:
        if "structured_outputs" in sampling:
            raise SettingError("--schema and --structured-outputs cannot go together")
        sampling["structured_outputs"] = {"json": schema_from(schema)}
    checked = check_settings(flags)
    SamplingParams(**with_length(sampling))
    asked = read_question(question, files, system, checked.limits, {"pages": pages, "dpi": dpi})

    started = time.perf_counter()
    from mirada.engine.async_llm import AsyncLLM

    with AsyncLLM(model, **settings) as engine:
        note(f"Loaded in {time.perf_counter() - started:.1f} s.")
        output = asyncio.run(_answer(engine, asked, sampling, json))
    if timings:
        for name, seconds in output.timings.items():
            note(f"{name:<24}{seconds:>9}" if name.startswith("num_") else f"{name:<24}{seconds:>9.3f} s")
    answer = output.outputs[0]
    if answer.finish_reason == "error":
        raise MiradaError(f"the answer was broken off: {answer.stop_reason}")
    if schema is not None and (answer.finish_reason != "stop" or isinstance(answer.stop_reason, str)):
        raise MiradaError("the answer was cut before its JSON was complete")


def _with_defaults(engine: "AsyncLLM", sampling: dict[str, Any]) -> SamplingParams:
    samples = engine._defaults.samples or not _ASKS_FOR_SAMPLING.isdisjoint(sampling)
    greedy = {} if samples else {"temperature": 0}
    params = engine.get_default_sampling_params().clone(**with_length(sampling), **greedy)
    # The engine's own seed is fixed, and would give every run the same answer.
    return params.clone(seed=random.getrandbits(63)) if params.seed is None else params


async def _answer(engine: "AsyncLLM", asked: Question, sampling: dict[str, Any], as_json: bool) -> "RequestOutput":
    started = time.perf_counter()
    outputs = engine.chat(asked.messages, _with_defaults(engine, sampling), _REQUEST_ID)
    output = await _first(engine, outputs)
    first, early_tokens = time.perf_counter(), len(output.outputs[0].token_ids)
    named = zip(asked.files, output.media, strict=True)
    warnings = list(dict.fromkeys(f"{show_source(file)}: {w}" for (file, _), item in named for w in item["warnings"]))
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
    rate = f" at {(tokens - early_tokens) / (time.perf_counter() - first):.0f} tokens/s" * (tokens > early_tokens)
    note(f"Prompt: {len(output.prompt_token_ids)} tokens in {first - started:.2f} s. Answer: {tokens} tokens{rate}.")
    return output


async def _first(engine: "AsyncLLM", outputs: "Stream") -> "RequestOutput":
    """Shows the encoder's progress until there is an output."""
    import asyncio

    first = asyncio.ensure_future(anext(outputs))
    with progress("units") as show:
        while not first.done():
            if units := engine._encoded(_REQUEST_ID):
                show("Encoding" if units[0] < units[1] else "Reading the prompt", *units)
            else:
                show("Preparing", 0, None)
            await asyncio.wait([first], timeout=_POLL_SECONDS)
    return first.result()


def _record(output: "RequestOutput", warnings: list[str]) -> dict[str, Any]:
    answer, prompt = output.outputs[0], len(output.prompt_token_ids)
    tokens = len(answer.token_ids)
    return {
        "text": answer.text.removeprefix(" "),
        "finish_reason": answer.finish_reason,
        "usage": {"prompt_tokens": prompt, "completion_tokens": tokens, "total_tokens": prompt + tokens},
        "warnings": warnings,
        "media": output.media,
        "timings": output.timings,
    }


async def _write(output: "RequestOutput", rest: "Stream") -> "RequestOutput":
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
