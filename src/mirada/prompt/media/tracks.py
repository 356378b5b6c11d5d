"""vLLM's way to give a video's sound: as one more audio item, which has no placeholder in the prompt."""

import dataclasses
import re
from collections.abc import Callable

from mirada.prompt.media.items import MediaInput
from mirada.prompt.media.options import MediaOptions


def with_soundtracks(
    media: list[MediaInput], options: MediaOptions, prompt_text: Callable[[], str]
) -> list[MediaInput]:
    """Gives each video its audio item, if there is one to spare for each. They go in the order of the prompt."""
    videos = [given for given in media if given.modality == "video"]
    sounds = [given for given in media if given.modality == "audio"]
    if not (videos and sounds and options.layout.wants_sound(options.processor)):
        return media
    video = options.layout.placeholders["video"]
    audio = options.layout.placeholders["audio"]
    either = f"{re.escape(video)}|{re.escape(audio)}"
    text = prompt_text()
    placeholders = re.findall(either, text)
    if placeholders.count(video) != len(videos) or placeholders.count(audio) > len(sounds):
        # The prompt is expanded already, so each item is a run of such tokens.
        placeholders = [video if video in run else audio for run in re.findall(f"(?:{either})++", text)]
    if len(placeholders) != len(sounds) or placeholders.count(video) != len(videos):
        return media

    soundtracks = []
    recordings = []
    for sound, placeholder in zip(sounds, placeholders, strict=True):
        if placeholder == video:
            soundtracks.append(sound)
        else:
            recordings.append(sound)
    others = [given for given in media if given.modality not in ("video", "audio")]
    with_sound = [dataclasses.replace(given, sound=sound) for given, sound in zip(videos, soundtracks, strict=True)]
    return others + with_sound + recordings
