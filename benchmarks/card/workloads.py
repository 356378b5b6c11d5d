"""What is timed. Every call gets inputs that the engine has not seen, and every engine gets the same ones."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

Prompt = dict[str, Any]


@dataclass(frozen=True)
class Workload:
    unit: str
    target: float
    """For an H100."""
    new_tokens: int
    warm_ups: int
    repeats: int


WORKLOADS = {
    "photo": Workload("ms", 20, 1, 3, 15),
    "again": Workload("ms", 6, 1, 3, 15),
    "prefill": Workload("tokens/s", 160_000, 1, 3, 15),
    "decode": Workload("tokens/s", 570, 256, 1, 3),
    "batch": Workload("tokens/s", 25_000, 256, 2, 3),
    "gallery": Workload("images/s", 160, 64, 2, 3),
    "video": Workload("ms", 65, 1, 2, 7),
}
READY = Workload("s", 15, 0, 0, 1)
TINY_NEW_TOKENS = 4


class Inputs:
    """A method for each workload gives the prompts of one call."""

    def __init__(self, name: str, tiny: bool, most_images: int) -> None:
        self._random = np.random.default_rng(list(name.encode()))
        self._tiny, self._most_images = tiny, most_images

    def photo(self) -> list[Prompt]:
        return [_ask("image", self._image(1280, 720))]

    def again(self, seen: Prompt) -> list[Prompt]:
        return [_ask("image", seen["multi_modal_data"]["image"].copy(), "Which colour is the most common?")]

    def prefill(self) -> list[Prompt]:
        return [self._text(96 if self._tiny else 4096)]

    def decode(self) -> list[Prompt]:
        return [self._text(32)]

    def batch(self) -> list[Prompt]:
        return [self._text(32) for _ in range(3 if self._tiny else 64)]

    def gallery(self) -> list[Prompt]:
        count = 3 if self._tiny else self._most_images
        return [_ask("image", self._image(640, 480)) for _ in range(count)]

    def video(self) -> list[Prompt]:
        count = 4 if self._tiny else 32
        frames = np.stack([self._pixels(640, 360) for _ in range(count)])
        timing = {"fps": 2.0, "duration": count / 2, "total_num_frames": count, "frames_indices": list(range(count))}
        return [_ask("video", (frames, timing | {"do_sample_frames": False, "video_backend": "opencv"}))]

    def _text(self, length: int) -> Prompt:
        return {"prompt_token_ids": self._random.integers(0, 256 if self._tiny else 100_000, length).tolist()}

    def _pixels(self, width: int, height: int) -> np.ndarray:
        shrink = 5 if self._tiny else 1
        return self._random.integers(0, 256, (height // shrink, width // shrink, 3), np.uint8)

    def _image(self, width: int, height: int) -> Image.Image:
        return Image.fromarray(self._pixels(width, height))


def _ask(kind: str, item: Any, question: str = "Describe what you see.") -> Prompt:
    media = f"<|vision_start|><|{kind}_pad|><|vision_end|>"
    prompt = f"<|im_start|>user\n{media}{question}<|im_end|>\n<|im_start|>assistant\n"
    return {"prompt": prompt, "multi_modal_data": {kind: item}}
