"""`mirada transcribe -`, where the sound is still arriving."""

import asyncio
import contextlib
import io
import os
import select
import sys
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from mirada.cli.stdin import read_stdin
from mirada.cli.terminal import harmless, note
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.tasks.transcription.records import TranscriptionOptions

if TYPE_CHECKING:
    from mirada.media.audio.item import AudioItem
    from mirada.tasks.transcription.live.backlog import Backlog
    from mirada.tasks.transcription.transcriber import Transcriber

FILE_SECONDS = 1.0
"""A pipe that ends so soon after its first bytes holds a file, which is transcribed faster and better as a whole."""
MOST_EARLY_BYTES = 256 << 20
PIECES_PER_SECOND = 10


def whole_or_live(
    model: str, options: TranscriptionOptions, settings: Mapping[str, Any], limits: Limits
) -> bytes | None:
    """Returns stdin's bytes if it holds a file. Otherwise it prints the text as the speech arrives, until it ends."""
    if not sys.stdin or sys.stdin.isatty():
        raise RequestError("- reads sound from a pipe, as in: arecord -f S16_LE -r 16000 | mirada transcribe -")
    if sys.stdin.seekable():
        return read_stdin(limits)
    early, has_ended = _read_early(sys.stdin.fileno())
    # An MP4 file may have its index at its end.
    if has_ended or early[4:8] == b"ftyp":
        return early + read_stdin(limits)

    from mirada.media.audio.pipe import PipedAudio
    from mirada.tasks.transcription.stretch import RATE

    unread = io.BytesIO(early)
    audio = PipedAudio(lambda size: unread.read(size) or os.read(sys.stdin.fileno(), size), RATE, limits, _warn)
    asyncio.run(_follow(audio, model, options, settings))
    return None


def _read_early(descriptor: int) -> tuple[bytes, bool]:
    """What comes at once, and whether that is all."""
    early = bytearray(os.read(descriptor, 1 << 20))
    deadline = time.monotonic() + FILE_SECONDS
    while len(early) < MOST_EARLY_BYTES and (left := deadline - time.monotonic()) > 0:
        if select.select([descriptor], [], [], left)[0]:
            piece = os.read(descriptor, 1 << 20)
            if not piece:
                return bytes(early), True
            early += piece
    return bytes(early), False


async def _follow(audio: "AudioItem", model: str, options: TranscriptionOptions, settings: Mapping[str, Any]) -> None:
    from mirada.tasks.transcription.live.backlog import Backlog

    # Reading begins before the model loads, since a recorder loses the sound that a full pipe does not take.
    backlog = Backlog()
    reading: Future[None] = Future()
    threading.Thread(target=_pour, args=(audio, backlog, asyncio.get_running_loop(), reading), daemon=True).start()

    def load() -> "Transcriber":
        from mirada.engine.engine import Engine
        from mirada.tasks.transcription.transcriber import Transcriber

        return Transcriber(Engine(model, **settings))

    transcriber = await asyncio.to_thread(load)
    with contextlib.closing(transcriber.engine):
        from mirada.tasks.transcription.live.listener import Listener

        listener = Listener(transcriber, options, _warn)
        note("Listening.")
        has_text = False
        async for text in backlog.texts(listener):
            print(harmless(text) if sys.stdout.isatty() else text, end="", flush=True)
            has_text = True
    if has_text:
        print()
    else:
        note("No speech was heard.")
    reading.result()


def _pour(audio: "AudioItem", backlog: "Backlog", loop: asyncio.AbstractEventLoop, outcome: Future[None]) -> None:
    """A pool's thread would hold up the exit for as long as the pipe is silent, so this has one of its own."""
    try:
        for piece in audio.in_pieces(audio.probe.rate // PIECES_PER_SECOND):
            asyncio.run_coroutine_threadsafe(backlog.add(piece), loop).result()
        outcome.set_result(None)
    except Exception as error:
        outcome.set_exception(error)
    with contextlib.suppress(RuntimeError):  # The loop is closed if the model has failed.
        loop.call_soon_threadsafe(backlog.end)


def _warn(warning: str) -> None:
    note(f"Warning: {warning}")
