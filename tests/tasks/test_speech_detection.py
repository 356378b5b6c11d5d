"""The speech detector against its makers' program, and the cutting of recordings by its probabilities."""

import importlib.metadata
import itertools
import subprocess
import sys

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mirada.tasks.transcription.detector import SpeechDetector, detect_speech
from mirada.tasks.transcription.stretch import FRAME, FRAME_SECONDS, RATE, SpeechTrack, windows
from tests.samples.speaking import vowels


@pytest.fixture(autouse=True)
def one_thread():
    """Each of many small operations would wait for a busy core."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_the_probabilities_are_the_makers_in_pieces_of_any_size(monkeypatch):
    monkeypatch.setattr(SpeechDetector, "_levelled", lambda detector, frames: frames)
    sound = vowels(18)[:-100]
    program = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.jit")
    expected = torch.jit.load(program).audio_forward(torch.from_numpy(sound)[None], RATE)[0].numpy()
    assert expected.min() < 0.1 and expected.max() > 0.9
    detector = SpeechDetector()
    pieces = np.split(sound, [0, 1, 500, 512, 513, 1024, 9000])
    assert np.allclose(np.concatenate([*map(detector.feed, pieces), detector.finish()]), expected, atol=1e-4)
    assert np.allclose(detect_speech(sound), expected, atol=1e-4)


@pytest.mark.long
def test_the_makers_package_does_not_take_torchs_threads():
    code = """
import numpy, torch
from mirada.tasks.transcription.detector import detect_speech
torch.set_num_threads(3)
detect_speech(numpy.zeros(999, "float32"))
assert torch.get_num_threads() == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True)


def track_of(pattern, make=SpeechTrack.of_speech):
    """From the seconds of speech and of pause in turn. Each sample holds the number of its frame."""
    frames = [round(seconds / FRAME_SECONDS) for pair in pattern for seconds in pair]
    probabilities = np.repeat(np.float32([0.99, 0.01] * len(pattern)), frames)
    recording = np.repeat(np.arange(len(probabilities), dtype=np.float32), FRAME)[:-7]
    return make(recording, probabilities), probabilities > 0.5


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.floats(0.2, 10), st.floats(0.5, 2) | st.floats(2, 70)), min_size=1, max_size=20))
def test_all_speech_is_heard_once_and_uncut_and_long_pauses_are_not_heard(pattern):
    track, is_speech = track_of(pattern)
    cut = list(windows(track.whole(), 30))
    heard = [window.samples.astype(int) for window in cut]
    counts = np.bincount(np.concatenate(heard), minlength=len(is_speech))
    assert (counts[is_speech] == FRAME).all()
    is_near_speech = np.convolve(is_speech, np.ones(51))[25:-25] > 0
    assert not counts[~is_near_speech].any()
    for window, frames in zip(cut, heard, strict=True):
        assert 0 < window.seconds == len(frames) / RATE <= 30
        assert np.allclose(window.times, frames[[0, -1]] * FRAME_SECONDS, atol=FRAME_SECONDS + 1e-6)
    for before, _ in itertools.pairwise(heard):
        assert not is_speech[before[-1]]


@pytest.mark.parametrize("seconds", [0.1, 29.99, 30, 30.05, 61, 200])
def test_speech_without_pauses_is_all_used_in_few_windows(seconds):
    track, _ = track_of([(seconds, 0)])
    cut = list(windows(track.whole(), 30))
    assert np.array_equal(np.concatenate([window.samples for window in cut]), track.recording)
    assert len(cut) <= seconds / 25 + 1 and max(window.seconds for window in cut) <= 30


def test_sparse_speech_shares_windows():
    track, _ = track_of([(2, 20)] * 20)
    assert len(list(windows(track.whole(), 30))) == 2


@pytest.mark.parametrize(
    ("probability", "seconds", "is_kept"), [(0.8, 0.5, False), (0.95, 0.2, True), (0.6, 2, True), (0.4, 9, False)]
)
def test_a_doubtful_moment_is_speech_only_beside_other_speech(probability, seconds, is_kept):
    doubtful = [probability] * round(seconds / FRAME_SECONDS)
    probabilities = np.float32([*[0.99] * 20, *[0] * 20, 0.6, *[0] * 100, *doubtful])
    track = SpeechTrack.of_speech(np.zeros(len(probabilities) * FRAME, np.float32), probabilities)
    assert len(track.whole().speech()) == 2 + is_kept


def test_a_recording_that_is_soft_throughout_is_still_speech():
    assert (detect_speech(vowels(2) / 300) > 0.9).any()


@pytest.mark.parametrize("offset", [0, 0.3])
def test_soft_speech_after_loud_speech_is_found_in_a_file_and_in_a_stream(offset):
    sound = np.concatenate([5 * vowels(3), vowels(3) / 300]) + np.float32(offset)
    whole = detect_speech(sound)
    assert (whole[3 * RATE // FRAME :] > 0.9).any()
    detector = SpeechDetector()
    pieces = [*map(detector.feed, np.array_split(sound, 70)), detector.finish()]
    assert np.allclose(np.concatenate(pieces), whole, atol=1e-4)


def test_sound_that_is_left_out_is_named_unless_it_is_steady():
    hiss = np.random.default_rng(0).normal(0, 0.01, 6 * RATE).astype(np.float32)
    sound = np.concatenate([hiss, vowels(2), hiss, 3 * vowels(5), hiss])
    times = np.arange(-(-len(sound) // FRAME)) * FRAME_SECONDS
    probabilities = np.float32((times > 6) & (times < 8))
    sound[14 * RATE : 19 * RATE] += hiss[: 5 * RATE]
    assert np.allclose(SpeechTrack.of_speech(sound, probabilities).unheard(), [(14, 19)], atol=0.2)
    assert not SpeechTrack.of_all(sound, probabilities).unheard()


def test_without_the_filter_all_is_heard():
    track, _ = track_of([(0, 40), (2, 40)], SpeechTrack.of_all)
    assert np.array_equal(np.concatenate([window.samples for window in windows(track.whole(), 30)]), track.recording)
