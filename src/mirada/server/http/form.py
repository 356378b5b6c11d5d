"""Reads a request's multipart form, within the limits of any body."""

import logging
from typing import Any

from python_multipart.exceptions import FormParserError
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import Request

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.server.http.body import MAX_BODY_BYTES, body_pieces

FORM_TYPE = "multipart/form-data"
MAX_FIELDS = 100
MAX_FIELD_BYTES = 256 << 10

# Without a handler, it prints pieces of damaged bodies.
logging.getLogger("python_multipart").addHandler(logging.NullHandler())


class _Parser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES  # Nothing goes to disk.
    ended = False

    def on_end(self) -> None:
        self.ended = True


async def read_form(request: Request) -> dict[str, Any]:
    """A file gives bytes, a name with brackets a list, and any other a string. An empty field is absent."""
    kind = request.headers.get("content-type", "")
    check.that(kind.partition(";")[0].strip().lower() == FORM_TYPE, "content-type", FORM_TYPE, kind)
    pieces = body_pieces(request)
    parser = _Parser(request.headers, pieces, max_files=1, max_fields=MAX_FIELDS, max_part_size=MAX_FIELD_BYTES)
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise RequestError(f"the body is not a valid form: {error.message}") from None
    except FormParserError:  # Older versions of Starlette let this through.
        raise RequestError("the body is not a valid form: Invalid multipart data.") from None
    try:
        if not parser.ended:
            raise RequestError("the body is not a valid form: its closing boundary is missing")
        fields: dict[str, Any] = {}
        for spelling, given in form.multi_items():
            name = spelling.partition("[")[0]
            listed = "[" in spelling
            value = await given.read() if isinstance(given, UploadFile) else given
            if value == "":
                continue
            if name in fields and not (listed and isinstance(fields[name], list)):
                raise RequestError(f"the field {show(name)} is given twice", name[:100])
            fields[name] = [*fields.get(name, ()), value] if listed else value
        return fields
    finally:
        await form.close()
