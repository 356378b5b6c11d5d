"""`mirada plan`"""

import json as json_format
import os
from collections.abc import Iterator
from typing import Any

from mirada.cli.flags import DEFAULT_MODEL, Switch, check_settings, with_flags
from mirada.cli.question import Question, read_question
from mirada.cli.terminal import harmless
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError

_SHOWN_TIMES = 12


@with_flags(Settings, "Engine settings")
def plan(
    question: str,
    /,
    *files: str,
    model: str = DEFAULT_MODEL,
    system: str | None = None,
    pages: str | None = None,
    dpi: float | None = None,
    json: Switch = False,
    **flags: Any,
) -> None:
    """Say what a question would cost, without loading the weights.

    Example: mirada plan "What happens?" clip.mp4 --mm-processor-kwargs '{"max_media_tokens": 1000}'

    Parameters
    ----------
    question
        What would be asked.
    files
        Pictures, documents, videos and recordings, as paths or URLs, or - for stdin.
    model
        A hub name or a folder.
    system
        A system message.
    pages
        Which pages of each document, as in 2-5,7. By default, all.
    dpi
        The resolution at which a PDF is drawn. By default, 150.
    json
        Print the plan as JSON.
    """
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy would start a thread for each core, for nothing.
    from mirada.prompt.frontend import Frontend
    from mirada.prompt.inputs import Chat

    settings = check_settings(flags)
    asked = read_question(question, files, system, settings.limits, {"pages": pages, "dpi": dpi}, check=False)
    try:
        report = Frontend(model, settings, offline=True).prompts.plan(Chat(messages=asked.messages))
    except RequestError:
        asked.check(settings.limits)
        raise
    print(json_format.dumps(report) if json else harmless("\n".join(_lines(report, asked))))


def _lines(report: dict[str, Any], asked: Question) -> Iterator[str]:
    for (file, _), item in zip(asked.files, report["media"], strict=True):
        facts = [f"page {item['page']}" if "page" in item else item["type"]]
        if "size" in item:
            facts.append(" seen at ".join("x".join(map(str, item[name])) for name in ("source_size", "size")))
        if "duration" in item:
            facts.append(f"{item['duration']:.2f} s of sound")
        yield f"{file}: {', '.join(facts)}, {item['units']} units, {item['tokens']} tokens"
        if times := [f"{time:.2f}" for time in item.get("timestamps", ())]:
            shown = times if len(times) <= _SHOWN_TIMES else [*times[: _SHOWN_TIMES - 2], "...", times[-1]]
            yield f"  {len(times)} frames, at {', '.join(shown)} s"
        yield from (f"  Warning: {warning}" for warning in item["warnings"])
    verdict = "fits" if report["fits"] else "does not fit"
    yield f"Prompt: {report['prompt_tokens']} tokens, which {verdict} the context of {report['max_model_len']}."
