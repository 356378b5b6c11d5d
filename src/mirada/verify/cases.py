"""The prompts that are compared, in a form that both sides read. Their media is small, as the reference is slow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mirada.core.errors import RequestError
from mirada.core.media import Pixels, Size
from mirada.media.dummy import dummy_image, dummy_video
from mirada.media.image import ImageItem, Picture
from mirada.media.video import open_video

Messages = list[dict[str, Any]]

IMAGE_SIDE, FRAME_SIDE, FRAMES = 512, 256, 6
TEXT = "Is 12 > 3, señor? Add  45 and\n\n6.78, then say it in 中文."


class Clip(NamedTuple):
    frames: Pixels
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Case:
    messages: Messages
    options: Mapping[str, Any] = field(default_factory=dict)
    """The processor's."""

    @property
    def media(self) -> list[dict[str, Any]]:
        lists = (message["content"] for message in self.messages if not isinstance(message["content"], str))
        return [part for parts in lists for part in parts if part["type"] != "text"]

    @property
    def modalities(self) -> set[str]:
        return {part["type"] for part in self.media}


def ask(*parts: str | Picture | Clip, **options: Any) -> Case:
    """One user message."""
    kinds = ("text" if isinstance(part, str) else "video" if isinstance(part, Clip) else "image" for part in parts)
    content = [{"type": kind, kind: part} for kind, part in zip(kinds, parts, strict=True)]
    return Case([{"role": "user", "content": content}], options)


def cases_for(modalities: Collection[str], files: Sequence[tuple[str, Any]] = ()) -> dict[str, Case]:
    """`files` are modalities and contents, which take the place of made-up media."""
    pictures = [_shrunk(ImageItem(data).decode(), IMAGE_SIDE) for modality, data in files if modality == "image"]
    clips = [_clip(data) for modality, data in files if modality == "video"]
    if len(pictures) > 2 or len(clips) > 1:
        raise RequestError("at most two pictures and one video are compared")
    if lacking := {modality for modality, _ in files}.difference(modalities):
        raise RequestError(f"this model takes no {min(lacking)}")
    # No side is a multiple of a patch, so everything is resized.
    made_up = [Image.fromarray(dummy_image(size, seed)) for seed, size in enumerate([Size(205, 99), Size(61, 250)])]
    first, second = [*pictures, *made_up[len(pictures) :]]
    clip = clips[0] if clips else Clip(*dummy_video(Size(150, 90), FRAMES, fps=1.5))
    cases = {
        "text": Case([{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]),
        "image": ask(first, "What is this?"),
        "two images": ask("Compare", first, "with", second, "closely."),
        "video": ask(clip, "What happens?"),
        "image and video": ask("Is", clip, "about", second, "or not?"),
    }
    return {name: case for name, case in cases.items() if case.modalities <= set(modalities)}


def _clip(data: Any) -> Clip:
    """A few frames from all over the file, at an even rate."""
    video = open_video(data)
    times, duration = video.probe.times, video.probe.duration
    count = min(FRAMES, len(times))
    frames = video.frames(times[np.arange(count) * len(times) // count].tolist())
    metadata = {"fps": count / duration, "total_num_frames": count, "frames_indices": list(range(count))}
    return Clip(np.stack([np.asarray(_shrunk(frame, FRAME_SIDE)) for frame in frames]), metadata)


def _shrunk(picture: Picture, side: int) -> Picture:
    picture = picture.copy()
    picture.thumbnail((side, side))
    return picture
