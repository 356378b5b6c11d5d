"""Cuts a stream of sound into utterances as it arrives, and forgets all that is not part of one."""

from typing import NamedTuple

import numpy as np

from mirada.core.media import Samples
from mirada.tasks.transcription.detector import LEAST_PEAK, MOST_GAIN, SpeechDetector
from mirada.tasks.transcription.stretch import (
    FRAME,
    FRAME_SECONDS,
    LIKELY_SPEECH,
    MAYBE_SPEECH,
    Probabilities,
    SpeechTrack,
    Stretch,
)

# These are in seconds.
LONGEST = 28.0
LEAD = 1.0
"""So much is kept while nobody speaks, since the detector is sure of speech only after it has begun."""
SURE_PAUSE = 0.6
"""After so long, the words before a pause are all shown, even if the utterance goes on."""
PAUSES = {0.13: 1.4, 0.16: 0.6, 0.5: 0.4, 1.0: 0.1}
"""The pause that ends an utterance, by its share of the greatest length. A few words alone are easily misheard."""
EARLY_ONSET = 0.13
"""The end of a pause goes to the next utterance, whose first sound it may hold."""

LAST_SHARE = 0.1
"""So much of the longest utterance is not shown early, so that there is a choice of where to cut it."""


class Utterance(NamedTuple):
    sound: Stretch
    offset: float
    """The time in the stream from which the stretch counts its times."""


class UtteranceCutter:
    """No cut falls within the speech that `unfinished` has shown, so text needs no times to stay with its sound."""

    def __init__(self, window_seconds: float, filters: bool = True) -> None:
        """Unless it `filters`, all sound counts as speech, and the detector only says where to cut."""
        self._filters = filters
        self._detector = SpeechDetector()
        self._longest = int(min(LONGEST, window_seconds) / FRAME_SECONDS)
        self._samples: Samples = np.zeros(0, np.float32)
        self._probabilities: Probabilities = np.zeros(0, np.float32)
        self._peak = LEAST_PEAK / MOST_GAIN
        self._is_speaking = not filters
        # These count frames.
        self._dropped = 0
        self._scanned = 0
        self._shown = 0
        self._quiet = 0

    def feed(self, samples: Samples) -> list[Utterance]:
        """The utterances that these samples finish."""
        self._samples = np.concatenate([self._samples, samples])
        # A stream that has been soft all along is raised for the detector, as a soft recording is.
        self._peak = max(self._peak, float(np.abs(samples).max(initial=0)))
        return self._scan(self._detector.feed(max(1, LEAST_PEAK / self._peak) * samples))

    def finish(self) -> list[Utterance]:
        finished = self._scan(self._detector.finish())
        return finished + (self._cut(self._scanned) if self._is_speaking else [])

    @property
    def is_paused(self) -> bool:
        return self._quiet * FRAME_SECONDS >= SURE_PAUSE

    def unfinished(self, step: float) -> Utterance | None:
        """The utterance so far, if it has grown by `step` seconds since it was last shown."""
        unshown = self._scanned - self._shown
        pause_is_shown = (self._quiet - unshown) * FRAME_SECONDS >= SURE_PAUSE
        has_grown = not pause_is_shown and (self.is_paused or unshown * FRAME_SECONDS >= step)
        if not (self._is_speaking and has_grown) or self._scanned > (1 - LAST_SHARE) * self._longest:
            return None
        self._shown = self._scanned
        utterance = self._utterance(self._scanned)
        return utterance if utterance.sound.seconds else None

    def _scan(self, probabilities: Probabilities) -> list[Utterance]:
        self._probabilities = np.concatenate([self._probabilities, probabilities])
        finished = []
        while self._scanned < len(self._probabilities):
            probability = self._probabilities[self._scanned]
            self._scanned += 1
            self._quiet = self._quiet + 1 if self._filters and probability <= MAYBE_SPEECH else 0
            if not self._is_speaking:
                self._is_speaking = bool(probability > LIKELY_SPEECH)
                self._drop(max(0, self._scanned - min(round(LEAD / FRAME_SECONDS), self._longest // 2)))
                self._shown = self._scanned
            elif end := self._end():
                finished += self._cut(end)
        return finished

    def _end(self) -> int | None:
        """The frame at which to cut, if it is time to."""
        enough = np.interp(self._scanned / self._longest, list(PAUSES), list(PAUSES.values()))
        if self._quiet * FRAME_SECONDS >= enough:
            return self._scanned - min(self._quiet // 2, round(EARLY_ONSET / FRAME_SECONDS))
        if self._scanned < self._longest:
            return None
        whole = SpeechTrack.of_all(self._samples, self._probabilities[: self._scanned]).whole()
        earliest = max(self._shown * FRAME_SECONDS, whole.seconds / 2)
        return round(whole.pause_between(earliest, whole.seconds, whole.seconds) / FRAME_SECONDS)

    def _cut(self, end: int) -> list[Utterance]:
        utterance = self._utterance(end)
        self._drop(end)
        self._shown = 0
        self._is_speaking = not self._filters or bool((self._probabilities[: self._scanned] > LIKELY_SPEECH).any())
        return [utterance] if utterance.sound.seconds else []

    def _utterance(self, end: int) -> Utterance:
        make_track = SpeechTrack.of_speech if self._filters else SpeechTrack.of_all
        track = make_track(self._samples[: end * FRAME], self._probabilities[:end])
        return Utterance(track.whole(), self._dropped * FRAME_SECONDS)

    def _drop(self, frames: int) -> None:
        self._samples = self._samples[frames * FRAME :]
        self._probabilities = self._probabilities[frames:]
        self._scanned -= frames
        self._dropped += frames
