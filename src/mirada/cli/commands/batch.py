"""`mirada batch`"""

import os
from typing import Annotated, Any

from cyclopts import Parameter

from mirada.cli.flags import DEFAULT_MODEL, Switch, check_settings, given, schema_from, with_flags
from mirada.core.checks import check_setting as check
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.core.sampling import SamplingParams


@with_flags(Settings, "Engine settings", without=("seed",))
@with_flags(SamplingParams, "Sampling", without=("n", "logprobs", "prompt_logprobs"), show_defaults=False)
def batch(
    input: str,
    /,
    *more: str,
    output: str | None = None,
    prompt: str | None = None,
    model: str | None = None,
    lora: str | None = None,
    system: str | None = None,
    schema: str | None = None,
    captions: Switch = False,
    overwrite_captions: Switch = False,
    per_page: Switch = False,
    pages: str | None = None,
    dpi: int | None = None,
    language: str | None = None,
    translate: Switch = False,
    file_column: Annotated[list[str] | None, Parameter(negative_iterable=())] = None,
    encoding: str | None = None,
    base_url: str | None = None,
    api_key: str | None = None,
    concurrency: int | None = None,
    dry_run: Switch = False,
    retry_failed: Switch = False,
    force: Switch = False,
    **flags: Any,
) -> None:
    """Ask about many files, and write a row for each. Run it again to go on where it stopped.

    Example: mirada batch photos --prompt "What is in this picture?" --output answers.jsonl
    Example: mirada batch products.csv --prompt "Is this a {colour} {kind}?" --output answers.csv
    Example: mirada batch "scans/**/*.pdf" --per-page --prompt "Read this page." --dry-run

    An answer runs until it ends or loops, and takes the likeliest tokens, unless the sampling flags say otherwise.

    Parameters
    ----------
    input
        A folder, a glob, a manifest (.csv or .jsonl), or requests in OpenAI's batch format.
    more
        More files, folders or globs.
    output
        A .jsonl or .csv file.
    prompt
        What to ask. With a manifest, {name} stands for that column, and the default is the column prompt.
    model
        A hub name or a folder. By default SmolVLM-256M-Instruct, or the first that --base-url lists.
    lora
        A LoRA adapter to answer with, as a hub name or a folder.
    system
        A system message.
    schema
        A JSON schema, or a file with one. An answer that does not fit it fails its row.
    captions
        Write each answer to a .txt file beside its input. One that is there already is kept.
    overwrite_captions
        As --captions, but replace those that were there before this job.
    per_page
        A row for each page of a document, instead of one for the whole.
    pages
        The pages of each document, as in 2-5,7.
    dpi
        The resolution at which a PDF is drawn.
    language
        For a speech-to-text model: the language that is spoken. By default it is detected.
    translate
        For a speech-to-text model: write the text in English.
    file_column
        The manifest's column that names files. By default file, path, url, image, video, audio or the like.
    encoding
        Of a manifest that is not UTF-8 and has no byte-order mark, such as cp1252.
    base_url
        Send the work to this server, instead of loading the model.
    api_key
        For --base-url. By default, the environment variable MIRADA_API_KEY.
    concurrency
        Most items under way at once. By default 64 for a server, else twice --max-num-seqs.
    dry_run
        Write nothing, and say what the job would cost and which items would fail.
    retry_failed
        Ask again for the rows that have an error, or were cut at a limit that this job does not have.
    force
        Resume although the prompt, the model or the input has changed.
    """
    import asyncio

    from mirada.batch.inputs.select import open_input
    from mirada.batch.models.select import ModelChoice
    from mirada.batch.records import Task
    from mirada.checkpoint.adapters.files import settings_for
    from mirada.cli.commands import batch_run
    from mirada.media.document.item import MAX_DPI, page_ranges

    settings = check_settings(flags)
    sampling = given(SamplingParams, flags)
    shape = None if schema is None else schema_from(schema)
    SamplingParams(max_tokens=None).clone(**sampling)  # This refuses a bad value before the wait for the model.
    if shape is not None and "structured_outputs" in sampling:
        raise SettingError("--schema and --structured-outputs cannot both shape the answer")
    if concurrency is not None:
        check.integer("--concurrency", concurrency, 1, 4096)
    if dpi is not None:
        check.integer("--dpi", dpi, 1, MAX_DPI)
    if pages is not None:
        page_ranges(pages)
    if not (output or captions or overwrite_captions or dry_run):
        raise SettingError("say where the answers go: --output FILE.jsonl, --output FILE.csv or --captions")

    options: dict[str, Any] = {"sampling": sampling or None, "per_page": per_page or None, "pages": pages, "dpi": dpi}
    options["translate"] = translate or None
    task = Task(prompt=prompt, system=system, schema=shape, language=language, lora=lora, **options)
    items = open_input([input, *more], task, file_column or (), encoding, settings.limits)
    name = model or ("" if base_url else items.model or DEFAULT_MODEL)
    engine_settings = given(Settings, flags)
    if lora is not None:
        if base_url or items.is_requests:
            raise SettingError("--lora is for files and a local model; with --base-url, name the adapter as the model")
        engine_settings = settings_for(lora) | engine_settings
    choice = ModelChoice(name, engine_settings, base_url, api_key or os.environ.get("MIRADA_API_KEY"), concurrency)
    if dry_run:
        asyncio.run(batch_run.plan(items, task, choice, settings))
    else:
        run_options = batch_run.RunOptions(
            output, captions or overwrite_captions, overwrite_captions, retry_failed, force
        )
        asyncio.run(batch_run.run(items, task, choice, run_options))
