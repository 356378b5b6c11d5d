"""`mirada convert`"""

import os
from typing import Any

from mirada.cli.flags import Switch, check_settings, given, with_flags
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.utils.extras import require_extra
from mirada.tasks.documents.records import DocumentFormat

DEFAULT_MODEL = "ibm-granite/granite-docling-258M"


@with_flags(Settings, "Engine settings", without=("seed",))
def convert(
    input: str,
    /,
    *more: str,
    output: str | None = None,
    format: DocumentFormat | None = None,
    pages: str | None = None,
    model: str = DEFAULT_MODEL,
    dpi: int | None = None,
    prompt: str | None = None,
    max_tokens: int | None = None,
    overwrite: Switch = False,
    force: Switch = False,
    **flags: Any,
) -> None:
    """Turn PDFs and scans into Markdown, HTML or JSON. Run it again to go on where it stopped.

    Example: mirada convert report.pdf > report.md
    Example: mirada convert scans --output text --format html

    A page that loops, is cut or fails is marked in the output and named on stderr, and the exit status is 1.

    Parameters
    ----------
    input
        A PDF, a picture, a TIFF of several pages, a folder or a glob. Without --output, it may be a URL.
    more
        More files, folders or globs.
    output
        A folder, or for one document a file such as report.md. By default, one document goes to stdout.
    format
        By default the one that --output ends in, or else markdown.
    pages
        The pages of each document, as in 2-5,7.
    model
        A hub name or a folder.
    dpi
        The resolution at which a PDF is drawn, 150 by default.
    prompt
        What the model is asked about each page. By default, what its family was trained on.
    max_tokens
        Most tokens for a page. By default it runs until it ends or loops.
    overwrite
        Replace files that this job did not write, or that were edited since. If the model or its settings have
        changed, start anew.
    force
        Resume although the model or its settings have changed, and keep what is done.
    """
    require_extra("documents", "mirada convert")
    import asyncio

    from mirada.batch.models.select import ModelChoice
    from mirada.cli.commands import convert_run
    from mirada.cli.commands.file_job import Destination
    from mirada.media.document.item import page_ranges
    from mirada.tasks.documents.converter import ConversionOptions
    from mirada.tasks.documents.formats import WRITERS

    limits = check_settings(flags).limits
    if pages is not None:
        page_ranges(pages)
    options = ConversionOptions(prompt=prompt, dpi=dpi, max_tokens=max_tokens)
    by_suffix = {suffix: name for name, writer in WRITERS.items() for suffix in writer.suffixes}
    destination = None if output is None else Destination.of(output, format, by_suffix)
    writer = WRITERS[format or (destination and destination.format) or "markdown"]
    order = convert_run.ConversionOrder(ModelChoice(model, given(Settings, flags)), options, limits, writer, pages)
    if destination:
        job = convert_run.DocumentsJob(order)
        asyncio.run(job.run(job.open_input([input, *more]), destination, overwrite, force))
    elif more or os.path.isdir(input):  # noqa: PTH112
        raise SettingError("say where the documents go: --output FOLDER")
    else:
        convert_run.to_stdout(input, order)
