"""The prompts that are compared, in a form that both sides read. Their media is small, as the reference is slow."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from mirada.core.errors import RequestError
from mirada.core.media import Pixels, Samples, Size
from mirada.media.audio.opening import open_audio
from mirada.media.dummy import dummy_image, dummy_sound, dummy_video
from mirada.media.image.item import ImageItem, Picture
from mirada.media.video.opening import open_video

Messages = list[dict[str, Any]]

IMAGE_SIDE = 512
FRAME_SIDE = 256
FRAMES = 6
SOUND_SECONDS = 10
WITH_SOUND = "use_audio_in_video"
TEXT = "Is 12 > 3, señor? Add  45 and\n\n6.78, then say it in 中文."


class VideoClip(NamedTuple):
    frames: Pixels
    metadata: dict[str, Any]

    def described(self) -> dict[str, Any]:
        """The metadata as transformers takes it. The indices are copied, since it pads them in place."""
        fps, total, indices = (self.metadata[key] for key in ("fps", "total_num_frames", "frames_indices"))
        return {"fps": fps, "total_num_frames": total, "duration": total / fps, "frames_indices": list(indices)}


class Sound(NamedTuple):
    samples: Samples
    rate: int


@dataclass(frozen=True)
class Case:
    messages: Messages
    options: Mapping[str, Any] = field(default_factory=dict)
    """The processor's."""
    bare: str | None = None
    """The whole prompt, for a model that has no chat template."""

    def without_template(self, placeholders: Mapping[str, str]) -> "Case":
        """Its last message, with a placeholder for each item."""
        content = self.messages[-1]["content"]
        if not isinstance(content, str):
            content = "".join(part["text"] if "text" in part else placeholders[part["type"]] for part in content)
        return replace(self, bare=content)

    def with_text_as_context(self) -> "Case":
        """For a model that transcribes, whose template takes text only from the system."""
        system = {"role": "system", "content": self.text}
        return replace(self, messages=[system, {"role": "user", "content": self.media}])

    @property
    def media(self) -> list[dict[str, Any]]:
        lists = (message["content"] for message in self.messages if not isinstance(message["content"], str))
        return [part for parts in lists for part in parts if part["type"] != "text"]

    @property
    def text(self) -> str:
        """The text of the last message, for a model that has no chat template."""
        return "".join(part.get("text", "") for part in self.messages[-1]["content"])

    @property
    def modalities(self) -> set[str]:
        return {modality for part in self.media for modality in ("image", "video", "audio") if modality in part}

    @property
    def has_sound_in_video(self) -> bool:
        return any({"video", "audio"} <= part.keys() for part in self.media)


def ask(*parts: str | Picture | VideoClip | Sound | dict[str, Any], **options: Any) -> Case:
    """One user message."""
    return Case([{"role": "user", "content": list(map(_part, parts))}], options)


def cases_for(
    modalities: Collection[str], files: Sequence[tuple[str, Any]] = (), rate: int = 16_000
) -> dict[str, Case]:
    """`files` are modalities and contents, which take the place of made-up media. `rate` is the model's, for sound."""
    pictures = [_shrunk(ImageItem(data).decode(), IMAGE_SIDE) for modality, data in files if modality == "image"]
    clips = [_clip(data) for modality, data in files if modality == "video"]
    sounds = [_sound(data, rate) for modality, data in files if modality == "audio"]
    if len(pictures) > 2 or len(clips) > 1 or len(sounds) > 1:
        raise RequestError("at most two pictures, one video and one recording are compared")
    if lacking := {modality for modality, _ in files}.difference(modalities):
        raise RequestError(f"this model takes no {min(lacking)}")
    # No side is a multiple of a patch, so everything is resized.
    made_up = [Image.fromarray(dummy_image(size, seed)) for seed, size in enumerate([Size(205, 99), Size(61, 250)])]
    first, second = [*pictures, *made_up[len(pictures) :]]
    clip = clips[0] if clips else VideoClip(*dummy_video(Size(150, 90), FRAMES, fps=1.5))
    sound = sounds[0] if sounds else Sound(dummy_sound(4.321, rate), rate)
    cases = {
        "text": Case([{"role": "system", "content": "Be brief."}, {"role": "user", "content": TEXT}]),
        "image": ask(first, "What is this?"),
        "two images": ask("Compare", first, "with", second, "closely."),
        "video": ask(clip, "What happens?"),
        "image and video": ask("Is", clip, "about", second, "or not?"),
        "audio": ask(sound, "What is said?"),
        "image and audio": ask("Does", first, "go with", sound, "or not?"),
        "audio in video": ask(_part(clip) | {"audio": sound, WITH_SOUND: True}, "What is seen and heard?"),
    }
    if set(modalities) == {"audio"}:  # Such a model may need sound in every prompt.
        del cases["text"]
    return {name: case for name, case in cases.items() if case.modalities <= set(modalities)}


def _part(value: str | Picture | VideoClip | Sound | dict[str, Any]) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    kind = {str: "text", VideoClip: "video", Sound: "audio"}.get(type(value), "image")
    return {"type": kind, kind: value}


def _sound(data: Any, rate: int) -> Sound:
    """The file's first seconds."""
    audio = open_audio(data, rate)
    return Sound(audio.samples(range(min(audio.probe.samples, SOUND_SECONDS * rate))), rate)


def _clip(data: Any) -> VideoClip:
    """A few frames from all over the file, at an even rate."""
    video = open_video(data)
    times = video.probe.times
    duration = video.probe.duration
    count = min(FRAMES, len(times))
    frames = video.frames(times[np.arange(count) * len(times) // count].tolist())
    metadata = {"fps": count / duration, "total_num_frames": count, "frames_indices": list(range(count))}
    return VideoClip(np.stack([np.asarray(_shrunk(frame, FRAME_SIDE)) for frame in frames]), metadata)


def _shrunk(picture: Picture, side: int) -> Picture:
    picture = picture.copy()
    picture.thumbnail((side, side))
    return picture
