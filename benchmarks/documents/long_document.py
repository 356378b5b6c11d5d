"""Runs `mirada convert` on a short PDF and a long one, and prints the peak memory and the time for each page.

Every page is different, so no cache helps. A tiny checkpoint makes this quick, and shows the overhead most clearly.
"""

import argparse
import json
import os
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pypdfium2 as pdfium
from pages import A4, Sheet, prose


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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags are passed on to mirada convert.")
    parser.add_argument("--counts", type=int, nargs="+", default=[50, 500])
    arguments, flags = parser.parse_known_args()
    for count in arguments.counts:
        with tempfile.TemporaryDirectory() as folder:
            pdf = Path(folder, "long.pdf")
            write_pdf(pdf, count)
            command = [sys.executable, "-m", "mirada.cli", "convert", pdf, "--output", Path(folder, "out"), *flags]
            with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
                notes = process.stderr.read()
                _, _, usage = os.wait4(process.pid, 0)
        timed = re.search(rf"^{count} pages in ([\d.]+) s", notes, re.MULTILINE) or sys.exit(notes)
        per_page = round(float(timed[1]) / count, 4)
        print(json.dumps({"pages": count, "peak_mib": usage.ru_maxrss >> 10, "seconds_a_page": per_page}), flush=True)


if __name__ == "__main__":
    main()
