"""Silero's voice activity detector, which rates every 32 ms of sound. It takes the sound in pieces of any size."""

import functools
import importlib.metadata
from collections.abc import Callable

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from mirada.core.media import Samples
from mirada.tasks.transcription.stretch import FRAME, Probabilities

CONTEXT = 64
"""The network sees so many samples before a frame too, and mirrors as many after it."""
HOP = 128
STRIDES = (1, 2, 2, 1)
MOST_FRAMES = 512
"""So many are computed at once, which keeps the work in the processor's cache."""
LEAST_PEAK = 0.1
MOST_GAIN = 300
"""The network misses soft speech, above all after loud speech, so soft sound is raised to that peak for it."""
PEAK_FRAMES = 31
"""A frame's gain follows the peak of so many that end with it, which are about a second."""


class SpeechDetector:
    """One serves one recording or stream, at 16 kHz. Its memory is constant."""

    def __init__(self) -> None:
        self._network = _network()
        self._unread = np.zeros(CONTEXT, np.float32)
        """The context of the next frame, and as much of that frame as has come."""
        self._state: tuple[Tensor, Tensor] | None = None
        self._peaks = torch.zeros(PEAK_FRAMES - 1)

    def feed(self, samples: Samples) -> Probabilities:
        """The probability of speech in each frame that these samples complete."""
        found = [np.zeros(0, np.float32)]
        for first in range(0, len(samples), MOST_FRAMES * FRAME):
            sound = np.concatenate([self._unread, samples[first : first + MOST_FRAMES * FRAME]], dtype=np.float32)
            count = (len(sound) - CONTEXT) // FRAME
            self._unread = sound[count * FRAME :]
            if count:
                frames = torch.from_numpy(sound).unfold(0, CONTEXT + FRAME, FRAME)
                probabilities, self._state = self._network(self._levelled(frames), self._state)
                found.append(probabilities.numpy())
        return np.concatenate(found)

    def finish(self) -> Probabilities:
        """That of the last frame, if it is incomplete."""
        return self.feed(np.zeros((CONTEXT - len(self._unread)) % FRAME, np.float32))

    def _levelled(self, frames: Tensor) -> Tensor:
        """[frames, samples], without any constant offset, which would hide speech too."""
        centred = frames - frames.mean(dim=1, keepdim=True)
        peaks = torch.cat([self._peaks, centred.abs().amax(dim=1)])
        self._peaks = peaks[len(frames) :]
        recent = peaks.unfold(0, PEAK_FRAMES, 1).amax(dim=1, keepdim=True)
        return centred * (LEAST_PEAK / recent).clamp(1, MOST_GAIN)


def detect_speech(recording: Samples, check: Callable[[], object] = lambda: None) -> Probabilities:
    """The probability of speech in each frame that a recording has begun. `check` can end the work by raising."""
    detector = SpeechDetector()
    found = []
    for first in range(0, len(recording), MOST_FRAMES * FRAME):
        check()
        found.append(detector.feed(recording[first : first + MOST_FRAMES * FRAME]))
    return np.concatenate([*found, detector.finish()])


class _SileroNetwork:
    """A spectrum, four convolutions and an LSTM. Only the LSTM has to take the frames in turn."""

    def __init__(self, weights: dict[str, Tensor]) -> None:
        self._weights = weights
        width = weights["lstm_cell.weight_hh"].shape[1]
        self._lstm = torch.nn.LSTM(width, width, device="meta")
        cell = {name: value for name, value in weights.items() if name.startswith("lstm_cell.")}
        self._lstm.load_state_dict({f"{name.partition('.')[2]}_l0": cell[name] for name in cell}, assign=True)

    @torch.inference_mode()
    def __call__(self, frames: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """[frames, CONTEXT + FRAME] -> [frames], and the LSTM's state after them."""
        basis = self._weights["stft_conv.weight"].squeeze(1)
        windows = functional.pad(frames, (0, CONTEXT), "reflect").unfold(1, basis.shape[1], HOP)
        x = torch.hypot(*functional.linear(windows, basis).chunk(2, dim=2))
        for number, stride in enumerate(STRIDES, 1):
            # A frame has at most four steps, for which a plain product is several times faster than `conv1d`.
            neighbours = functional.pad(x, (0, 0, 1, 1)).unfold(1, 3, stride).flatten(2)
            x = self._linear(f"conv{number}", neighbours).relu_()
        x, after = self._lstm(x, state)
        return self._linear("final_conv", x.relu()).sigmoid().flatten(), after

    def _linear(self, name: str, x: Tensor) -> Tensor:
        return functional.linear(x, self._weights[f"{name}.weight"].flatten(1), self._weights[f"{name}.bias"])


@functools.cache
def _network() -> _SileroNetwork:
    # The package is never imported, since that would set torch to one thread for the whole process.
    path = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad_16k.safetensors")
    return _SileroNetwork(load_file(str(path)))
