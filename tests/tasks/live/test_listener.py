"""Live speech below the server: on the real whisper-tiny, and on a stand-in whose words have known times."""

import asyncio
import io
import re
import subprocess
import sys
import tracemalloc

import av
import numpy as np
import pytest

from mirada.core.config.limits import DEFAULT_LIMITS
from mirada.core.errors import RequestError
from mirada.engine.engine import Engine
from mirada.media.audio.opening import read_audio
from mirada.media.audio.pipe import PipedAudio
from mirada.tasks.transcription.live.agreement import Agreement
from mirada.tasks.transcription.live.backlog import MOST_SAMPLES, Backlog
from mirada.tasks.transcription.live.listener import Listener
from mirada.tasks.transcription.live.utterances import UtteranceCutter
from mirada.tasks.transcription.records import TranscriptionOptions
from mirada.tasks.transcription.transcriber import Transcriber
from tests.samples.recordings import wav
from tests.samples.speaking import JFK, JFK_WORDS, MODEL, RATE, needs_jfk, take_tones_for_speech, tones
from tests.tasks.live.support import install_ear, text_of


@pytest.fixture(scope="module")
def transcriber():
    engine = Engine(MODEL, threads=1)
    yield Transcriber(engine)
    engine.close()


def listen(transcriber, samples, seconds=0.3, **options):
    """Each piece of text with the time at which it came, and the listener's totals."""
    listener = Listener(transcriber, TranscriptionOptions(**options), pytest.fail)
    size = round(seconds * RATE)

    async def pieces():
        for start in range(0, len(samples), size):
            async for text in listener.hear(samples[start : start + size], start + size >= len(samples)):
                yield (start + size) / RATE, text

    async def gather():
        return [piece async for piece in pieces()]

    return asyncio.run(gather()), listener.totals()


def joined(pieces):
    return "".join(text for _, text in pieces)


def run_of(count, pause):
    return [(1 + n * (0.6 + pause), 1.6 + n * (0.6 + pause)) for n in range(count)]


@pytest.mark.parametrize("seconds", [0.11, 1.0, 15.0])
@pytest.mark.parametrize("pause", [0.1, 0.3, 2.0])
def test_every_word_comes_once_and_soon_however_the_sound_is_cut(transcriber, monkeypatch, pause, seconds):
    ear = install_ear(monkeypatch)
    spans = run_of(45 if pause < 1 else 6, pause)
    pieces, _ = listen(transcriber, tones(spans), seconds)
    assert joined(pieces) == text_of(len(spans)) and max(ear.seconds) <= 28
    times = [time for time, text in pieces for _ in re.findall(r"\d+", text)]
    assert np.median(np.subtract(times, [end for _, end in spans])) < 1.5 + 1.5 * seconds


@pytest.mark.parametrize("faults", [{"stops_after": 4}, {"loops_if": lambda seconds, _: seconds > 8.5}])
def test_an_answer_that_stops_early_or_loops_loses_nothing(transcriber, monkeypatch, faults):
    install_ear(monkeypatch, **faults)
    spans = [(1 + n * 1.5, 2.2 + n * 1.5) for n in range(8)]
    assert joined(listen(transcriber, tones(spans), language="de")[0]) == text_of(8)


def test_the_language_may_change_at_a_pause(transcriber, monkeypatch):
    install_ear(monkeypatch, english_from=3)
    pieces, totals = listen(transcriber, tones([*run_of(3, 0.3), *np.add(run_of(3, 0.3), 6)]))
    assert (joined(pieces), totals.language) == (text_of(6), "en")


def test_silence_noise_and_hum_cost_no_model(transcriber):
    noise = np.random.default_rng(0).normal(0, 0.05, 10 * RATE).astype(np.float32)
    hum = 0.8 * np.sin(2 * np.pi * 60 * np.arange(10 * RATE, dtype=np.float32) / RATE)
    pieces, totals = listen(transcriber, np.concatenate([0 * noise, noise, hum]), 1.0)
    assert (pieces, totals.num_prompt_tokens, totals.duration) == ([], 0, 30)


