"""Transcription from Python and the command line: on the real whisper-tiny, and on a stand-in with chosen faults."""

import asyncio
import json
import re
import subprocess
import sys

import av
import numpy as np
import pytest

from mirada import LLM, AsyncLLM, MiradaError
from mirada.cli.main import run
from mirada.media.audio.opening import read_audio
from mirada.tasks.coroutines import in_order
from mirada.tasks.transcription.answer import WindowAnswer
from mirada.tasks.transcription.languages import LanguageSearch
from mirada.tasks.transcription.stretch import SpeechTrack
from tests.samples.recordings import wav
from tests.samples.speaking import (
    GERMAN,
    JFK,
    JFK_WORDS,
    MODEL,
    OPENING,
    RATE,
    Ear,
    needs_jfk,
    take_tones_for_speech,
    tones,
)
from tests.support.serving import wait_until

HISS = np.random.default_rng(0).normal(0, 0.001, 25 * RATE).astype(np.float32)
HUM = 0.8 * np.sin(2 * np.pi * 60 * np.arange(25 * RATE) / RATE)
BUMPS = HISS * np.where(np.arange(len(HISS)) // RATE % 4 == 1, 30, 1)


@pytest.fixture(scope="module")
def llm():
    with LLM(MODEL, threads=1) as llm:
        yield llm


def words(text):
    return " ".join(re.findall(r"\w+", text.lower()))


def spans(count, seed=0):
    """With pauses that are mostly short, and now and then longer than a window."""
    random = np.random.default_rng(seed)
    pauses = random.choice([0.6, 0.9, 2.0, 7.0, 40.0], count, p=[0.4, 0.3, 0.2, 0.07, 0.03])
    return np.cumsum(np.stack([pauses, random.uniform(1.5, 6, count)], axis=1)).reshape(-1, 2)


def metric(engine, name):
    return sum(metric.value for metric in engine.get_metrics() if metric.name == f"mirada:{name}")


@needs_jfk
def test_speech_is_written_down_at_its_true_time_and_encoded_once(llm):
    samples = np.concatenate([np.zeros(70 * RATE, np.float32), read_audio(JFK, RATE)[0]])
    result = llm.transcribe((samples, RATE))
    assert (words(result.text), result.language, result.duration, result.warnings) == (JFK_WORDS, "en", 81, [])
    assert 69.5 < result.segments[0].start < 70.5 and 80 < result.segments[-1].end <= 81
    assert result.finished and result.timings["num_encoder_calls"] == 1


@pytest.mark.parametrize("samples", [np.ones(1), np.zeros(100 * RATE), np.tile(HISS, 3), HUM, BUMPS, tones(spans(9))])
def test_silence_noise_and_tones_give_no_text_and_cost_no_model(llm, samples):
    result = llm.transcribe((samples, RATE))
    assert (result.text, result.duration, result.num_prompt_tokens) == ("", len(samples) / RATE, 0)


@needs_jfk
@pytest.mark.parametrize("noise", [HISS * 200, HUM])
def test_speech_under_louder_noise_reaches_the_model(llm, noise):
    speech = read_audio(JFK, RATE)[0]
    assert noise.std() > speech.std()
    assert "country" in llm.transcribe((speech + noise[: len(speech)], RATE), language="en").text


@pytest.mark.parametrize(
    "faults",
    [
        {},
        {"stops_after": 2},
        {"stops_after": 3, "announces": True},
        {"last_time_off": -1.4},
        {"stops_after": 2, "last_time_off": 0.3},
        {"stops_after": 2, "last_time_off": -1.2},
        {"loops_if": lambda seconds, temperature: seconds > 15},
        {"loops_if": lambda seconds, temperature: temperature < 0.5},
        {"loops_if": lambda seconds, temperature: seconds > 15, "no_speech": 0.35},
    ],
)
def test_each_phrase_of_a_long_recording_comes_once_at_its_time(llm, monkeypatch, faults):
    Ear(**faults).install(monkeypatch)
    result = llm.transcribe((tones(said := spans(30)), RATE))
    assert result.text == " ".join(f"Tone {number}." for number in range(30)) and not result.warnings
    errors = abs(np.array([(segment.start, segment.end) for segment in result.segments]) - said)
    assert errors[:, 0].max() < 0.45 and errors[:, 1].max() < 0.05 + abs(faults.get("last_time_off", 0))


@pytest.mark.parametrize(
    ("spelling", "joint"), [("Tone {}", " "), ("第{}音", ""), ("เสียง{}ครับ", ""), ("소리{}번", " ")]
)
def test_phrases_are_parted_by_a_space_only_in_scripts_that_have_spaces(llm, monkeypatch, spelling, joint):
    Ear(spelling).install(monkeypatch)
    assert llm.transcribe((tones(spans(15)), RATE)).text == joint.join(map(spelling.format, range(15)))


@pytest.mark.parametrize(
    ("ear", "cause"),
    [
        (Ear(loops_if=lambda *_: True), "0.0 s and 7.2 s: the model repeated itself"),
        (Ear(stops_after=0), "0.0 s and 7.2 s: the model wrote nothing"),
        (Ear(stops_after=1, announces=True), "stopped early 8 times"),
    ],
)
def test_what_no_retry_mends_is_a_warning(llm, monkeypatch, ear, cause):
    ear.install(monkeypatch)
    [warning] = llm.transcribe((tones([(n * 0.8, n * 0.8 + 0.4) for n in range(9)], 7.5), RATE)).warnings
    assert cause in warning


@pytest.mark.parametrize("no_speech", [0.35, 0.9])
def test_sound_that_is_taken_for_no_speech_is_a_warning(llm, monkeypatch, no_speech):
    Ear(no_speech=no_speech, logprob=-2.5).install(monkeypatch)
    result = llm.transcribe((tones([(0.5, 2), (3, 5)]), RATE))
    assert not result.text and "missing between 0.1 s and 5.4 s" in result.warnings[0]


@pytest.mark.parametrize("before", [[], [(0.5, 2)]], ids=["alone", "in a window with speech"])
@pytest.mark.parametrize(("seconds", "logprob", "is_kept"), [(2, -1, False), (2, -0.5, True), (7, -1, True)])
def test_short_sound_that_the_detector_and_the_model_both_doubt_gives_a_warning_and_no_text(
    llm, monkeypatch, before, seconds, logprob, is_kept
):
    Ear(no_speech=0, logprob=logprob).install(monkeypatch)
    take_tones_for_speech(monkeypatch, doubted=slice(100, None))
    result = llm.transcribe((tones([*before, (6, 6 + seconds)]), RATE))
    assert (len(result.segments), bool(result.warnings)) == (len(before) + is_kept, not is_kept)


@needs_jfk
def test_soft_speech_over_hum_is_written_down_after_a_knock(llm):
    speech = read_audio(JFK, RATE)[0]
    samples = np.pad(0.005 * speech / speech.std(), 2 * RATE) + HUM[: len(speech) + 4 * RATE] / 40
    samples[4000:7200] += HISS[:3200] * 300
    assert words(llm.transcribe((samples, RATE), language="en").text).endswith(JFK_WORDS.partition("americans")[2])


@pytest.mark.parametrize("change", [1, 2, 7, 11])
def test_each_phrase_is_heard_in_its_own_language(llm, monkeypatch, change):
    Ear(english_from=change).install(monkeypatch)
    result = llm.transcribe((tones([(4 * n, 4 * n + 3) for n in range(12)]), RATE))
    assert result.text == " ".join(f"Tone {number}." for number in range(12)) and not result.warnings
    assert [segment.language for segment in result.segments] == ["de"] * change + ["en"] * (12 - change)
    assert result.language == "de"


@pytest.mark.parametrize(
    ("odds", "logprobs", "expected"),
    [
        ([{"fr": 0.55}, {"en": 0.85}], [{"fr": -1.43, "en": -1.39}, {"fr": -1.3, "en": -0.4}], ["fr", "en"]),
        ([{"fr": 0.6}, {"en": 0.4, "fr": 0.15}], [{"fr": -0.9, "en": -1.2}, {"fr": None, "en": -0.9}], ["fr"]),
        ([{"fr": 0.6}, {"en": 0.7, "fr": 0.02}], [{"fr": -0.9, "en": -1.2}, {"fr": None, "en": -0.9}], ["fr", "en"]),
    ],
    ids=["a near tie in the text", "a loop in a likely language", "a loop in an unlikely one"],
)
def test_a_language_is_chosen_by_its_odds_and_its_text_together(odds, logprobs, expected):
    """Each list has an entry for either half of the window. None stands for an answer that loops."""

    async def detect(half):
        return odds[half.start > 0]

    async def answer(half, language):
        logprob = logprobs[half.start > 0][language]
        return WindowAnswer(["words"], True, False, logprob is None, 0, logprob or 0, 1, 0, {})

    probabilities = np.repeat(np.float32([0.9, 0.1, 0.9]), [110, 30, 110])
    window = SpeechTrack.of_speech(np.zeros(8 * RATE, np.float32), probabilities).whole()
    runs = asyncio.run(LanguageSearch(detect, answer).runs(window, "fr", {"fr": 0.4, "en": 0.3}))
    assert [run.language for run in runs] == expected


def test_a_given_language_is_kept_with_a_warning_if_it_seems_wrong(llm, monkeypatch):
    Ear(english_from=0).install(monkeypatch)
    result = llm.transcribe((tones([(0.5, 3)]), RATE), language="de")
    assert result.text == "Garbled." and "the language may not be de" in result.warnings[0]


def test_the_language_is_detected_once_and_every_window_gets_it_with_the_prompt(llm, monkeypatch):
    ear = Ear().install(monkeypatch)
    result = llm.transcribe((tones(spans(20)), RATE), task="translate", prompt="Dear " * 300 + "Ödön")
    assert ear.prompts[0] == [OPENING] and len(ear.prompts) > 3 and result.language == "de"
    assert "only the last 223 are used" in result.warnings[0]
    for prompt in map(llm.get_tokenizer().decode, ear.prompts[1:]):
        assert re.fullmatch(r"<\|startofprev\|>( Dear)+ Ödön<\|startoftranscript\|><\|de\|><\|translate\|>", prompt)


@pytest.mark.parametrize("language", ["de", "German", "de-CH"])
def test_a_language_is_a_code_or_a_name(llm, monkeypatch, language):
    ear = Ear().install(monkeypatch)
    assert llm.transcribe(wav(tones([(0, 1)])), language=language).language == "de"
    assert [prompt[1] for prompt in ear.prompts] == [GERMAN]


@pytest.mark.parametrize(
    ("audio", "options", "message"),
    [
        ((HISS, RATE), {"language": "Klingon"}, "language must be one of af, am, .* not 'Klingon'"),
        ((HISS, RATE), {"langauge": "en"}, "did you mean 'language'"),
        ((HISS, RATE), {"task": "sing"}, "task must be one of"),
        ((HISS, RATE), {"temperature": -1}, "temperature must be"),
        ((HISS, RATE), {"prompt": "\ud800"}, "lone surrogate"),
        (HISS, {}, "need their rate"),
        ((np.array([0, np.nan, 0], np.float32), RATE), {}, "not finite"),
        (b"", {}, "the file is empty"),
    ],
)
def test_bad_input_is_refused_by_name(llm, audio, options, message):
    with pytest.raises(MiradaError, match=message):
        llm.transcribe(audio, **options)


def test_a_model_that_cannot_transcribe_says_so(tiny_llama):
    with LLM(tiny_llama, threads=1) as llm, pytest.raises(MiradaError, match="cannot transcribe"):
        llm.transcribe((HISS, RATE))


def test_the_blocking_call_works_inside_an_event_loop(llm):
    async def notebook():
        return llm.transcribe((np.zeros(RATE), RATE))

    assert asyncio.run(notebook()).duration == 1


def test_a_stream_grows_to_the_whole_and_a_cancelled_one_stops_the_engine(llm, monkeypatch):
    audio = tones(spans(20)), RATE

    async def follow():
        return [result async for result in engine.transcribe(audio)]

    async def leave():
        reader = asyncio.create_task(follow())
        await asyncio.to_thread(wait_until, lambda: metric(engine, "num_requests_running"))
        reader.cancel()
        await asyncio.wait([reader])

    take_tones_for_speech(monkeypatch)
    with AsyncLLM(MODEL, threads=1) as engine:
        asyncio.run(leave())
        wait_until(lambda: not metric(engine, "num_requests_running"))
        assert metric(engine, "generation_tokens") == 0 and metric(engine, "request_success") == 1
        Ear().install(monkeypatch)
        *earlier, last = asyncio.run(follow())
    assert last.segments == llm.transcribe(audio).segments and last.progress == last.duration
    assert len(earlier) > 2 and all(last.text.startswith(one.text) and not one.finished for one in earlier)


def test_work_in_order_is_bounded_and_goes_on_behind_a_slow_item():
    running, most, last_done = set(), [], asyncio.Event()

    async def work(number):
        running.add(number)
        most.append(len(running))
        await (last_done.wait() if number == 0 else asyncio.sleep(0))
        running.remove(number)
        if number == 19:
            last_done.set()
        return -number

    async def results():
        return [result async for result in in_order(work, range(20), 3)]

    assert asyncio.run(results()) == [(number, -number) for number in range(20)] and max(most) == 3


def test_the_command_takes_a_videos_sound_and_writes_subtitles(monkeypatch, tmp_path, capsys):
    Ear().install(monkeypatch)
    with av.open(tmp_path / "talk.mkv", "w") as out:
        pictures, sound = out.add_stream("mpeg4", 1, width=16, height=16), out.add_stream("flac", RATE, layout="mono")
        frame = av.AudioFrame.from_ndarray(tones([(0.5, 2), (3, 4)])[None], "flt", "mono")
        frame.sample_rate, frame.pts = RATE, 0
        out.mux(pictures.encode(av.VideoFrame(16, 16)) + pictures.encode() + sound.encode(frame) + sound.encode())
    assert run(["transcribe", str(tmp_path / "talk.mkv"), "--model", MODEL, "--format=srt", "--threads=1"]) == 0
    out, err = capsys.readouterr()
    cues = re.findall(r"\d\n00:00:(\d\d),(\d+) --> 00:00:(\d\d),(\d+)\n(.*)\n\n", out)
    assert [cue[4] for cue in cues] == ["Tone 0.", "Tone 1."]
    assert np.allclose(np.array([cue[:4] for cue in cues], int).reshape(-1, 2) @ [1, 0.001], [0.5, 2, 3, 4], atol=0.04)
    assert "Language: de." in err


def test_the_command_refuses_a_bad_file_before_it_looks_for_the_model(tmp_path, capsys):
    (tmp_path / "notes.txt").write_text("no sound")
    assert run(["transcribe", str(tmp_path / "notes.txt"), "--model", str(tmp_path / "absent")]) == 1
    assert re.fullmatch(r"mirada: .*notes.txt.*not audio.*\n", capsys.readouterr().err)


_MEASURE = """
import json, sys
import numpy as np
from mirada import LLM
from mirada.media.audio.opening import read_audio

once, random = read_audio(sys.argv[1], 16000)[0], np.random.default_rng(0)
samples, starts, at = np.empty(int(sys.argv[2]) * 16000, np.float32), [], 0
random.standard_normal(dtype=np.float32, out=samples)
samples *= 0.002
while at + len(once) <= len(samples):
    samples[at : at + len(once)] += once
    starts.append(at / 16000)
    at += len(once) + random.integers(32000)
with LLM(sys.argv[3], threads=1) as llm:
    result = llm.transcribe((samples, 16000), language="en")
peak = next(int(line.split()[1]) << 10 for line in open("/proc/self/status") if line.startswith("VmHWM"))
print(json.dumps([peak, starts, [(segment.start, segment.text) for segment in result.segments]]))
"""


def repeated(seconds):
    """The peak memory, when the speech starts each time, and the segments."""
    return json.loads(subprocess.check_output([sys.executable, "-c", _MEASURE, JFK, str(seconds), MODEL]))


@pytest.fixture(scope="module")
def ten_minutes():
    return repeated(600)


@needs_jfk
@pytest.mark.long
def test_ten_minutes_lose_and_repeat_no_sentence_and_do_not_drift(ten_minutes):
    _, starts, segments = ten_minutes
    text = words("".join(text for _, text in segments))
    assert [text.count(part) for part in ("my fellow", "can do for you ", "what you can do")] == [len(starts)] * 3
    openings = [start for start, text in segments if words(text).startswith("and so my")]
    assert len(openings) > len(starts) / 2 and all(min(abs(np.array(starts) - start)) < 3 for start in openings)


@needs_jfk
@pytest.mark.long
@pytest.mark.timeout(1800)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_an_hour_takes_the_memory_of_ten_minutes_and_its_samples(ten_minutes):
    assert repeated(3600)[0] <= ten_minutes[0] + 3600 * RATE * 4
