"""Memory that runs out while media is read fails that request alone, and never passes for damage in its file."""

import contextlib
import errno
import mmap
from collections.abc import Iterator

from mirada.core.errors import RequestError

_SPARE_BYTES = 32 << 20  # A decoder also needs tables and threads.


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """For the outermost call only: further in, a `RequestError` would be taken for a fault of the file."""
    try:
        yield
    except (MemoryError, OSError, RuntimeError) as error:
        is_shortage = (
            isinstance(error, MemoryError)
            or getattr(error, "errno", None) in (errno.ENOMEM, errno.EAGAIN)
            or "start new thread" in str(error)
        )
        if is_shortage:
            raise RequestError("there is not enough free memory to read it; try again, or send less") from None
        raise


def rule_out_memory(needed: int = 0) -> None:
    """Raises `MemoryError` if so many bytes cannot be had. Most decoders report a failed allocation as bad data."""
    try:
        mmap.mmap(-1, needed + _SPARE_BYTES, mmap.MAP_PRIVATE).close()  # It is never touched, so it costs nothing.
    except OSError:
        raise MemoryError from None