@pytest.mark.parametrize(("loudness", "filters", "kept"), [(0, True, 0), (1, True, 300), (0, False, 300)])
def test_the_cutter_loses_no_sound_and_holds_little(monkeypatch, loudness, filters, kept):
    take_tones_for_speech(monkeypatch)
    cutter = UtteranceCutter(30, filters)
    second = loudness * tones([(0, 1)], 1)
    tracemalloc.start()
    heard = sum(utterance.sound.seconds for _ in range(300) for utterance in cutter.feed(second))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert heard + sum(utterance.sound.seconds for utterance in cutter.finish()) == pytest.approx(kept)
    assert peak < 6 << 20  # All the sound has 19 MB.


def test_a_fast_sender_waits_and_loses_nothing():
    class Echo:
        async def hear(self, samples, is_last):
            yield samples

    async def pour():
        await backlog.add(sound)
        backlog.end()

    async def main():
        pouring = asyncio.create_task(pour())
        await asyncio.sleep(0.01)
        assert not pouring.done()
        return [piece async for piece in backlog.texts(Echo())]

    backlog = Backlog()
    sound = np.arange(3 * MOST_SAMPLES + 5, dtype=np.float32)
    pieces = asyncio.run(main())
    assert max(map(len, pieces)) == MOST_SAMPLES and np.array_equal(np.concatenate(pieces), sound)


@pytest.mark.parametrize(
    ("answers", "sent", "last", "rest"),
    [
        (["We went hope.", "we went home, and"], "we went", "we went home, and slept", " home, and slept"),
        (["It is cold. So", "It is cold, so"], "It is cold,", "It's called, so we left.", " so we left."),
        (["我们今天去", "我们今天去学校"], "我们今天", "我们今天去学校。", "去学校。"),
        (["one", "one"], "", "once", "once"),
    ],
)
def test_only_whole_words_that_two_answers_share_are_sent(answers, sent, last, rest):
    agreement = Agreement(lambda tokens: bytes(tokens).decode(errors="replace"))
    assert "".join(agreement.settle(list(text.encode()), list(text.encode())) for text in answers) == sent
    assert bytes(agreement.forced).decode() == sent and agreement.rest(last) == rest


@needs_jfk
def test_real_speech_is_written_while_it_goes_on(transcriber):
    pieces, totals = listen(transcriber, read_audio(JFK, RATE)[0], 1.0)
    assert re.findall(r"\w+", joined(pieces).lower()) == JFK_WORDS.split()
    assert totals.language == "en" and pieces[0][0] <= 3 and len(pieces) >= 4


@pytest.mark.parametrize(("kind", "codec"), [("wav", "pcm_s16le"), ("flac", "flac"), ("ogg", "libopus")])
def test_a_pipe_is_decoded_as_it_arrives_and_as_a_file_is(kind, codec):
    sound = np.random.default_rng(0).normal(0, 0.1, (1, 10 * 48_000)).astype(np.float32)
    file = io.BytesIO()
    with av.open(file, "w", kind) as container:
        stream = container.add_stream(codec, 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(sound, "flt", "mono")
        frame.sample_rate = 48_000
        container.mux([*stream.encode(frame), *stream.encode(None)])
    file.seek(0)
    pieces = PipedAudio(lambda size: file.read(min(size, 999)), RATE, DEFAULT_LIMITS, pytest.fail).in_pieces(RATE)
    first = next(pieces)
    assert file.tell() < len(file.getvalue()) / 2
    assert np.allclose(np.concatenate([first, *pieces]), read_audio(file.getvalue(), RATE)[0], atol=1e-5)


def test_a_pipe_of_something_else_is_refused():
    with pytest.raises(RequestError, match="not audio in a known format"):
        PipedAudio(io.BytesIO(b"some text\n" * 999).read, RATE, DEFAULT_LIMITS, pytest.fail)


@needs_jfk
@pytest.mark.long
def test_the_command_prints_before_the_pipe_ends():
    command = [sys.executable, "-m", "mirada.cli", "transcribe", "-", "--model", MODEL, "--threads", "1"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdin.write(wav(np.pad(read_audio(JFK, RATE)[0], (0, 2 * RATE))))
        process.stdin.flush()
        first = process.stdout.read(5)
        process.stdin.close()
        rest = process.stdout.read()
    assert re.findall(r"\w+", (first + rest).decode().lower()) == JFK_WORDS.split()
    assert len(first) == 5 and process.returncode == 0
