"""Frames that the user has decoded, timed by their metadata."""

import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.config.limits import Limits
from mirada.core.errors import RequestError
from mirada.core.media import Size, VideoProbe
from mirada.media.image.deferred import DeferredPicture
from mirada.media.image.item import ImageItem, Picture
from mirada.media.video.item import VideoItem, check_count, check_duration

KEYS = ("fps", "duration", "total_num_frames", "frames_indices", "do_sample_frames", "video_backend", "width", "height")
HOW_TO_PASS = (
    'pass (frames, {"fps": 30.0}), or for frames picked from a clip '
    '(frames, {"fps": 30.0, "frames_indices": [0, 15, 30], "total_num_frames": 45})'
)
_MAX_INDEX = 2**53  # Up to here, an integer is exact as a float.


class GivenFrames(VideoItem):
    def __init__(self, frames: Any, metadata: Mapping[str, Any], limits: Limits) -> None:
        check.names("video metadata key", metadata, KEYS)
        given = {key: metadata[key] for key in metadata if metadata[key] is not None}
        total = given.get("total_num_frames")
        if isinstance(total, float) and total.is_integer():
            given["total_num_frames"] = int(total)  # Qwen's own utilities give it as a float.
        _check_values(given)
        self._frames = _split(frames, limits)
        self._limits = limits
        indices = _indices(given, len(self._frames))
        duration = _duration(given, indices)
        check_duration(duration, limits)
        times = np.array(indices, np.float64) / float(given["fps"])
        length_is_known = "total_num_frames" in given or "duration" in given
        self.probe = VideoProbe(
            size=_common_size(self._frames, limits),
            times=times,
            duration=duration,
            sampled=not given["do_sample_frames"] if "do_sample_frames" in given else None,
            start=0.0 if length_is_known else float(times[0]),
            given=True,
        )

    def frames(self, times: Sequence[float]) -> Iterator[Picture]:
        for index in self._frame_indices(times):
            frame = self._frames[index]
            if _is_rgb_bytes(frame):
                yield DeferredPicture(self.probe.size, functools.partial(Image.fromarray, frame))
                continue
            if _is_float(frame) and 0 <= frame.min() <= frame.max() <= 1 and self._has_floats_above_one:
                frame = np.rint(frame).astype(np.uint8)  # This dark frame alone would be read as 0 to 1.
            yield ImageItem(frame, self._limits).decode()

    @functools.cached_property
    def _has_floats_above_one(self) -> bool:
        return any(_is_float(frame) and frame.max() > 1 for frame in self._frames)


def _is_rgb_bytes(frame: Any) -> bool:
    """Such a frame cannot be refused once its size is known, so its conversion can wait."""
    return isinstance(frame, np.ndarray) and frame.dtype == np.uint8 and frame.shape[2:] == (3,)


def _is_float(frame: Any) -> bool:
    return isinstance(frame, np.ndarray) and frame.dtype.kind == "f"


def _check_values(given: Mapping[str, Any]) -> None:
    if "fps" not in given:
        raise RequestError(f"the video metadata needs fps, since there is no default frame rate; {HOW_TO_PASS}", "fps")
    check.positive("fps", given["fps"])
    if "duration" in given:
        check.positive("duration", given["duration"])
    if "total_num_frames" in given:
        check.integer("total_num_frames", given["total_num_frames"], 1, _MAX_INDEX)
    if "do_sample_frames" in given:
        check.flag("do_sample_frames", given["do_sample_frames"])


def _indices(given: Mapping[str, Any], count: int) -> list[int]:
    if "frames_indices" not in given:
        _check_whole_clip(given, count)
        return list(range(count))
    name = "frames_indices"
    indices = given[name]
    if hasattr(indices, "tolist"):
        indices = indices.tolist()
    check.that(isinstance(indices, list | tuple | range), name, "a list of integers", indices)
    if len(indices) != count:
        raise RequestError(f"{name} has {len(indices)} entries for {count} frames", name)
    check.that(all(map(is_int, indices)), name, "a list of integers", indices)
    check.that(all(a <= b for a, b in itertools.pairwise(indices)), name, "in rising order", indices)
    total = given.get("total_num_frames", _MAX_INDEX)
    check.that(indices[0] >= 0, name, "at least 0", indices[0])
    check.that(indices[-1] < total, name, f"below total_num_frames ({total})", indices[-1])
    return [int(index) for index in indices]


def _check_whole_clip(given: Mapping[str, Any], count: int) -> None:
    if "total_num_frames" in given:
        name = "total_num_frames"
        is_whole = given[name] == count
    else:
        name = "duration"
        seconds = count / given["fps"]
        # A duration is often rounded, or is that of the sound.
        is_whole = given.get(name, seconds) <= seconds + max(1, 1 / given["fps"])
    if not is_whole:
        raise RequestError(
            f"{name} is {given[name]} but there are {count} frames at {given['fps']} fps; "
            "give frames_indices to say which frames they are",
            "frames_indices",
        )


def _duration(given: Mapping[str, Any], indices: list[int]) -> float:
    fps = float(given["fps"])
    if "total_num_frames" in given:
        return int(given["total_num_frames"]) / fps
    if "duration" in given:
        last = indices[-1] / fps
        check.that(
            given["duration"] >= last, "duration", f"at least the last frame's time ({last:g})", given["duration"]
        )
        return float(given["duration"])
    # Nothing says where the clip ends, so the last frame is taken to last as long as the others on average.
    steps = len(set(indices)) - 1
    mean_step = (indices[-1] - indices[0]) / steps if steps else 1
    return (indices[-1] + mean_step) / fps


def _split(frames: Any, limits: Limits) -> list[Any]:
    """Pictures, image files, or arrays that share the user's memory."""
    if not isinstance(frames, list | tuple):
        frames = _array(frames)
        if frames.ndim != 4:
            raise RequestError(
                "video frames are [frames, height, width, channels] or [frames, channels, height, width], "
                f"not {list(frames.shape)}"
            )
    if not len(frames):
        raise RequestError("the video has no frames")
    check_count(len(frames), limits)
    return [frame if isinstance(frame, Picture | bytes) else _array(frame) for frame in frames]


def _array(value: Any) -> np.ndarray:
    if isinstance(value, Picture) or not hasattr(value, "__array__"):
        raise RequestError(f"video frames are an array, or a list of PIL images or arrays, not {type(value).__name__}")
    try:
        return np.asarray(value)
    except (TypeError, RuntimeError) as error:
        raise RequestError(f"the array of frames cannot be read: {error}") from None


def _common_size(frames: list[Any], limits: Limits) -> Size:
    # Measuring an array converts it, so that is done once for each shape and type.
    sizes: dict[object, Size] = {}
    for number, frame in enumerate(frames):
        kind = number if isinstance(frame, Picture | bytes) else (frame.shape, frame.dtype)
        if kind not in sizes:
            size = ImageItem(frame, limits).probe.size
            sizes[kind] = size
            first = next(iter(sizes.values()))
            if size != first:
                raise RequestError(
                    f"video frames must have one size, but frame 0 is {first.width}x{first.height} "
                    f"and frame {number} is {size.width}x{size.height}"
                )
    return size
