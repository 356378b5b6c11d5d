import os

import pytest

from mirada import LLM
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.media.fetch import local_files
from mirada.media.fetch.sources import content_of, read_source
from mirada.media.video.opening import open_video
from mirada.prompt.media.stages import content as opening
from mirada.server.guards.media import guard_media
from tests.samples.clips import clip, number_of
from tests.support.driving import noise


@pytest.fixture
def root(tmp_path, monkeypatch):
    for folder in ("media", "media/sub", "media-private"):
        (tmp_path / folder).mkdir()
    (tmp_path / "media/sub/a b").write_bytes(b"open")
    (tmp_path / "media-private/a b").write_bytes(b"secret")
    links = {"media/in": "sub/a b", "media/out": "../media-private/a b", "media/away": "../media-private"}
    for name, target in (links | {"media/loop": "loop", "alias": "media"}).items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "media/pipe")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def under(folder):
    return Settings.from_keywords({"allowed_local_media_path": folder}).limits


def spellings(root, name):
    return [name, f"{root}/{name}", root / name, (root / name).as_uri(), f"FILE://localhost{root}/{name}"]


@pytest.mark.parametrize("name", ["media/sub/a b", "media/in", "alias/in", "media/sub/../in"])
def test_files_under_the_folder_are_read(root, name):
    for given in spellings(root, name):
        assert read_source(given, under("media")) == read_source(given, under(root / "alias")) == b"open"
        with pytest.raises(RequestError, match="local files need allowed_local_media_path"):
            content_of(given, under(""))


@pytest.mark.timeout(20)
@pytest.mark.parametrize("read", [read_source, content_of])
def test_all_else_is_refused_in_the_same_words(root, read):
    outside = ["media-private/a b", "media-private/none", "media/../media-private/a b", "media/out", "media/away/a b"]
    inside = ["media", "media/none", "media/pipe", "media/loop", "media/in/x", "media/\0", "media/" + "x/" * 5000]
    for name in [*outside, *inside, "media/%2e%2e/media-private/a b"]:
        for given in spellings(root, name):
            with pytest.raises(RequestError, match=r"': it is not a readable file under allowed_local_media_path$"):
                read(given, under("media"))


def test_a_link_behind_a_loop_is_not_followed(root):
    """Python stops resolving at a loop, and shortens the rest as text."""
    with pytest.raises(RequestError, match="not a readable file"):
        read_source("media/loop/../out", under("media"))


@pytest.mark.timeout(20)
@pytest.mark.parametrize(
    ("swapped", "other"), [("media/sub", "media/away"), ("media/sub/a b", "out"), ("media/sub/a b", "media/pipe")]
)
def test_a_swap_after_the_check_opens_nothing(root, monkeypatch, swapped, other):
    (root / "out").symlink_to(root / "media-private/a b")
    resolved = local_files._resolved

    def check_and_swap(*given):
        path = resolved(*given)
        (root / swapped).rename(root / "old")
        (root / other).rename(root / swapped)
        return path

    monkeypatch.setattr(local_files, "_resolved", check_and_swap)
    with pytest.raises(RequestError, match="not a readable file"):
        read_source("media/sub/a b", under("media"))


def test_a_video_in_place_is_checked_whenever_it_is_opened(root):
    for folder in ("media", "media-private"):
        (root / folder / "v").write_bytes(clip(3))
    video = open_video("media/v", under("media"))
    assert [number_of(picture) for picture in video.frames([0])] == [0]
    (root / "media/v").unlink()
    (root / "media/v").symlink_to(root / "media-private/v")
    with pytest.raises(RequestError, match="not a readable file"):
        list(video.frames([0]))


@pytest.mark.parametrize("hashed", [0, opening.HASHED_BYTES])
def test_the_engine_guards_every_spelling(root, tiny_smolvlm, monkeypatch, hashed):
    monkeypatch.setattr(opening, "HASHED_BYTES", hashed)
    for folder in ("media", "media-private"):
        noise(1).save(root / folder / "image", "png")
        (root / folder / "video").write_bytes(clip(3))

    def prompts(kind, path):
        parts = [{"type": kind, kind: path}, {"type": f"{kind}_url", f"{kind}_url": {"url": path.as_uri()}}]
        direct = {"prompt": f"<{kind}>", "multi_modal_data": {kind: str(path)}}
        return [direct, *([{"role": "user", "content": [part]}] for part in parts)]

    with LLM(tiny_smolvlm, threads=1, allowed_local_media_path=root / "media") as llm:
        for kind in ("image", "video"):
            for prompt in prompts(kind, root / "media" / kind):
                assert llm.plan(prompt)["media"][0]["type"] == kind
            for prompt in prompts(kind, root / "media-private" / kind):
                with pytest.raises(RequestError, match="allowed_local_media_path"):
                    llm.plan(prompt)


def test_embeddings_need_the_setting():
    messages = [{"role": "user", "content": [{"type": "image_embeds", "image_embeds": {"image_embeds": "AAAA"}}]}]
    guard_media(messages, True)
    with pytest.raises(RequestError, match="enable_mm_embeds"):
        guard_media(messages, False)
    with pytest.raises(RequestError, match="pixel_values belongs in"):
        guard_media([{"role": "user", "content": [{"type": "image", "image": {"pixel_values": "AAAA"}}]}], True)
