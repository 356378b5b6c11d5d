"""Made-up media, for measuring and checking a model without a user's files. It enters as any user's item would."""

from typing import Any

import numpy as np

from mirada.core.media import Pixels, Samples, Size


def dummy_image(size: Size, seed: int = 0) -> Pixels:
    """[height, width, 3]: smooth waves of colour, different for each seed and in each corner."""
    grid = np.mgrid[: size.height, : size.width].astype(np.float32)[..., None]
    rows, columns = grid / max(size)
    across, down, phase = np.random.default_rng(seed).uniform(2, 20, (3, 3)).astype(np.float32)
    pixels: Pixels = (127.5 + 127 * np.sin(across * columns + down * rows**2 + phase)).astype(np.uint8)
    return pixels


def dummy_sound(seconds: float, rate: int, seed: int = 0) -> Samples:
    """A rising tone over noise, swelling and fading, so that every band has power and no two moments are alike."""
    random = np.random.default_rng(seed)
    time = np.arange(round(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * (random.uniform(200, 600) + 200 * time) * time)
    noise = random.normal(0, 0.02, len(time))
    swell = 1.1 + np.sin(5 * time)
    samples: Samples = ((0.2 * tone + noise) * swell).astype(np.float32)
    return samples


def dummy_video(size: Size, count: int, fps: float) -> tuple[Pixels, dict[str, Any]]:
    """Frames with their metadata, since no video is accepted without."""
    frames = np.stack([dummy_image(size, seed) for seed in range(count)])
    metadata = {
        "fps": fps,
        "duration": count / fps,
        "total_num_frames": count,
        "frames_indices": list(range(count)),
        "do_sample_frames": False,
    }
    return frames, metadata
