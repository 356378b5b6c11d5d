"""Frames that come with their metadata."""

import numpy as np
import pytest

from mirada.core.errors import RequestError
from mirada.media.video.opening import open_video
from tests.samples.clips import SIZE, number_of, numbered

PICTURES = [numbered(n) for n in range(4)]
ARRAY = np.stack(PICTURES)


@pytest.mark.parametrize(
    "frames",
    [PICTURES, ARRAY, list(ARRAY), ARRAY.transpose(0, 3, 1, 2), ARRAY / 255, [PICTURES[0].convert("L"), *ARRAY[1:]]],
    ids=["pictures", "array", "arrays", "channels first", "floats", "mixed"],
)
def test_forms_of_frames(frames):
    video = open_video((frames, {"fps": 2}))
    assert (video.probe.size, video.probe.times.tolist(), video.probe.duration) == (SIZE, [0, 0.5, 1, 1.5], 2)
    pictures = list(video.frames([0, 1.5, 1.5]))
    assert [(p.mode, p.size, number_of(p)) for p in pictures] == [("RGB", SIZE, n) for n in (0, 3, 3)]


def test_a_dark_float_frame_has_the_scale_of_its_clip():
    frames = np.stack([np.full((8, 8, 3), value, np.float32) for value in (1, 200)])
    assert [p.getpixel((0, 0))[0] for p in open_video((frames, {"fps": 1})).frames([0, 1])] == [1, 200]


@pytest.mark.parametrize(
    ("metadata", "times", "duration", "sampled"),
    [
        ({"frames_indices": [10, 20, 30, 40], "total_num_frames": 90, "duration": 8.9}, [1, 2, 3, 4], 9, None),
        ({"frames_indices": np.arange(4) * 10, "duration": 7, "do_sample_frames": False}, [0, 1, 2, 3], 7, True),
        ({"frames_indices": [10, 20, 30, 30], "do_sample_frames": True}, [1, 2, 3, 3], 4, False),
        ({"frames_indices": [5] * 4, "video_backend": "pyav", "width": 9, "height": 9}, [0.5] * 4, 0.6, None),
        ({"frames_indices": None, "total_num_frames": 4, "duration": None}, [0, 0.1, 0.2, 0.3], 0.4, None),
    ],
)
def test_times(metadata, times, duration, sampled):
    video = open_video((ARRAY, {"fps": 10} | metadata))
    assert (video.probe.times.tolist(), video.probe.duration, video.probe.sampled) == (times, duration, sampled)
    assert [number_of(picture) for picture in video.frames(times)] == [times.index(time) for time in times]


@pytest.mark.parametrize(
    "item",
    [ARRAY, PICTURES, PICTURES[:2], PICTURES[0], (ARRAY, None), (ARRAY, {}), "data:video/jpeg;base64,AAAA,AAAA"],
    ids=range(7),
)
def test_there_is_no_default_rate(item):
    with pytest.raises(RequestError, match=r'no default frame rate; pass \(frames, \{"fps"'):
        open_video(item)


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        *(({"fps": fps}, "fps") for fps in (0, -1, float("nan"), float("inf"), "30", True, None)),
        ({"fps": 1e-9}, "limit of 86400 seconds"),
        ({"frame_indices": [0, 1, 2, 3]}, "did you mean 'frames_indices'"),
        ({"frames_indices": [0, 1, 2]}, "frames_indices has 3 entries for 4 frames"),
        ({"frames_indices": [0, 2, 1, 3]}, "frames_indices must be in rising order"),
        ({"frames_indices": [-1, 0, 1, 2]}, "frames_indices must be at least 0"),
        ({"frames_indices": [0, 1, 2, 4], "total_num_frames": 4}, "frames_indices must be below total_num_frames"),
        ({"frames_indices": [0, 1, 2, 2.5]}, "frames_indices must be a list of integers"),
        ({"frames_indices": 4}, "frames_indices must be a list of integers"),
        ({"frames_indices": [0, 1, 2, 90], "duration": 3}, "duration must be at least"),
        ({"total_num_frames": 90}, "give frames_indices"),
        ({"duration": 60}, "give frames_indices"),
        ({"duration": 0}, "duration must be"),
        ({"total_num_frames": 4.5}, "total_num_frames must be"),
        ({"do_sample_frames": "no"}, "do_sample_frames must be"),
    ],
)
def test_bad_metadata(metadata, message):
    with pytest.raises(RequestError, match=message):
        open_video((ARRAY, {"fps": 10} | metadata))


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "no frames"),
        (ARRAY[:0], "no frames"),
        (ARRAY[0], r"not \[48, 64, 3\]"),
        ("clip.mp4", "not str"),
        ([PICTURES[0], "frame.png"], "not str"),
        ([PICTURES[0], ARRAY[0, :32]], "frame 0 is 64x48 and frame 1 is 64x32"),
        (np.zeros((2, 8, 8, 5)), "channels"),
    ],
)
def test_bad_frames(frames, message):
    with pytest.raises(RequestError, match=message):
        open_video((frames, {"fps": 10}))


def test_a_whole_number_of_frames_may_be_a_float():
    assert open_video((np.zeros((4, 8, 8, 3), np.uint8), {"fps": 2, "total_num_frames": 4.0})).probe.duration == 2
