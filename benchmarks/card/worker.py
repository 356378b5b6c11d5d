"""One start of one engine, run by gpu.py. It appends a JSON line to a file for each result, and ends at a failure."""

import faulthandler
import functools
import json
import logging
import os
import statistics
import sys
import time
import traceback
from pathlib import Path
from typing import Any

from card.engines import Offline, Transformers
from card.profile import card_profile, host_profile
from card.workloads import TINY_NEW_TOKENS, WORKLOADS, Inputs, Prompt

HANG_SHARE = 0.6  # of the time that is left
FAILED = 2


class Worker(logging.Handler):
    """Also takes Mirada's warnings, which say when a faster path was given up."""

    def __init__(self, job: dict[str, Any]) -> None:
        super().__init__(logging.WARNING)
        self._job = job
        self._tiny = job["tiny"]

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)
        self._write(note=record.getMessage())

    def run(self) -> int:
        job, name = self._job, "start"
        try:
            self._write(name=name, status="running")
            start, folder = time.perf_counter(), Path(job["folder"])
            self._engine = (
                Transformers(folder, self._tiny)
                if job["engine"] == "transformers"
                else Offline(job["engine"], folder, self._tiny, job["settings"])
            )
            self._write(name=name, status="ok", figure=time.perf_counter() - start)
            for index, name in enumerate(job["workloads"]):
                self._write(name=name, status="running")
                after = len(job["workloads"]) - index - 1
                # One that hangs shows its stacks, and leaves time for the others.
                faulthandler.dump_traceback_later(self._left() * (HANG_SHARE if after > 1 else 0.98), exit=True)
                self._write(name=name, status="ok", **self._measure(name, self._left() / (after + 1)))
        except Exception as error:
            traceback.print_exc()
            self._write(name=name, status="failed", reason=f"{type(error).__name__}: {error}")
            return FAILED
        return 0

    def _measure(self, name: str, seconds: float) -> dict[str, Any]:
        """The median of whole calls. Once `seconds` have passed, one warm-up and one timed call are enough."""
        workload, inputs = WORKLOADS[name], Inputs(name, self._tiny, self._engine.most_images)
        new_tokens = min(workload.new_tokens, TINY_NEW_TOKENS) if self._tiny else workload.new_tokens
        warm_ups, repeats = (1, 1) if self._tiny else (workload.warm_ups, workload.repeats)
        make = functools.partial(self._prompts, inputs, name)
        generate = functools.partial(self._engine.generate, new_tokens=new_tokens)

        generate(make())  # compiles kernels
        deadline = time.monotonic() + seconds
        if self._job["engine"] != "transformers":  # which has no graphs to capture, and no time to spare
            for _ in range(warm_ups):
                generate(make())
        times: list[float] = []
        while len(times) < repeats and not (times and time.monotonic() > deadline):
            prompts = make()
            start = time.perf_counter()
            lengths = generate(prompts)
            times.append(time.perf_counter() - start)
            if (answers := [answer for _, answer in lengths]) != [new_tokens] * len(prompts):
                raise RuntimeError(f"{len(prompts)} answers of {new_tokens} tokens were asked for, not {answers}")
        if self._job["profile"]:
            calls = [make() for _ in times[: 1 if new_tokens > 1 else None]]
            print(f"Host profile of {name}\n{host_profile(lambda: list(map(generate, calls)))}", flush=True)
            if not self._tiny:
                print(card_profile(functools.partial(generate, make())), flush=True)

        counts = {"prompts": len(prompts), "prompt_tokens": sum(n for n, _ in lengths), "new_tokens": sum(answers)}
        work = counts[{"prefill": "prompt_tokens", "gallery": "prompts"}.get(name, "new_tokens")]
        figures = [1000 * taken if workload.unit == "ms" else work / taken for taken in times]
        return {
            "figure": statistics.median(figures),
            "range": [min(figures), max(figures)],
            "calls": len(times),
        } | counts

    def _prompts(self, inputs: Inputs, name: str) -> list[Prompt]:
        if name != "again":
            return getattr(inputs, name)()
        first = inputs.photo()
        self._engine.generate(first, 1)
        return inputs.again(first[0])

    def _left(self) -> float:
        return max(1.0, self._job["deadline"] - time.time())

    def _write(self, **values: Any) -> None:
        with Path(self._job["results"]).open("a") as file:
            print(json.dumps(values), file=file)


if __name__ == "__main__":
    faulthandler.enable()
    worker = Worker(json.loads(sys.argv[1]))
    logging.getLogger("mirada").addHandler(worker)
    status = worker.run()
    sys.stdout.flush()
    os._exit(status)  # After a fault on the card, an ordinary exit may hang.
