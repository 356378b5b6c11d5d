"""Sends a recording to /v1/realtime at the speed of speech, and compares the live text with that of the file.

A word trails from its end, as the file's word times give it, until the client has all its letters. Words that the two
texts do not share have no such time. Run it on a quiet machine. With --simulate, nothing waits and the clock moves by
the stated costs instead, which serves to tune on a busy one.
"""

import argparse
import asyncio
import base64
import difflib
import json
import re
import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
from transcription import RATE, word_error_rate
from websockets.asyncio.client import connect

from mirada.core.outputs import RequestOutput
from mirada.media.audio.opening import read_audio
from mirada.server.app import App
from mirada.server.http.listener import listen, url_of
from mirada.server.http.server import HttpServer
from mirada.server.service import Service
from mirada.server.settings import ServerSettings
from mirada.tasks.transcription.live.listener import Listener
from mirada.tasks.transcription.records import TranscriptionOptions

PIECE = RATE // 10
Timed = list[tuple[float, str]]


async def over_socket(url: str, samples: np.ndarray, language: str | None) -> Timed:
    pcm = (samples * 32768).clip(-32768, 32767).astype("<i2")
    deltas = []
    async with connect(url.replace("http", "ws") + "/v1/realtime") as socket:
        await socket.send(json.dumps({"type": "session.update", "language": language}))
        began = time.perf_counter()

        async def speak() -> None:
            for start in range(0, len(pcm), PIECE):
                await asyncio.sleep(began + (start + PIECE) / RATE - time.perf_counter())
                audio = base64.b64encode(pcm[start : start + PIECE].tobytes()).decode()
                await socket.send(json.dumps({"type": "input_audio_buffer.append", "audio": audio}))
            await socket.send(json.dumps({"type": "input_audio_buffer.commit", "final": True}))

        speaking = asyncio.create_task(speak())
        while (event := json.loads(await socket.recv()))["type"] != "transcription.done":
            assert event["type"] != "error", event
            deltas.append((time.perf_counter() - began, event.get("delta", "")))
        await speaking
    return deltas


async def simulated(service: Service, samples: np.ndarray, language: str | None, costs: list[float]) -> Timed:
    clock = 0.0
    generate = service.transcriber.generate

    async def charged(*arguments: Any) -> RequestOutput:
        nonlocal clock
        output = await generate(*arguments)
        clock += costs[0] * output.timings["num_encoder_calls"] + costs[1] * len(output.outputs[0].token_ids)
        return output

    service.transcriber.generate = charged
    listener = Listener(service.transcriber, TranscriptionOptions(language=language), print)
    deltas = []
    heard = 0
    while heard < len(samples):
        arrived = max(heard + PIECE, int(clock * RATE) // PIECE * PIECE)
        clock = max(clock, arrived / RATE)
        deltas += [(clock, text) async for text in listener.hear(samples[heard:arrived], arrived >= len(samples))]
        heard = arrived
    return deltas


def timed_words(pieces: Timed) -> Timed:
    """Each word has the time of the piece with its last letter."""
    times = [moment for moment, text in pieces for _ in text.lower()]
    whole = "".join(text.lower() for _, text in pieces)
    return [(times[word.end() - 1], word[0]) for word in re.finditer(r"\w+", whole)]


def delays(spoken: Timed, shown: Timed) -> list[float]:
    matcher = difflib.SequenceMatcher(None, [word for _, word in spoken], [word for _, word in shown], autojunk=False)
    return [shown[b + n][0] - spoken[a + n][0] for a, b, size in matcher.get_matching_blocks() for n in range(size)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("text", help="a file with what is said")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--language", help="by default it is detected")
    parser.add_argument("--threads", type=int, help="by default, one for each core")
    parser.add_argument("--simulate", nargs=2, type=float, metavar=("WINDOW_SECONDS", "TOKEN_SECONDS"))
    parser.add_argument("--show", action="store_true", help="print both texts")
    arguments = parser.parse_args()
    samples = read_audio(arguments.recording, RATE)[0]
    with Service(arguments.model, ServerSettings(), threads=arguments.threads) as service:
        options = {"language": arguments.language, "word_timestamps": True}
        file = asyncio.run(service.transcriber.transcribe((samples, RATE), options))
        began = time.process_time()
        if arguments.simulate:
            deltas = asyncio.run(simulated(service, samples, arguments.language, arguments.simulate))
        else:
            with listen("127.0.0.1", 0) as listener:
                server = HttpServer(App(service))
                thread = threading.Thread(target=server.run, args=([listener],))
                thread.start()
                try:
                    deltas = asyncio.run(over_socket(url_of(listener), samples, arguments.language))
                finally:
                    server.stop()
                    thread.join()
        cores = (time.process_time() - began) / file.duration

    said = Path(arguments.text).read_text()
    live = "".join(text for _, text in deltas)
    spoken = timed_words([(word.end, word.word) for segment in file.segments for word in segment.words])
    trails = delays(spoken, timed_words(deltas))
    if arguments.show:
        print(f"File: {file.text}\n\nLive: {'|'.join(text for _, text in deltas)}\n")
    print(f"{arguments.model}, {file.duration:.0f} s of sound, {len(said.split())} words, {cores:.1f} cores busy")
    median, ninth_tenth, most = np.percentile(trails, (50, 90, 100))
    print(f"{len(trails)} words trail by {median:.2f} s (median), {ninth_tenth:.2f} s (90%), {most:.2f} s (most)")
    print(f"Word error rate: {word_error_rate(said, live):.1%} live, {word_error_rate(said, file.text):.1%} as a file")


if __name__ == "__main__":
    main()
