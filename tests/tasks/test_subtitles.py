"""How words become cues, and how `mirada transcribe` turns a folder into subtitles."""

import io
import itertools
import json
import random
import sys
import unicodedata

import pytest

from mirada.cli.main import run
from mirada.tasks.transcription.records import Segment, Word
from mirada.tasks.transcription.subtitles import cues
from tests.samples.recordings import wav
from tests.samples.speaking import MODEL, Ear, tones


def segment(words, timed=True):
    text = "".join(word.word for word in words)
    return Segment(words[0].start, words[-1].end, text, [], 0, 0, 0, 0, 0, "en", words if timed else None)


def spoken(texts, seconds=0.3, pauses=None):
    """At an even pace, with a pause before each word whose index is in `pauses`."""
    words, time = [], 0.0
    for index, text in enumerate(texts):
        time += (pauses or {}).get(index, 0)
        words.append(Word(time, time + seconds, text, 1))
        time += seconds
    return words


def lines_of(texts, **pace):
    return [cue.lines for cue in cues([segment(spoken(texts, **pace))], 1000)]


def spaced(text):
    return [f" {word}" for word in text.split()]


VOCABULARIES = [
    [*spaced("a to the, river. Dr. wonderful internationalisation? (so) 3.5 well-known"), " " + "x" * 100, "\n\n", ""],
    [*"今日は天気がいいですね", "。", "、", "「", "」", "ちょ", "っ", "コー", " AI", "長" * 30],
    ["ส", "วั", "ส", "ด", "ี", "ครับ", " ", "เ", "ป็น", "น้", "ำ"],
]


@pytest.mark.parametrize("seed", range(60))
def test_any_speech_keeps_its_text_and_the_limits(seed):
    chance = random.Random(seed)
    words, time = [], 0.0
    for text in chance.choices(VOCABULARIES[seed % 3], k=chance.randint(1, 200)):
        start = time + chance.choices([0, 0.4, 2, 30], [90, 6, 3, 1])[0]
        time = start + chance.choices([0, 0.1, 0.5, 9], [5, 60, 34, 1])[0]
        words.append(Word(start, time, text, 1))
    segments = [segment(words[first : first + 17], timed=seed % 4 > 0) for first in range(0, len(words), 17)]
    found = cues(segments, time + 5)
    lines = [line for cue in found for line in cue.lines]
    assert "".join("".join(lines).split()) == "".join("".join(word.word for word in words).split())
    assert all(0 < len(line) <= 42 and line == " ".join(line.split()) for line in lines)
    assert all(len(cue.lines) <= 2 and 0 < cue.end - cue.start <= 7 + 1e-9 for cue in found)
    assert all(one.end <= following.start for one, following in itertools.pairwise(found))


def test_cues_end_with_sentences_and_lines_at_commas():
    text = "We met Dr. Smith at noon. He had walked all the way from the station, and he was very tired."
    text += " Then it rained hard."
    assert lines_of(spaced(text)) == [
        ["We met Dr. Smith at noon."],
        ["He had walked all the way from", "the station, and he was very tired."],
        ["Then it rained hard."],
    ]
    text = "When the long night was over, nobody in the town could say why."
    assert lines_of(spaced(text)) == [["When the long night was over,", "nobody in the town could say why."]]


def test_a_cue_begins_with_its_first_word_and_spans_no_long_pause():
    words = spoken(spaced("and the winner is you"), pauses={0: 15, 4: 3})
    first, second = cues([segment(words)], 60)
    assert (first.start, first.end, first.lines) == (15, words[3].end, ["and the winner is"])
    assert (second.start, second.end) == (words[4].start, words[4].start + 1)


def test_japanese_has_shorter_lines_that_begin_with_a_whole_letter():
    lines = list(itertools.chain(*lines_of(list("「ちょっと、コーヒーをのみましょう」" * 9), seconds=0.1)))
    assert max(map(len, lines)) <= 21
    assert not [line for line in lines if line[0] in "ょっー、」" or line[-1] == "「"]


