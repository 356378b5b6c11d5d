"""Bounds, far above any model's, on the sizes that are used before a tensor's shape can contradict them."""

from mirada.checkpoint.config import Config, check

MOST_LAYERS = 1024
MOST_CHANNELS = 4096
"""The channels of a head, or the bands of a spectrum."""
MOST_WINDOW = 8192
"""The samples in a frame of sound, or the frames that are encoded together."""
MOST_SAMPLE_RATE = 192_000
MOST_FRAMES_IN_A_PATCH = 64


def bounded(config: Config, key: str, most: int, default: int | None = None) -> int:
    value = config.get(key, default)
    check.integer(config.path + key, value, 1, most)
    return int(value)
