"""Resizing and hashing on several cores give what one core gives."""

import hashlib
import threading

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image

from mirada.core.media import Size
from mirada.core.utils import cores
from mirada.media.image import resizing

SIZES = st.builds(Size, st.integers(1, 150), st.integers(1, 150))


@settings(max_examples=300, deadline=None, derandomize=True, database=None)
@given(SIZES, SIZES, st.sampled_from(list(Image.Resampling)), st.integers(2, 8))
@example(Size(64, 48), Size(64, 32), Image.Resampling.BICUBIC, 8)
@example(Size(64, 48), Size(32, 48), Image.Resampling.BICUBIC, 8)
@example(Size(3, 400), Size(9, 200), Image.Resampling.BICUBIC, 3)
@example(Size(40, 1500), Size(32, 700), Image.Resampling.BICUBIC, 8)
@example(Size(40, 1500), Size(48, 100), Image.Resampling.BICUBIC, 8)
@example(Size(1280, 720), Size(1248, 96), Image.Resampling.LANCZOS, 8)
def test_the_pixels_are_pillows(source, size, resampling, threads):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (source.height, source.width, 3), np.uint8))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resizing, "LEAST_PART_PIXELS", 1)
        patch.setattr(resizing, "thread_count", lambda: threads)
        [found] = resizing.resized([picture], size, resampling, 1)
    assert np.array_equal(found, picture.resize(size, resampling))


def test_every_byte_counts_in_a_digest_in_parts(monkeypatch):
    monkeypatch.setattr(cores, "HASHED_PART_BYTES", 4)
    texts = [bytes(10), bytes(9), b"", *(bytes(place) + b"1" + bytes(9 - place) for place in range(10))]
    assert len({cores.content_digest("a", [text], in_parts=True) for text in texts}) == len(texts)
    assert cores.content_digest("a", [b"0123", b"45"], in_parts=False) == hashlib.sha256(b"'a'012345").digest()


def test_work_goes_on_while_another_request_holds_every_thread():
    release = threading.Event()
    held = [cores._pool().submit(release.wait) for _ in range(cores.thread_count())]
    try:
        assert cores.side_by_side(abs, [-1, -2, -3]) == [1, 2, 3]
        assert not any(future.done() for future in held)
    finally:
        release.set()
