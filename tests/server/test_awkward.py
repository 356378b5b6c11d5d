"""Awkward files through a real server: each is read as its plain twin is, and not as its likely misreading."""

import base64
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

from tests import tiny
from tests.media.test_images import heic, png_claiming, saved
from tests.samples.clips import LOSSLESS, clip, remuxed
from tests.support.driving import noise
from tests.support.serving import refusal, serving

SCENE = noise(1, 6, 4).resize((96, 64), Image.Resampling.BICUBIC)
GREY = SCENE.convert("L")
FRAMES = [noise(seed, 4, 3).resize((64, 48)).convert("L").convert("RGB") for seed in range(8)]
NEGATIVES = [ImageOps.invert(frame) for frame in FRAMES]
INTRA = LOSSLESS | {"g": "1"}


@pytest.fixture(scope="module", params=["smolvlm", "qwen3_vl"])
def served(request, tmp_path_factory):
    with serving(tiny.build(request.param, tmp_path_factory.mktemp(request.param))) as running:
        yield running


def part(kind, data):
    """The stated type is always wrong."""
    return {"type": f"{kind}_url", f"{kind}_url": {"url": "data:image/jpg;base64," + base64.b64encode(data).decode()}}


def image(picture):
    return part("image", picture if isinstance(picture, bytes) else saved(picture))


def video(frames, fps=2, **more):
    return part("video", clip(frames, fps, **{"options": INTRA} | more))


def send(served, *parts):
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
    return served.post(messages=messages, max_tokens=1, logprobs=True, top_logprobs=20)


def answer(served, *parts):
    response = send(served, *parts)
    assert response.status_code == 200, response.text
    return response.json()


def look(served, *parts):
    top = answer(served, *parts)["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    return pytest.approx([entry["logprob"] for entry in top], abs=1e-4)


def stored_pixels(data):
    return Image.fromarray(np.asarray(Image.open(io.BytesIO(data)).convert("RGB")))


def plain(data):
    return image(data), image(stored_pixels(data)), image(ImageOps.invert(stored_pixels(data)))


def turned():
    exif = Image.Exif()
    exif[0x112] = 5
    data = saved(SCENE, "JPEG", exif=exif)
    return image(data), image(stored_pixels(data).transpose(Image.Transpose.TRANSPOSE)), image(stored_pixels(data))


def see_through():
    opaque = Image.fromarray(np.tile(np.arange(96) > 60, (64, 1)))
    hidden = Image.merge("RGBA", [*SCENE.split(), opaque.convert("L")])
    return image(hidden), image(Image.composite(SCENE, Image.new("RGB", SCENE.size, "white"), opaque)), image(SCENE)


def deep_grey():
    deep = np.asarray(GREY).astype(np.uint16) * 257
    return image(Image.fromarray(deep)), image(GREY), image(Image.fromarray(deep.clip(0, 255).astype(np.uint8)))


def rotated():
    stored = [frame.rotate(-90, expand=True) for frame in FRAMES]
    return video(stored, prepare=lambda stream: stream.set_display_rotation(90)), video(FRAMES), video(stored)


def variable_rate():
    """Most frames are in one short flash, which sampling by time passes over."""
    times = [0, *(n / 1000 for n in range(30, 90)), *(n / 8 for n in range(1, 31))]
    frames = [FRAMES[0], *[FRAMES[1]] * 60, *[FRAMES[0]] * 30]
    return video(frames, 23, times=times), video([FRAMES[0]] * 91, 23, times=times), video(frames, 23)


def trimmed():
    return part("video", remuxed(clip(FRAMES, 2, options=LOSSLESS), shift=-1)), video(FRAMES[2:]), video(FRAMES[:6])


TWINS = {
    "EXIF orientation": turned,
    "damaged EXIF": lambda: plain(saved(SCENE, "JPEG", exif=b"Exif\0\0" + bytes(range(7, 200)))),
    "transparency": see_through,
    "CMYK": lambda: plain(saved(SCENE.convert("CMYK"), "JPEG")),
    "16-bit grey": deep_grey,
    "AVIF": lambda: plain(saved(SCENE, "AVIF")),
    "HEIC": lambda: (image(heic(SCENE, quality=-1, chroma=444, matrix_coefficients=0)), image(SCENE), image(GREY)),
    "rotated video": rotated,
    "variable rate": variable_rate,
    "trimmed": trimmed,
    "WebM": lambda: (
        video(FRAMES, format="webm", codec="libvpx-vp9", options={"lossless": "1"}),
        video(FRAMES),
        video(NEGATIVES),
    ),
}


@pytest.mark.parametrize("name", TWINS)
def test_read_as_its_twin(served, name):
    awkward, twin, wrong = (look(served, item) for item in TWINS[name]())
    assert awkward.expected == twin
    assert awkward.expected != wrong


def specks(size):
    return [[image(Image.new("RGB", size, colour))] for colour in ("red", "grey")]


def brief(count, fps):
    return [[video(frames[:count], fps)] for frames in (FRAMES, NEGATIVES)]


PAIRS = {
    "one pixel": lambda: specks((1, 1)),
    "three pixels high": lambda: specks((22, 3)),
    "a strip": lambda: specks((4096, 18)),
    "one run of pixels in two shapes": lambda: (
        [image(SCENE)],
        [image(Image.frombytes("RGB", (64, 96), SCENE.tobytes()))],
    ),
    "the last of two of one size": lambda: ([image(SCENE), image(GREY)], [image(SCENE), image(SCENE)]),
    "the order of two": lambda: ([image(SCENE), image(GREY)], [image(GREY), image(SCENE)]),
    "one frame": lambda: brief(1, 1),
    "an odd count": lambda: brief(5, 2),
    "under a second": lambda: brief(6, 30),
    "two rates": lambda: ([video(FRAMES, 1)], [video(FRAMES, 30)]),
}


@pytest.mark.parametrize("name", PAIRS)
def test_told_apart(served, name):
    one, other = PAIRS[name]()
    first, second, again = (look(served, *parts) for parts in (one, other, one))
    assert first.expected == again
    assert first.expected != second


def test_what_is_dropped_is_in_the_warnings(served):
    pages = saved(SCENE, "TIFF", save_all=True, append_images=[GREY.copy()])
    assert [(entry["page"], entry["warnings"]) for entry in answer(served, image(pages))["media"]] == [(1, []), (2, [])]
    moving = saved(SCENE, "GIF", save_all=True, append_images=[GREY.copy()])
    film = clip(FRAMES, 4, options=INTRA, muxer={"movflags": "frag_keyframe+empty_moov"})
    for item, words in ((image(moving), "only one is used"), (part("video", film[: len(film) * 3 // 4]), "cut off")):
        assert words in " ".join(answer(served, item)["media"][0]["warnings"])


@pytest.mark.parametrize(
    ("kind", "data", "words"),
    [
        ("image", b"", "empty"),
        ("image", saved(SCENE, "JPEG")[:-300], "cut off"),
        ("image", png_claiming(20_000, 20_000), "media_limits.pixels"),
        ("video", bytes(range(256)) * 8, "not a video"),
    ],
    ids=["empty", "cut off", "400 megapixels", "no video"],
)
def test_a_refusal_names_the_part_and_hurts_no_other_request(served, kind, data, words):
    before = look(served, image(SCENE))
    error = refusal(send(served, image(SCENE), part(kind, data)))
    assert error["param"] == "messages[0].content[1]"
    assert words in error["message"]
    assert look(served, image(SCENE)).expected == before
