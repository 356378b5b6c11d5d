"""vLLM's way to give a video's sound: as one more audio item, which has no placeholder in the prompt."""

import dataclasses
import re
from collections.abc import Callable, Sequence

from mirada.prompt.items import MediaInput
from mirada.prompt.options import Options


def with_tracks(media: Sequence[MediaInput], options: Options, text: Callable[[], str]) -> Sequence[MediaInput]:
    """Gives each video its audio item, if there is one to spare for each. They go in the order of the prompt."""
    videos, sounds = ([item for item in media if item.modality == modality] for modality in ("video", "audio"))
    if not (videos and sounds and options.layout.wants_sound(options.processor)):
        return media
    video, audio = options.layout.placeholders["video"], options.layout.placeholders["audio"]
    mark, prompt = f"{re.escape(video)}|{re.escape(audio)}", text()
    marks = re.findall(mark, prompt)
    if marks.count(video) != len(videos) or marks.count(audio) > len(sounds):  # expanded already: a run for each item
        marks = [video if video in run else audio for run in re.findall(f"(?:{mark})++", prompt)]
    if len(marks) != len(sounds) or marks.count(video) != len(videos):
        return media
    tracks = (sound for sound, mark in zip(sounds, marks, strict=True) if mark == video)
    return [
        *(item for item in media if item.modality not in ("video", "audio")),
        *(dataclasses.replace(item, sound=track) for item, track in zip(videos, tracks, strict=True)),
        *(sound for sound, mark in zip(sounds, marks, strict=True) if mark == audio),
    ]
