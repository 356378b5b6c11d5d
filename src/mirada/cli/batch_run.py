"""What `mirada batch` does once its flags are checked, and what it shows meanwhile."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from mirada.batch.captions import Captions
from mirada.batch.job import Job, Tally
from mirada.batch.models import Choice, open_model
from mirada.batch.output import open_output
from mirada.batch.records import Input, Item, JobError, Row, Task
from mirada.cli.signals import before_exit
from mirada.cli.terminal import harmless, note
from mirada.core.checks import show
from mirada.core.settings import Settings

CAPTION_ROWS = "mirada-captions.jsonl"
SHOWN_ERRORS = 20


class Wishes(NamedTuple):
    output: str | None
    captions: bool
    overwrite_captions: bool
    retry_failed: bool
    force: bool


async def run(given: Input, task: Task, choice: Choice, wishes: Wishes) -> None:
    path = Path(wishes.output).expanduser() if wishes.output else given.root / CAPTION_ROWS
    if given.is_read_from(path):
        raise JobError(f"{show(str(path))} is the input; choose another --output")
    if wishes.captions and given.is_requests:
        raise JobError("--captions needs files, and OpenAI's batch format has requests")
    for text in given.notes:
        note(text)
    async with open_model(choice, task, given) as model:
        with open_output(path, given.is_requests) as output:
            settings = model.recorded() | {name: value for name, value in vars(task).items() if value is not None}
            settings["folder"] = os.path.relpath(given.root.resolve(), output.path.parent)
            captions = Captions(given, wishes.overwrite_captions) if wishes.captions else None
            job = Job(given, output, task, settings, captions, retry_failed=wishes.retry_failed, force=wishes.force)
            tally = job.tally
            left = tally.left
            for text in job.survey.notes():
                note(text)
            if 0 < left < tally.total:
                note(f"Resuming: {tally.total - left} of {tally.total} items are done.")
            if left:
                async with model.answerer() as answerer:
                    started = time.perf_counter()
                    with _progress(tally.total, tally.total - left) as advance:
                        await job.run(answerer, _reporter(advance))
                    seconds = time.perf_counter() - started
                note(f"{left} items in {seconds:.1f} s, {left / seconds:.2f} a second.")
            else:
                job.tidy()
    if given.manifest and not given.manifest.holds():
        name = show(given.manifest.path.name)
        note(f"Warning: {name} has changed, and the rows answer it as it was. Run the job again to take that in.")
    _sum_up(job.tally, path)


async def plan(given: Input, task: Task, choice: Choice, settings: Settings) -> None:
    from mirada.batch.dry_run import DryRun

    for text in given.notes:
        note(text)
    total = sum(1 for _ in given.items())
    async with open_model(choice, task, given) as model:
        dry_run = DryRun(model.planner(), task, settings)
        with _progress(total, 0) as advance:

            def planned(item: Item, problem: str | None) -> None:
                advance()
                if problem:
                    print(harmless(" ".join(f"{show(item.id)} would fail: {problem}".splitlines())))

            await dry_run.run(given, planned)
    print("\n".join(dry_run.report()), flush=True)
    if dry_run.total.failed:
        raise JobError(f"{dry_run.total.failed} of {total} items would fail")


def _reporter(advance: Callable[[], None]) -> Callable[[Row], None]:
    errors = 0

    def report(row: Row) -> None:
        nonlocal errors
        advance()
        if row.error and (errors := errors + 1) <= SHOWN_ERRORS:
            note(f"{show(row.id)} failed: {row.error}")

    return report


def _sum_up(tally: Tally, path: Path) -> None:
    kept = f", {tally.kept} captions kept (--overwrite-captions replaces them)" * bool(tally.kept)
    cut = f" Answers that were cut short: {tally.cut}." if tally.cut else ""
    summary = f"{tally.answered} answered, {tally.failed} failed{kept}.{cut} The rows are in {show(str(path))}."
    if tally.left:
        raise JobError(f"{summary} Another program has removed {tally.left} more; the same command asks for them.")
    if tally.failed:
        raise JobError(f"{summary} --retry-failed asks again for those that failed.")
    note(summary)


@contextlib.contextmanager
def _progress(total: int, done: int) -> Iterator[Callable[[], None]]:
    """Drawn only on a terminal."""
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
        speed_estimate_period=600,  # answers come in bursts, which may be minutes apart
        redirect_stdout=sys.stdout.isatty(),
    )
    with bar, before_exit(bar.stop):
        task = bar.add_task("", total=total, completed=done)
        bar.advance(task, 0)  # the rate counts from here
        yield lambda: bar.advance(task)
