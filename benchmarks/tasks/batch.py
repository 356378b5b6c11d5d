"""Times `mirada batch` against one `LLM.generate` call on the same pictures, with the same answers.

    python benchmarks/tasks/batch.py --files 16 --mm-processor-kwargs '{"do_image_splitting": false}'

Each side has a new engine for each round, warmed by one other picture. Loading is not timed. The job's time covers
listing the folder, the job file and the rows; the call is given its prompts ready made.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from mirada import LLM, SamplingParams
from mirada.batch.inputs.select import open_input
from mirada.batch.job import Job
from mirada.batch.models.local import LocalAnswerer
from mirada.batch.output.file import open_output
from mirada.batch.records import Item, Task
from mirada.cli.flags import DEFAULT_MODEL
from mirada.cli.picture import draw_picture

PROMPT = "Describe this picture."
Timed = tuple[float, list[str]]


def by_call(model: str, settings: dict[str, Any], sampling: dict[str, Any], folder: Path, warm: Path) -> Timed:
    params = SamplingParams(**sampling)
    with LLM(model, **settings) as llm:
        content = [{"type": "image", "image": warm}, {"type": "text", "text": PROMPT}]
        [first] = llm.chat([{"role": "user", "content": content}], params)
        prompts = [{"prompt": first.prompt, "multi_modal_data": {"image": file}} for file in sorted(folder.iterdir())]
        started = time.perf_counter()
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - started, [output.outputs[0].text for output in outputs]


async def by_job(model: str, settings: dict[str, Any], sampling: dict[str, Any], folder: Path, warm: Path) -> Timed:
    task = Task(prompt=PROMPT, sampling=sampling)
    with tempfile.TemporaryDirectory() as scratch, LocalAnswerer(model, task, **settings) as answerer:
        await answerer.answer(Item("", (warm.name,), (str(warm),), PROMPT))
        path, started = Path(scratch, "rows.jsonl"), time.perf_counter()
        with open_output(path, False) as output:
            given = open_input([str(folder)], task, (), None, answerer.engine.settings.limits)
            await Job(given, output, task, {"model": model}).run(answerer)
        seconds = time.perf_counter() - started
        rows = sorted(map(json.loads, path.read_bytes().splitlines()), key=lambda row: row["id"])
        return seconds, [row["text"] for row in rows]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--files", type=int, default=16)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--mm-processor-kwargs", type=json.loads)
    flags = parser.parse_args()
    settings = {"threads": flags.threads, "mm_processor_kwargs": flags.mm_processor_kwargs}
    sampling = {"temperature": 0, "max_tokens": flags.tokens, "ignore_eos": True}
    calls, jobs = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder, warm = Path(scratch, "pictures"), Path(scratch, "warm.jpg")
        folder.mkdir()
        for seed, file in enumerate([warm, *(folder / f"{number:06}.jpg" for number in range(flags.files))]):
            draw_picture(seed).save(file, quality=95)
        for _ in range(flags.rounds):
            calls.append(by_call(flags.model, settings, sampling, folder, warm))
            jobs.append(asyncio.run(by_job(flags.model, settings, sampling, folder, warm)))
    call, job = (flags.files / statistics.median(seconds for seconds, _ in side) for side in (calls, jobs))
    same = sum(one == other for one, other in zip(calls[0][1], jobs[0][1], strict=True))
    print(f"LLM.generate: {call:.2f} files/s. mirada batch: {job:.2f} files/s, which is {job / call:.0%}.")
    print(f"{same} of {flags.files} answers are the same.")


if __name__ == "__main__":
    main()
