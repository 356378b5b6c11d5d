"""One HTTP request, as the log and the queue see it."""

import re
import uuid
from collections import Counter

from mirada.core.errors import MiradaError, RequestError
from mirada.core.outputs import EmbeddingRequestOutput, RequestOutput
from mirada.server.errors import HttpError
from mirada.server.exporter import Exporter
from mirada.server.guards.queue import NoRoomForDownloadError, Queue
from mirada.tasks.transcription.records import Transcription

_SAFE_ID = re.compile(r"[\w.:@=+/-]{1,128}", re.ASCII)


class RequestContext:
    def __init__(self, asked_id: str, queue: Queue, exporter: Exporter) -> None:
        self.id = asked_id if _SAFE_ID.fullmatch(asked_id) else uuid.uuid4().hex
        self.unique_id = f"{self.id}-{uuid.uuid4().hex[:12]}" if self.id == asked_id else self.id
        """Clients and proxies may give several requests one id, but the engine needs one for each."""
        self.exporter = exporter
        self._queue = queue
        self._sequences = 0
        self.bytes = 0
        self._downloaded = 0
        self._refusal: MiradaError | None = None  # Once this is set, any further download raises it.
        self._counts: Counter[str] = Counter()
        self._reasons: set[str] = set()

    def reserve(self, sequences: int) -> None:
        """Takes places in the queue until the reply has been sent, or raises a 429."""
        self._queue.sequences.grow(self._sequences, self._sequences + sequences)
        self._sequences += sequences

    def reserve_bytes(self, size: int) -> None:
        """Takes room in the queue for a body that is now known to have at least this many bytes."""
        if size > self.bytes:
            with self._queue.lock:
                self._queue.bytes.grow(self.bytes, size)
            self.bytes = size

    def reserve_download(self, most: int, size: int) -> None:
        """Takes room for a further piece of a download, from any thread. With the body, there may be `most` bytes."""
        with self._queue.lock:
            if self._refusal:
                raise self._refusal
            held = self.bytes + self._downloaded
            if held + size > most:
                limit = f"{most} bytes (the setting media_limits.fetch_bytes)"
                raise RequestError(f"the request's body and downloads are larger than the limit of {limit}")
            try:
                self._queue.bytes.grow(held, held + size)
            except HttpError as refusal:
                # They are dropped at once, or all the downloads that are under way would be refused together.
                self._drop_bytes()
                self._refusal = NoRoomForDownloadError(refusal)
                raise self._refusal from None
            self._downloaded += size

    def release(self) -> None:
        self._queue.sequences.used -= self._sequences
        self._sequences = 0
        with self._queue.lock:
            self._drop_bytes()
            self._refusal = RequestError("the request has ended")

    def _drop_bytes(self) -> None:
        self._queue.bytes.used -= self.bytes + self._downloaded
        self.bytes = 0
        self._downloaded = 0

    def note(self, output: RequestOutput) -> None:
        """Counts a finished output toward the log line."""
        self._counts.update(
            prompt_tokens=len(output.prompt_token_ids),
            cached_tokens=output.num_cached_tokens,
            output_tokens=sum(len(answer.token_ids) for answer in output.outputs),
        )
        self._counts.update(f"{item['type']}s" for item in output.media)
        self._reasons.update(str(answer.finish_reason) for answer in output.outputs)

    def note_embedding(self, output: EmbeddingRequestOutput) -> None:
        self._counts.update(prompt_tokens=len(output.prompt_token_ids))
        self._counts.update(f"{item['type']}s" for item in output.media)

    def note_transcription(self, result: Transcription) -> None:
        self._counts.update(prompt_tokens=result.num_prompt_tokens, output_tokens=result.num_output_tokens)
        self._counts.update(audio_seconds=round(result.duration))

    def summary(self) -> str:
        """The request's part of its log line. It holds nothing that the client wrote but its id."""
        finish = {"finish": ",".join(sorted(self._reasons))} if self._reasons else {}
        return " ".join(f"{name}={value}" for name, value in {"id": self.id, **self._counts, **finish}.items())
