"""Turns the colours of an HDR frame into those of an ordinary screen.

FFmpeg's scaler can do so too, but takes seconds to build its table for each clip, and clips the highlights.
"""

import functools

import numpy as np
import numpy.typing as npt
from PIL.ImageFilter import Color3DLUT

# The numbers, in a frame's tags, of the two HDR curves and of the ordinary primaries.
PQ = 16
HLG = 18
BT_709 = 1

_Colours = npt.NDArray[np.float64]
"""[colours, 3]"""

_SIDE = 65  # This is the largest table that Pillow takes.
_WHITE_NITS = 203  # By ITU-R BT.2408, paper or a caption is so bright.
_KNEE = 0.75  # Up to this share of white, light is shown as it is.
_GAMMA = 2.4
_LUMINANCE = np.array([0.2627, 0.6780, 0.0593])
_FROM_BT_2020 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]])


@functools.cache
def tone_map(curve: int, wide_gamut: bool) -> Color3DLUT:
    """The table for frames with that curve, `PQ` or `HLG`. With `wide_gamut`, their primaries are BT.2020's."""
    steps = np.linspace(0, 1, _SIDE)
    blue, green, red = np.meshgrid(steps, steps, steps, indexing="ij")
    signal = np.stack([red, green, blue], axis=-1).reshape(-1, 3)
    light = (_pq_nits(signal) if curve == PQ else _hlg_nits(signal)) / _WHITE_NITS
    if wide_gamut:
        light = np.maximum(light @ _FROM_BT_2020.T, 0)
    return Color3DLUT(_SIDE, (_rolled_off(light) ** (1 / _GAMMA)).astype(np.float32))


def _pq_nits(signal: _Colours) -> _Colours:
    """The constants of both curves are those of ITU-R BT.2100."""
    power = signal ** (1 / 78.84375)
    return 10_000 * (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)


def _hlg_nits(signal: _Colours) -> _Colours:
    """On the reference screen, whose peak is 1,000 nits."""
    scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
    nits: _Colours = 1000 * (scene @ _LUMINANCE)[:, None] ** 0.2 * scene
    return nits


def _rolled_off(light: _Colours) -> _Colours:
    """Squeezes all that is above the knee in below 1. A colour's channels are scaled alike, so it keeps its hue."""
    peak = np.maximum(light.max(axis=1, keepdims=True), _KNEE)
    over = (peak - _KNEE) / (1 - _KNEE)
    shown: _Colours = light * (_KNEE + (1 - _KNEE) * over / (1 + over)) / peak
    return shown
