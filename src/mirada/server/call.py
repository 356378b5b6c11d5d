"""One HTTP request, as the log and the queue see it."""

import uuid

from mirada.core.outputs import RequestOutput


class Call:
    def __init__(self) -> None:
        self.id = uuid.uuid4().hex

    def reserve(self, sequences: int) -> None:
        """Takes places in the queue until the reply has been sent, or raises a 429."""

    def note(self, output: RequestOutput) -> None:
        """Counts a finished output toward the log line."""
