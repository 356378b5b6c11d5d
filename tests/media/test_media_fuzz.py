"""Valid files of every format, spoilt at random or cut off, through the whole way from bytes to a prompt."""

import base64
import contextlib
import io
import random
import tracemalloc
from collections import Counter
from urllib.parse import quote_from_bytes, unquote_to_bytes

import pytest

from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.media import endings
from mirada.media.audio.opening import open_audio
from mirada.media.fetch import sources
from mirada.media.fetch.sources import read_source
from mirada.media.fetch.urls import show_source
from mirada.media.identify import identify
from mirada.media.image.item import ImageItem
from mirada.media.video.opening import open_video, timed_jpeg_frames
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from tests.samples.formats import FORMATS, mutated, valid
from tests.support.prompting import tiny_folder

pytestmark = pytest.mark.filterwarnings("ignore")  # Pillow's, about damaged metadata

# These streams state no length, and have no mark at their end.
BARE = ("h264", "hevc", "ac3")


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    settings = Settings(
        media_limits={"pixels": 4_000_000, "audio_seconds": 60},
        mm_processor_kwargs={"use_audio_in_video": True, "num_frames": 4, "min_pixels": 784, "max_pixels": 3136},
    )
    return Frontend(str(tiny_folder("qwen2_5_omni", tmp_path_factory)), settings).prompts


@pytest.mark.parametrize("seeds", [range(4), pytest.param(range(4, 64), marks=pytest.mark.long)], ids=["few", "many"])
def test_a_spoilt_file_gives_a_prompt_or_a_refusal(prompts, seeds):
    def build(kind, data):
        part = {"type": f"{kind}_url", f"{kind}_url": data}
        return prompts.build(Chat(messages=[{"role": "user", "content": [part]}]))

    outcomes = Counter()
    for kind, name in FORMATS:
        assert build(kind, valid(kind, name)).placements
        for seed in seeds:
            data = mutated(valid(kind, name), random.Random(f"{kind} {name} {seed}"))
            try:
                with contextlib.suppress(RequestError):
                    identify(data, check=False)
                assert build(kind, data).placements
                outcomes["built"] += 1
            except RequestError as error:
                assert "\n" not in str(error)
                outcomes["refused"] += 1
            except Exception as error:
                error.add_note(f"{kind} {name}, seed {seed}")
                raise
    assert min(outcomes["built"], outcomes["refused"]) > len(FORMATS) * len(seeds) // 10


@pytest.mark.parametrize(("kind", "name"), [form for form in FORMATS if form[0] != "image" and form[1] not in BARE])
def test_a_file_that_is_cut_off_never_passes_for_whole(kind, name):
    readers = [open_video] * (kind == "video")
    if kind == "audio" or name in ("matroska", "avi", "mpegts", "flv"):
        readers.append(lambda data: open_audio(data, 16_000))
    data = valid(kind, name)
    for read in readers:
        assert not read(data).probe.warnings
        for share in (0.55, 0.8):
            with contextlib.suppress(RequestError):
                assert read(data[: int(len(data) * share)]).probe.warnings


def test_a_decoders_complaint_stays_on_one_line():
    with pytest.raises(RequestError, match=r"^the image is damaged or cut off: .*\Z"):
        ImageItem(valid("image", "heic")[:-20]).decode()


@pytest.mark.parametrize("turns", [10, pytest.param(200, marks=pytest.mark.long)])
def test_the_end_of_any_bytes_can_be_judged(turns):
    draw, verdicts = random.Random(0), set()
    for kind, name in FORMATS:
        for _ in range(turns * (kind == "video")):
            data = mutated(valid(kind, name), draw)[: draw.choice([0, 3, 40, None, None, None])]
            verdicts |= {endings.ends_early(io.BytesIO(data), format) for format in endings.CHECKS}
    assert verdicts == {False, True}


def test_data_urls_are_read_as_the_standard_library_reads_them(monkeypatch):
    monkeypatch.setattr(sources, "_PIECE", 7)
    draw = random.Random(0)
    for _ in range(2000):
        text = "".join(draw.choices(["%", "%4", "%41", "%e9", "a", "4", "é", ",", " "], k=draw.randint(1, 20)))
        assert read_source(f"data:text/plain,{text}") == unquote_to_bytes(text)
        data = draw.randbytes(draw.randint(1, 20))
        body = quote_from_bytes(draw.choice([base64.encodebytes, base64.urlsafe_b64encode])(data))
        assert read_source(f"data:image/png;charset=x; Base64,{body}") == data
        spoilt = mutated(f"image/png;base64,{body}".encode(), draw).decode("utf-8", "surrogateescape")
        with contextlib.suppress(RequestError):
            assert read_source(f"data:{spoilt}")
        assert "\n" not in show_source(f"http://{spoilt}")


@pytest.mark.parametrize("url", ["data:," + "%" * 100_000, "data:" + "ab;" * 70_000 + ",a"], ids=["escapes", "header"])
def test_a_data_url_takes_memory_in_step_with_its_length(url):
    tracemalloc.start()
    try:
        read_source(url)
        assert tracemalloc.get_traced_memory()[1] < 15 * len(url)
    finally:
        tracemalloc.stop()


def test_the_header_of_jpeg_frames_is_read_once(monkeypatch):
    lengths = []
    monkeypatch.setattr(sources, "_decode_data_url", lambda url: lengths.append(len(url)) or b"x")
    url = "data:video/jpeg;" + "x" * 10_000 + ";base64" + ",AAAA" * 1000
    assert len(timed_jpeg_frames(url, 1)[0]) == 1000
    assert sum(lengths) < 2 * len(url)
