"""Work that is spread over several cores gives what one core would."""

import copy
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest
from PIL import Image

from mirada.core.media import Size
from mirada.core.utils.cores import BackgroundWork, thread_count
from mirada.media.image.deferred import DeferredPicture
from mirada.media.image.resizing import resized_groups
from tests.support.driving import noise


@pytest.mark.parametrize(("count", "group"), [(1, 2), (2, 2), (37, 2), (5, 1)])
@pytest.mark.parametrize("size", [Size(64, 32), Size(50, 40)], ids=["resized", "as it is"])
def test_groups_hold_pillows_pixels_in_order(count, group, size):
    pictures = [noise(seed, 50, 40) for seed in range(count)]
    groups = list(resized_groups(iter(pictures), size, Image.Resampling.BICUBIC, count, group))
    assert [len(frames) for frames in groups] == [min(group, count - first) for first in range(0, count, group)]
    assert all(frames.flags.writeable for frames in groups)
    expected = [picture.resize(size, Image.Resampling.BICUBIC) for picture in pictures]
    np.testing.assert_array_equal(np.concatenate(groups), np.stack(expected))


def test_a_deferred_picture_is_made_once_and_copies_as_any_other():
    made = []
    picture = DeferredPicture(Size(50, 40), lambda: made.append(1) or noise(0, 50, 40))
    assert (picture.mode, picture.size, made) == ("RGB", (50, 40), [])
    [frames] = resized_groups([picture] * 8, Size(50, 40), Image.Resampling.BICUBIC, 8, 8)
    for pixels in (*frames, picture.copy(), copy.deepcopy(picture), pickle.loads(pickle.dumps(picture))):
        np.testing.assert_array_equal(pixels, noise(0, 50, 40))
    assert made == [1]


def test_a_caller_never_waits_behind_the_work_of_others():
    release = threading.Event()
    others = [BackgroundWork(release.wait) for _ in range(thread_count())]
    try:
        assert BackgroundWork(threading.get_ident).result() == threading.get_ident()
    finally:
        release.set()
    assert all(work.result() for work in others)


def printed(script):
    imports = "import atexit, os, threading\nfrom mirada.core.utils.cores import BackgroundWork, side_by_side\n"
    return subprocess.run([sys.executable, "-c", imports + script], capture_output=True, text=True, check=True).stdout


def test_a_fork_has_threads_of_its_own():
    script = """
from mirada.core.utils.cores import thread_count
all_started = threading.Barrier(thread_count())
side_by_side(lambda part: all_started.wait() if part else None, range(thread_count() + 1))
if os.fork() == 0:
    taken = threading.Event()
    BackgroundWork(taken.set)
    print(taken.wait(30), flush=True)
    os._exit(0)
os.wait()
"""
    assert printed(script) == "True\n"


def test_work_is_still_done_after_the_main_thread_has_ended():
    script = "atexit.register(lambda: print(side_by_side(abs, [-1, -2]), BackgroundWork(int).result()))"
    assert printed(script) == "[1, 2] 0\n"
