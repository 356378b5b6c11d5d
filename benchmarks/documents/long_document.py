"""Runs `mirada convert` on a short PDF and a long one, and prints the peak memory and the time for each page.

The peak of a long run is the highest of more ups and downs, so the peak of each stretch of 50 pages is printed too.
That needs Linux.

Every page is different, so no cache helps. A tiny checkpoint makes this quick, and shows the overhead most clearly.
"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pypdfium2 as pdfium
from pages import A4, Sheet, prose

STRETCH = 50


def write_pdf(path: Path, count: int) -> None:
    chance = random.Random(0)
    paragraphs = prose(chance)
    document = pdfium.PdfDocument.new()
    for number in range(count):
        sheet = Sheet(document, A4, chance)
        for line in range(8):
            sheet.put(f"{number}.{line} {chance.choice(paragraphs)[:80]}", "Helvetica", 11)
            sheet.top -= 90
        sheet.page.gen_content()
    document.save(path)


def stretch_peaks(process: subprocess.Popen[str], rows: Path) -> list[int]:
    """In MiB. The kernel's record of the peak is read until the process ends, and reset after each stretch."""
    peaks = [0]
    while process.poll() is None:
        if peak := re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peaks[-1] = int(peak[1]) >> 10
        if peak and rows.exists() and rows.read_bytes().count(b"\n") > STRETCH * len(peaks):
            Path(f"/proc/{process.pid}/clear_refs").write_text("5")
            peaks.append(0)
        time.sleep(0.1)
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed on to mirada convert.")
    parser.add_argument("--counts", type=int, nargs="+", default=[50, 500])
    arguments, flags = parser.parse_known_args()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            pdf = Path(folder, "long.pdf")
            write_pdf(pdf, count)
            command = [sys.executable, "-m", "mirada.cli", "convert", pdf, "--output", Path(folder, "out"), *flags]
            log = Path(folder, "notes")
            with log.open("w") as stderr, subprocess.Popen(command, stderr=stderr, text=True) as process:
                peaks = stretch_peaks(process, Path(folder, "out", ".mirada-convert.jsonl"))
            notes = log.read_text()
        timed = re.search(rf"^{count} pages in ([\d.]+) s", notes, re.MULTILINE) or sys.exit(notes)
        per_page = round(float(timed[1]) / count, 4)
        figures = {"pages": count, "peak_mib": max(peaks), "stretch_peaks_mib": peaks, "seconds_a_page": per_page}
        print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
