"""`mirada ask`"""

import random
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mirada.cli.flags import DEFAULT_MODEL, check_settings, given, with_flags
from mirada.cli.question import messages_for
from mirada.cli.terminal import harmless, note
from mirada.core.checks import show
from mirada.core.sampling import SamplingParams
from mirada.core.settings import Settings

if TYPE_CHECKING:
    from mirada.core.outputs import RequestOutput
    from mirada.engine.async_llm import AsyncLLM, Stream

DEFAULT_MAX_TOKENS = 1024
_ASKS_FOR_SAMPLING = {"temperature", "top_p", "top_k", "min_p", "seed"}


@with_flags(Settings, "Engine settings", without=("seed",))
@with_flags(SamplingParams, "Sampling", without=("n", "logprobs", "prompt_logprobs"), show_defaults=False)
def ask(question: str, /, *files: str, model: str = DEFAULT_MODEL, system: str | None = None, **flags: Any) -> None:
    """Answer one question, about pictures, videos and recordings or without them.

    Example: mirada ask "What is in this picture?" photo.jpg

    The answer goes to stdout and has at most 1024 tokens, unless --max-tokens says otherwise. It takes the likeliest tokens, unless the checkpoint asks for sampling, or you do with --temperature, --top-p, --top-k, --min-p or --seed.

    Parameters
    ----------
    question
        What to ask.
    files
        Pictures, videos and recordings, as paths or URLs.
    model
        A hub name or a folder.
    system
        A system message.
    """  # noqa: E501 (the help keeps line breaks)
    import asyncio

    settings, sampling = given(Settings, flags), given(SamplingParams, flags)
    sampling.setdefault("max_tokens", max(DEFAULT_MAX_TOKENS, sampling.get("min_tokens", 0)))
    # All that can be refused without the model is refused before the wait for it.
    checked = check_settings(flags)
    SamplingParams(**sampling)
    messages = messages_for(question, files, system, checked)

    started = time.perf_counter()
    from mirada.engine.async_llm import AsyncLLM

    with AsyncLLM(model, **settings) as engine:
        note(f"Loaded in {time.perf_counter() - started:.1f} s. Reading the {'files' if files else 'question'}...")
        params = _with_defaults(engine, sampling)
        asyncio.run(_answer(engine.chat(messages, params), params, files))


def _with_defaults(engine: "AsyncLLM", sampling: dict[str, Any]) -> SamplingParams:
    samples = engine._defaults.samples or not _ASKS_FOR_SAMPLING.isdisjoint(sampling)
    params = engine.get_default_sampling_params().clone(**(sampling if samples else {**sampling, "temperature": 0}))
    # The engine's own seed is fixed, and would give every run the same answer.
    return params.clone(seed=random.getrandbits(63)) if params.seed is None else params


async def _answer(outputs: "Stream", params: SamplingParams, files: Sequence[str]) -> None:
    started = time.perf_counter()
    output = await anext(outputs)
    first, early_tokens = time.perf_counter(), len(output.outputs[0].token_ids)
    for file, report in zip(files, output.media, strict=True):
        for warning in report["warnings"]:
            note(f"Warning: {show(file)}: {warning}")
    output = await _write(output, outputs)

    tokens = len(output.outputs[0].token_ids)
    if output.outputs[0].finish_reason == "length":
        cause = "--max-tokens allows more" if tokens == params.max_tokens else "the context or the KV cache is full"
        note(f"The answer was cut at {tokens} tokens: {cause}.")
    rate = f" at {(tokens - early_tokens) / (time.perf_counter() - first):.0f} tokens/s" * (tokens > early_tokens)
    note(f"Prompt: {len(output.prompt_token_ids)} tokens in {first - started:.2f} s. Answer: {tokens} tokens{rate}.")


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
