"""The process that reads and draws PDFs. It runs as a script, and imports nothing of Mirada's.

A question is a line of JSON, followed by the file if it is a new one. An answer is a line of JSON, then any pixels.
"""

import contextlib
import json
import math
import os
import resource
import select
import sys
import time
from typing import Any

IDLE_SECONDS = 30


def _serve() -> None:
    import pypdfium2 as pdfium  # type: ignore[import-untyped]

    questions, answers, document = sys.stdin.buffer, os.fdopen(os.dup(1), "wb"), None
    os.dup2(2, 1)  # nothing that a library prints may pass for an answer
    _set_limit(resource.RLIMIT_CORE, 0)
    while select.select([questions], [], [], IDLE_SECONDS)[0] and (line := questions.readline()):
        asked, pixels = json.loads(line), b""
        _set_limit(resource.RLIMIT_CPU, math.ceil(time.process_time() + asked["seconds"]))
        _set_limit(resource.RLIMIT_AS, asked["memory"])
        try:
            if asked["length"]:
                if document is not None:
                    document.close()
                document = pdfium.PdfDocument(questions.read(asked["length"]))
                document.init_forms()
            if "page" in asked:
                answer, pixels = {}, _draw(document, asked["page"], *asked["size"])
            else:
                answer = _measure(document, asked["most"])
        except pdfium.PdfiumError as error:
            known = {pdfium.raw.FPDF_ERR_PASSWORD: "password", pdfium.raw.FPDF_ERR_SECURITY: "security"}
            answer = {"fault": known.get(error.err_code, "damage")}
        line = json.dumps(answer).encode() + b"\n"
        answers.write((len(line) + len(pixels)).to_bytes(8) + line)
        answers.write(pixels)
        answers.flush()
        del pixels


def _set_limit(kind: int, amount: int) -> None:
    with contextlib.suppress(ValueError, OverflowError):  # above a hard limit, which then holds; macOS takes no AS
        resource.setrlimit(kind, (amount, resource.getrlimit(kind)[1]))


def _measure(document: Any, most: int) -> dict[str, Any]:
    from pypdfium2 import raw

    size, count = raw.FS_SIZEF(), len(document)
    return {
        "count": count,
        "sizes": [
            (size.width, size.height) if raw.FPDF_GetPageSizeByIndexF(document, index, size) else None
            for index in range(count if count <= most else 0)
        ],
        "repaired": not raw.FPDF_DocumentHasValidCrossReferenceTable(document),
        "xfa": document.get_formtype() == raw.FORMTYPE_XFA_FULL,
    }


def _draw(document: Any, index: int, width: int, height: int) -> Any:
    """`PdfPage.render` takes a scale, and its rounding could differ from the plan's size."""
    from pypdfium2 import PdfBitmap, raw

    bitmap = PdfBitmap.new_native(width, height, raw.FPDFBitmap_BGRx)
    bitmap.fill_rect((255, 255, 255, 255), 0, 0, width, height)
    with contextlib.closing(document[index]) as page:
        drawing = bitmap, page, 0, 0, width, height, 0, raw.FPDF_ANNOT
        raw.FPDF_RenderPageBitmap(*drawing)
        if document.formenv:
            raw.FPDF_FFLDraw(document.formenv, *drawing)
    return bitmap.buffer


if __name__ == "__main__":
    _serve()
