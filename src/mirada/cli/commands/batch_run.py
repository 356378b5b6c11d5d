"""What `mirada batch` does once its flags are checked, and what it shows meanwhile."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from mirada.batch.inputs.select import for_model
from mirada.batch.job import Answerer, Job, RowCounts
from mirada.batch.models.select import ModelChoice, ModelSource, open_model
from mirada.batch.output.captions import Captions
from mirada.batch.output.file import open_output
from mirada.batch.records import Input, Item, JobError, Row, Task
from mirada.checkpoint.adapters.files import AdapterFiles
from mirada.cli.signals import before_exit
from mirada.cli.terminal import harmless, note
from mirada.core.checks import show
from mirada.core.config.settings import Settings

CAPTION_ROWS = "mirada-captions.jsonl"
SHOWN_ERRORS = 20


class RunOptions(NamedTuple):
    output: str | None
    captions: bool
    overwrite_captions: bool
    retry_failed: bool
    force: bool


async def run(job_input: Input, task: Task, choice: ModelChoice, run_options: RunOptions) -> None:
    path = Path(run_options.output).expanduser() if run_options.output else job_input.root / CAPTION_ROWS
    if job_input.is_read_from(path):
        raise JobError(f"{show(str(path))} is the input; choose another --output")
    if run_options.captions and job_input.is_requests:
        raise JobError("--captions needs files, and OpenAI's batch format has requests")
    async with open_model(choice, task, job_input) as model:
        job_input = _announced(job_input, model)
        with open_output(path, job_input.is_requests) as output:
            settings = model.recorded() | {name: value for name, value in vars(task).items() if value is not None}
            if task.lora:  # An adapter counts by its content, wherever it lies.
                settings["lora"] = AdapterFiles(task.lora).digest()
            settings["folder"] = os.path.relpath(job_input.root.resolve(), output.path.parent)
            captions = Captions(job_input, run_options.overwrite_captions) if run_options.captions else None
            job = Job(
                job_input,
                output,
                task,
                settings,
                captions,
                retry_failed=run_options.retry_failed,
                force=run_options.force,
            )
            await run_job(job, model.answerer, _reporter(), "items")
    if job_input.manifest and not job_input.manifest.holds():
        name = show(job_input.manifest.path.name)
        note(f"Warning: {name} has changed, and the rows answer it as it was. Run the job again to take that in.")
    _sum_up(job.counts, path)


async def run_job(
    job: Job,
    open_answerer: Callable[[], contextlib.AbstractAsyncContextManager[Answerer]],
    on_row: Callable[[Row], None],
    unit: str,
) -> None:
    """Does what is left of the job, and loads the model only if there is any. `unit` is what its items are called."""
    counts = job.counts
    left = counts.left
    for text in job.resume.notes():
        note(text)
    if 0 < left < counts.total:
        note(f"Resuming: {counts.total - left} of {counts.total} {unit} are done.")
    if not left:
        job.tidy()
        return
    async with open_answerer() as answerer:
        started = time.perf_counter()
        with item_progress(counts.total, counts.total - left) as advance:

            def report(row: Row) -> None:
                advance()
                on_row(row)

            await job.run(answerer, report)
        seconds = time.perf_counter() - started
    note(f"{left} {unit} in {seconds:.1f} s, {left / seconds:.2f} a second.")


async def plan(job_input: Input, task: Task, choice: ModelChoice, settings: Settings) -> None:
    from mirada.batch.models.dry_run import DryRun

    async with open_model(choice, task, job_input) as model:
        job_input = _announced(job_input, model)
        total = sum(1 for _ in job_input.items())
        dry_run = DryRun(model.planner(), task, settings)
        with item_progress(total, 0) as advance:

            def planned(item: Item, problem: str | None) -> None:
                advance()
                if problem:
                    print(harmless(" ".join(f"{show(item.id)} would fail: {problem}".splitlines())))

            await dry_run.run(job_input, planned)
    print("\n".join(dry_run.report()), flush=True)
    if dry_run.total.failed:
        raise JobError(f"{dry_run.total.failed} of {total} items would fail")


def _announced(job_input: Input, model: ModelSource) -> Input:
    job_input = for_model(job_input, model.transcribes)
    for text in job_input.notes:
        note(text)
    return job_input


def _reporter() -> Callable[[Row], None]:
    errors = 0

    def report(row: Row) -> None:
        nonlocal errors
        if row.error and errors < SHOWN_ERRORS:
            errors += 1
            note(f"{show(row.id)} failed: {row.error}")

    return report


def _sum_up(counts: RowCounts, path: Path) -> None:
    kept = f", {counts.kept} captions kept (--overwrite-captions replaces them)" if counts.kept else ""
    cut = f" Answers that were cut short: {counts.cut}." if counts.cut else ""
    summary = f"{counts.answered} answered, {counts.failed} failed{kept}.{cut} The rows are in {show(str(path))}."
    if counts.left:
        raise JobError(f"{summary} Another program has removed {counts.left} more; the same command asks for them.")
    if counts.failed:
        raise JobError(f"{summary} --retry-failed asks again for those that failed.")
    note(summary)


@contextlib.contextmanager
def item_progress(total: int, done: int) -> Iterator[Callable[[], None]]:
    """Gives the function to call after each item. The bar is drawn only on a terminal."""
    if not sys.stderr.isatty():
        yield lambda: None
        return
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Rate(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed:.2f}/s" if task.speed else "")

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), Rate(), progress.TimeRemainingColumn(), "left"
    bar = progress.Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,  # Answers come in bursts, which may be minutes apart.
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar, before_exit(bar.stop):
        task = bar.add_task("", total=total, completed=done)
        bar.advance(task, 0)  # The rate counts from here.
        yield lambda: bar.advance(task)
