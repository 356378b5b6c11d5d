"""Times Mirada beside its peers on the workloads of `mirada bench`. Run it on a quiet machine.

Mirada and other servers are timed through HTTP. OpenVINO is timed as a library, which favours it. Prints a JSON line
for each workload, for chart.py.
"""

import argparse
import contextlib
import functools
import json
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mirada.cli.benchmark.child import ServerProcess
from mirada.cli.benchmark.client import BenchClient, TimedReply
from mirada.cli.benchmark.workloads import BATCH_STREAMS, PREFILL_WORDS, RATES, Round, measure
from mirada.cli.terminal import note

PRECISIONS = {
    "default": [],
    "float16": ["--dtype=float16"],
    "int8": ["--quantization=int8"],
    "int4": ["--quantization=int4"],
}
WORKLOADS = ["photo", "again", "moved", "prefill", "decode", "batch"]


class OpenVino(BenchClient):
    """Asks openvino_worker.py, which has a Python of its own."""

    def __init__(self, name: str, worker: subprocess.Popen[str]) -> None:
        self.name, self._worker = name, worker
        self.sees = self._receive()["sees"]

    def chat(self, content: Any, tokens: int) -> TimedReply:
        return self.chat_together([content], tokens)[0]

    def chat_together(self, contents: Sequence[Any], tokens: int) -> list[TimedReply]:
        started = time.perf_counter()
        print(json.dumps([contents, tokens]), file=self._worker.stdin, flush=True)
        lengths = self._receive()
        return [TimedReply(time.perf_counter() - started, length, 0, tokens) for length in lengths]

    def _receive(self) -> Any:
        return json.loads(self._worker.stdout.readline() or sys.exit(f"{self.name} has stopped"))


@contextlib.contextmanager
def openvino(python: str, properties: str, library: str, folder: str) -> Iterator[OpenVino]:
    command = [python, Path(__file__).with_name("openvino_worker.py"), library, folder, properties]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as worker:
        yield OpenVino({"genai": "OpenVINO GenAI", "optimum": "OpenVINO, optimum-intel"}[library], worker)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--server", nargs=2, action="append", default=[], metavar=("NAME", "URL"), help="a running peer"
    )
    parser.add_argument("--genai", metavar="FOLDER", help="an export for OpenVINO GenAI; a text model skips the photo")
    parser.add_argument("--optimum", metavar="FOLDER", help="an export for OpenVINO through optimum-intel")
    parser.add_argument("--openvino-python", default=sys.executable, help="the Python that has those packages")
    parser.add_argument("--openvino-properties", default="{}", metavar="JSON", help="in place of its defaults")
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--tokenizer", help="the original model, if --model is a GGUF file")
    parser.add_argument("--precision", choices=PRECISIONS, default="default")
    parser.add_argument("--label", required=True, help="names the model and the precision in the table")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["photo", *RATES])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--words", type=int, default=PREFILL_WORDS, help="of prefill's prompt")
    parser.add_argument("--streams", type=int, default=BATCH_STREAMS, help="of a batch")
    arguments = parser.parse_args()
    new_round = functools.partial(Round, arguments.words, arguments.streams)
    exports = {library: folder for library in ("genai", "optimum") if (folder := getattr(arguments, library))}
    if not exports and not arguments.server:
        parser.error("name a peer, with --server, --genai or --optimum")
    with contextlib.ExitStack() as stack:
        tokenizer = [f"--tokenizer={arguments.tokenizer}"] if arguments.tokenizer else []
        child = stack.enter_context(ServerProcess([arguments.model, *tokenizer, *PRECISIONS[arguments.precision]]))
        servers = [BenchClient(url, name=name) for name, url in [("Mirada", child.url), *arguments.server]]
        start = functools.partial(openvino, arguments.openvino_python, arguments.openvino_properties)
        libraries = [stack.enter_context(start(*export)) for export in exports.items()]
        with_photo = [workload for workload in arguments.workloads if workload not in RATES]
        with_text = [workload for workload in arguments.workloads if workload in RATES]
        samples = measure([*servers, *(one for one in libraries if one.sees)], with_photo, arguments.repeats)
        samples |= measure([*servers, *libraries], with_text, arguments.repeats, new_round)
        peak = (child.peak_memory() or 0) >> 20
        note(f"Mirada was ready in {child.ready_seconds:.1f} s, and took at most {peak} MiB")
    for workload, by_engine in samples.items():
        values = {name: [sample.value for sample in own] for name, own in by_engine.items()}
        print(json.dumps({"label": arguments.label, "workload": workload, "samples": values}))


if __name__ == "__main__":
    main()