def test_thai_is_parted_at_its_spaces_and_never_before_a_mark():
    phrase = "วันนี้อากาศดีมากเราจึงออกไป"
    assert set(itertools.chain(*lines_of(list(f"{phrase} " * 6), seconds=0.05))) == {phrase}
    for line in itertools.chain(*lines_of(list(phrase * 9), seconds=0.05)):
        assert unicodedata.category(line[0]) == "Lo" and line[-1] not in "เไ"


@pytest.fixture
def transcribe(monkeypatch, tmp_path, capsys):
    ear = Ear().install(monkeypatch)
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        """Also says whether the model was asked anything."""
        ear.prompts.clear()
        status = run(["transcribe", *arguments, "--model", MODEL, "--threads=1"])
        return status, *capsys.readouterr(), bool(ear.prompts)

    return command


ONE_TONE = "1\n00:00:00,480 --> 00:00:01,996\nTone 0.\n\n"


def test_a_folder_becomes_subtitles_and_resumes(transcribe, tmp_path):
    (tmp_path / "talks/old").mkdir(parents=True)
    for name in ("a.wav", "old/b.wav"):
        (tmp_path / "talks" / name).write_bytes(wav(tones([(0.5, 2)], seconds=3)))
    (tmp_path / "talks/cover.jpg").write_bytes(b"\xff\xd8")
    (tmp_path / "talks/broken.mp3").write_bytes(b"no sound")
    status, _, err, _ = transcribe("talks", "--output", "out")
    assert status == 1 and "'broken.mp3' was not transcribed" in err and "1 .jpg" in err
    written = {str(path.relative_to(tmp_path)): path.read_text() for path in tmp_path.glob("out/**/*.srt")}
    assert written == {"out/a.srt": ONE_TONE, "out/old/b.srt": ONE_TONE}

    (tmp_path / "talks/broken.mp3").unlink()
    (tmp_path / "out/a.srt").write_text("corrected")
    for format in ("srt", "json"):
        status, _, _, asked = transcribe("talks", "--output", "out", "--format", format, "--word-timestamps")
        assert (status, asked) == (0, False)
    assert (tmp_path / "out/a.srt").read_text() == "corrected"
    [heard] = json.loads((tmp_path / "out/a.json").read_text())["segments"]
    assert [word["word"] for word in heard["words"]] == [" Tone", " 0."]
    assert (heard["words"][0]["start"], heard["words"][1]["end"]) == (0.48, 1.996)


def test_other_settings_start_anew_with_overwrite_and_keep_rows_with_force(transcribe, tmp_path):
    for name in ("a.wav", "b.wav"):
        (tmp_path / name).write_bytes(wav(tones([(0.5, 2)], seconds=3)))
    transcribe("a.wav", "b.wav", "--output", "out", "--language=en")
    assert "Garbled" in (tmp_path / "out/a.srt").read_text()
    status, _, err, _ = transcribe("a.wav", "--output", "out")
    assert status == 1 and "--overwrite makes them anew" in err
    # The row of b.wav must not outlive the settings that made it.
    for name in ("a", "b"):
        transcribe(f"{name}.wav", "--output", "out", "--overwrite")
        assert (tmp_path / f"out/{name}.srt").read_text() == ONE_TONE
    status, _, err, asked = transcribe("a.wav", "b.wav", "--output", "out", "--translate", "--force")
    assert (status, asked) == (0, False) and "2 recordings stay as" in err


def test_stdin_and_what_needs_a_folder(transcribe, monkeypatch, tmp_path):
    sound = wav(tones([(0.5, 2)], seconds=3))
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(sound)))
    assert transcribe("-", "--format=srt")[:2] == (0, ONE_TONE)
    (tmp_path / "a.wav").write_bytes(sound)
    (tmp_path / "a.srt").write_text("mine")
    assert "exists" in transcribe("a.wav", "--output", "a.srt")[2]
    assert (tmp_path / "a.srt").read_text() == "mine"
    for arguments in (["."], ["*.wav"], ["a.wav", "a.wav"]):
        assert "--output FOLDER" in transcribe(*arguments)[2]
