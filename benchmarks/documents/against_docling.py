"""Times `mirada convert` beside docling on ten pages of known text, and scores each one's Markdown.

docling runs its VLM pipeline on the same model: in transformers, and with llama.cpp as its server. Mirada's time is
that of the whole command, and docling's leaves out its start and the model's loading. The page that lies sideways is
timed apart, since a model that cannot read it may loop. Run it on a quiet machine.
"""

import argparse
import contextlib
import difflib
import html
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import httpx
from markdown_it import MarkdownIt
from pages import KnownText, make_pages

JOBS = {"upright": ["report.pdf", "scan.png"], "sideways": ["sideways.png"]}
MAX_TOKENS = 1500
"""Every page fits in fewer. docling's own limit is 8,192, with which one loop would decide the race."""
SLOT_TOKENS = 3072


def text_of(markup: str) -> str:
    return html.unescape(re.sub(r"<[^>]*>", " ", markup))


def score(markdown: str, known: KnownText) -> dict[str, object]:
    """Of the Markdown as a renderer shows it. `words` is 1 if the same words come in the same order."""
    rendered = MarkdownIt().enable("table").render(markdown)
    words = text_of(rendered).split()
    rows = [
        [text_of(cell).strip() for cell in re.findall(r"<t[dh]\b[^>]*>(.*?)</t[dh]>", row)]
        for row in re.findall(r"<tr>(.*?)</tr>", rendered, re.DOTALL)
    ]
    alike = difflib.SequenceMatcher(None, words, known.words, autojunk=False).ratio()
    return {"words": round(alike, 4), "table_rows": f"{sum(row in rows for row in known.rows)}/{len(known.rows)}"}


def run_mirada(folder: Path, output: Path) -> dict[str, float]:
    seconds = {}
    for job, names in JOBS.items():
        command = [sys.executable, "-m", "mirada.cli", "convert", *(folder / name for name in names)]
        started = time.perf_counter()
        subprocess.run([*command, "--output", output, "--max-tokens", str(MAX_TOKENS)], check=False)
        seconds[job] = time.perf_counter() - started
    return seconds


def run_docling(python: str, folder: Path, output: Path, *flags: str) -> dict[str, float]:
    files = [folder / name for names in JOBS.values() for name in names]
    command = [python, Path(__file__).with_name("docling_worker.py"), *files, "--output", output, *flags]
    printed = subprocess.check_output([*command, "--max-tokens", str(MAX_TOKENS)], text=True)
    seconds = json.loads(printed.splitlines()[-1])
    return {job: sum(seconds[name] for name in names) for job, names in JOBS.items()}


@contextlib.contextmanager
def llama_server(command: str, slots: int, log: Path) -> Iterator[str]:
    """Gives its address. `--special` keeps the DocTags in its answers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    threads = len(os.sched_getaffinity(0))
    flags = f"--host 127.0.0.1 --port {port} --special --threads {threads} --parallel {slots} -c {slots * SLOT_TOKENS}"
    url = f"http://127.0.0.1:{port}"
    with log.open("w") as file, subprocess.Popen(shlex.split(f"{command} {flags}"), stdout=file, stderr=file) as server:
        try:
            while not is_healthy(url):
                if server.poll() is not None:
                    sys.exit(f"llama-server has stopped; see {log}")
                time.sleep(0.2)
            yield url
        finally:
            server.kill()


def is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a new folder, for the pages and each engine's Markdown")
    parser.add_argument("--docling-python", required=True)
    parser.add_argument("--llama-server", required=True, help="its command, with --model and --mmproj")
    parser.add_argument("--slots", type=int, default=8, help="the pages that llama.cpp gets at once")
    parser.add_argument("--seed", type=int, default=1, help="0 gives the pages that Mirada was tuned on")
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(parents=True)
    known = make_pages(folder, arguments.seed)

    def report(engine: str, seconds: dict[str, float]) -> None:
        scores = {name: score((folder / engine / name).with_suffix(".md").read_text(), known[name]) for name in known}
        rounded = {job: round(value, 1) for job, value in seconds.items()}
        print(json.dumps({"engine": engine, "seconds": rounded, **scores}), flush=True)

    report("mirada", run_mirada(folder, folder / "mirada"))
    with llama_server(arguments.llama_server, arguments.slots, folder / "llama.log") as url:
        flags = "--server", url, "--at-once", str(arguments.slots)
        report("docling-llama", run_docling(arguments.docling_python, folder, folder / "docling-llama", *flags))
    report("docling", run_docling(arguments.docling_python, folder, folder / "docling"))


if __name__ == "__main__":
    main()
