"""Nothing is decoded or encoded twice, and a cache never changes an answer."""

import asyncio
import contextlib
import errno
import hashlib
import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.core.errors import RequestError, SettingError
from mirada.core.utils.lru import Lru
from mirada.media.fetch import stamp
from mirada.media.image.item import ImageItem
from mirada.media.video.file import VideoFile
from mirada.media.video.opening import open_video
from mirada.prompt.media.disk import DiskCache
from mirada.prompt.media.stages import content as opening
from mirada.prompt.planned import PlannedPrompt
from mirada.runner import sizing
from mirada.tasks import feed
from tests import tiny
from tests.samples.clips import clip, numbered
from tests.samples.mutating import ROUNDS, damaged
from tests.support.driving import collect, noise, png, scores, with_images
from tests.support.prompting import IMAGE, VIDEO, tiny_folder, with_video

PARAMS = SamplingParams(temperature=0, max_tokens=3, logprobs=5)
PHOTO = png(noise(0))


@pytest.fixture
def llm(tiny_smolvlm):
    """Without the prefix cache, which would hide the others."""
    with LLM(tiny_smolvlm, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture
def decodes(monkeypatch):
    calls = []
    for owner, name in [(ImageItem, "decode"), (VideoFile, "frames")]:
        method = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given, method=method: calls.append(1) or method(*given))
    return calls


def ask(llm, prompt):
    """The units encoded for each item, and the logprobs."""
    [output] = llm.generate(prompt, PARAMS)
    return [item["units_encoded"] for item in output.media], scores(output)


def photo(data=PHOTO, text="<image>", **keys):
    return with_images(text, data, **keys)


def afresh(llm, prompt):
    llm.reset_mm_cache()
    return ask(llm, prompt)


@pytest.mark.parametrize("prompt", [photo(), with_video(clip(30, 10), "<video>")], ids=["image", "video"])
def test_a_known_file_is_neither_decoded_nor_encoded(llm, prompt, decodes):
    moved = prompt | {"prompt": "Other text. " + prompt["prompt"]}
    ask(llm, prompt)
    assert ask(llm, moved) == ([0], (expected := afresh(llm, moved))[1]) and expected[0] > [0]
    assert len(decodes) == 2  # the first time, and after the reset


def test_evicted_output_is_encoded_again_from_kept_pixels(tiny_smolvlm, decodes, monkeypatch):
    monkeypatch.setattr(sizing, "ENCODER_CACHE_BYTES", 0)
    monkeypatch.setattr("mirada.runner.setup.largest_item", lambda options: 0)
    with LLM(tiny_smolvlm, enable_prefix_caching=False) as llm:
        assert ask(llm, photo()) == ask(llm, photo()) and len(decodes) == 1
    with LLM(tiny_smolvlm, enable_prefix_caching=False, mm_processor_cache_gb=0) as llm:
        assert ask(llm, photo()) == ask(llm, photo()) and len(decodes) == 3


def test_a_cached_unit_is_pinned_from_the_moment_its_pixels_are_dropped(llm, monkeypatch):
    _, expected = ask(llm, photo())

    def finish_and_evict(planned, finish=PlannedPrompt.finish):
        prompt = finish(planned)
        assert not any(placement.unit.data.size for placement in prompt.placements)
        llm.reset_mm_cache()
        return prompt

    monkeypatch.setattr(PlannedPrompt, "finish", finish_and_evict)
    assert ask(llm, photo()) == ([0], expected)


def test_a_changed_corner_encodes_its_tile_and_the_whole_view(llm):
    options = {"mm_processor_kwargs": {"size": {"longest_edge": 96}}}
    before = np.array(noise(0, 96, 72))
    after = before.copy()
    after[:10, :10] = 0
    assert ask(llm, photo(before, **options))[0] == [13]
    assert ask(llm, photo(after, **options)) == ([2], afresh(llm, photo(after, **options))[1])


def test_a_still_scene_encodes_one_frame(llm):
    still = with_video(clip([numbered(3)] * 50, 10, options={"qp": "0"}), "<video>")
    [output] = llm.generate(still, PARAMS)
    assert (output.media[0]["units"], output.media[0]["units_encoded"]) == (5, 1)
    frames = "".join(f"\nFrame from 00:0{second}:<image>" for second in range(5))
    frame = next(open_video(still["multi_modal_data"]["video"][0]).frames([0.0]))
    as_images = with_images(frames, *[frame] * 5, mm_processor_kwargs={"do_image_splitting": False})
    assert afresh(llm, as_images) == ([1, 0, 0, 0, 0], scores(output))


def test_a_batch_encodes_a_shared_picture_once(llm):
    outputs = llm.generate([photo(text=f"{number} <image>") for number in range(6)], PARAMS)
    assert sum(output.media[0]["units_encoded"] for output in outputs) == 5


def test_options_shapes_and_salts_set_entries_apart(llm):
    flat = np.array(noise(7, 48, 24))
    prompts = [photo(), photo(cache_salt="a"), photo(cache_salt="b"), photo(flat), photo(flat.reshape(48, 24, 3))]
    prompts.append(photo(mm_processor_kwargs={"size": {"longest_edge": 72}}))
    answers = [ask(llm, prompt) for prompt in prompts]
    assert answers == [afresh(llm, prompt) for prompt in prompts]


@pytest.mark.parametrize(("hashed", "settled"), [(1 << 20, 2), (0, 0), (0, 1000)], ids=["small", "large", "young"])
def test_a_path_with_new_content_gives_the_new_content(llm, tmp_path, hashed, settled, decodes, monkeypatch):
    monkeypatch.setattr(opening, "HASHED_BYTES", hashed)
    monkeypatch.setattr(stamp, "SETTLED_SECONDS", settled)
    path, clips = tmp_path / "clip", [clip([numbered(number)] * 5, 5) for number in (1, 2)]
    expected = [afresh(llm, with_video(data, "<video>"))[1] for data in clips]
    llm.reset_mm_cache()
    decodes.clear()
    for data, logprobs in zip(clips, expected, strict=True):
        path.write_bytes(data)
        assert [ask(llm, with_video(path, "<video>"))[1] for _ in range(2)] == [logprobs] * 2
    assert len(decodes) == (4 if settled == 1000 else 2)


def test_a_picture_that_is_drawn_on_gives_the_new_content(llm):
    picture = noise(0)
    before = ask(llm, photo(picture))
    picture.paste("red", (0, 0, 48, 48))
    assert before[1] != ask(llm, photo(picture))[1] == afresh(llm, photo(picture))[1]


def test_requests_may_share_an_image_that_is_not_read_yet(tiny_smolvlm, tmp_path):
    noise(0, 900, 900).save(tmp_path / "a.png")

    async def run(llm, picture):
        answers = await asyncio.gather(*(collect(llm.generate(photo(picture), PARAMS)) for _ in range(8)))
        assert len({repr(scores(outputs[-1])) for outputs in answers}) == 1

    with AsyncLLM(tiny_smolvlm) as llm, Image.open(tmp_path / "a.png") as picture:
        asyncio.run(run(llm, picture))


def test_uuids(llm):
    def named(data, **keys):
        return photo(data, multi_modal_uuids={"image": ["cat"]}, **keys)

    with pytest.raises(RequestError, match=r"image\[0\]: the uuid 'cat' is not cached; send the data"):
        ask(llm, named(None))
    for data in (PHOTO, noise(1)):  # the second replaces the first
        _, expected = ask(llm, named(data))
        assert ask(llm, named(None)) == ask(llm, photo(data)) == ([0], expected)
        assert ask(llm, {"prompt": "<image>", "multi_modal_uuids": {"image": "cat"}}) == ([0], expected)
    assert llm.plan(named(None, mm_processor_kwargs={"do_image_splitting": False}))["media"][0]["units"] == 1
    for prompt in (named(None, cache_salt="other"), photo(multi_modal_uuids={"image": ["a", "b"]})):
        with pytest.raises(RequestError, match=r"send the data|a uuid or None for each of the 1 items"):
            ask(llm, prompt)
    llm.reset_mm_cache()
    with pytest.raises(RequestError, match="send the data"):
        ask(llm, named(None))


def test_a_uuid_stands_for_what_was_sent_in_a_request_that_was_good(llm):
    def named(data):
        return photo(data, multi_modal_uuids={"image": ["camera"]})

    buffer = np.array(noise(0))
    _, expected = ask(llm, named(buffer))
    buffer[:] = 0
    llm.plan(named(png(noise(1))))
    with pytest.raises(RequestError, match="damaged"):
        ask(llm, named(PHOTO[:200]))
    assert ask(llm, named(None)) == ([0], expected)


def test_in_a_list_a_uuid_means_the_data_before_it(llm, monkeypatch):
    monkeypatch.setattr(feed, "HELD_MEDIA_BYTES", 1)
    prompts = [photo(data, multi_modal_uuids={"image": "a"}) for data in (PHOTO, None, png(noise(1)), None)]
    first, second, third, fourth = map(scores, llm.generate(prompts, PARAMS))
    assert first == second != third == fourth


@pytest.mark.parametrize("hashed", [1 << 20, 0], ids=["small", "large"])
def test_a_file_that_changes_after_it_is_planned_spoils_no_cache(llm, tmp_path, hashed, monkeypatch):
    monkeypatch.setattr(opening, "HASHED_BYTES", hashed)
    monkeypatch.setattr(stamp, "SETTLED_SECONDS", 0)
    path, (before, after) = tmp_path / "clip", (clip([numbered(number)] * 5, 5) for number in (1, 2))
    _, expected = ask(llm, with_video(before, "<video>"))
    llm.reset_mm_cache()
    path.write_bytes(before)
    planned = llm.engine.prompts.plan_prompt(llm.engine.prompts.parse(with_video(path, "<video>")))
    path.write_bytes(after + b"\0")
    with contextlib.nullcontext() if hashed else pytest.raises(RequestError, match="changed or removed while"):
        planned.finish()
    assert ask(llm, with_video(before, "<video>"))[1] == expected


def test_known_files_under_new_options_are_each_decoded_once(llm, decodes):
    pictures = [png(noise(seed)) for seed in range(70)]
    for options in ({"do_image_splitting": False}, {"size": {"longest_edge": 24}}):
        decodes.clear()
        ask(llm, with_images("<image>" * 70, *pictures, mm_processor_kwargs=options))
        assert len(decodes) == 70


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 8), st.none() | st.integers(0, 120))))
def test_the_lru_equals_a_list_in_order_of_use(actions):
    cache, model = Lru(100, entries=4), []
    for value, (key, size) in enumerate(actions):
        found = [entry for entry in model if entry[0] == key]
        model = [entry for entry in model if entry[0] != key]
        if size is None:
            assert cache.get(key) == (found[0][1] if found else None)
            model += found
        else:
            cache.put(key, value, size)
            model += [(key, value, size)] * (size < 100)
            while len(model) > 4 or sum(entry[2] for entry in model) > 100:
                del model[0]
        assert cache.bytes == sum(entry[2] for entry in model)


# ---- On disk


def entry_path(folder, key):
    """As the format is documented, for a cache that has no identity."""
    return folder / "v1" / hashlib.sha256(key).hexdigest()


@pytest.mark.parametrize("name", ["smolvlm", "qwen3_vl"])
def test_after_a_restart_a_known_file_is_neither_decoded_nor_encoded(name, tmp_path_factory, tmp_path, decodes):
    folder, text = tiny_folder(name, tmp_path_factory), "<image><video>" if name == "smolvlm" else IMAGE + VIDEO
    prompt = {"prompt": text, "multi_modal_data": {"image": PHOTO, "video": clip(30, 10)}}
    with LLM(folder, cache_dir=tmp_path, video_pruning_rate=0.1) as llm:
        encoded, expected = ask(llm, prompt)
    with LLM(folder, cache_dir=tmp_path, video_pruning_rate=0.1, threads=1) as llm:
        assert all(encoded) and ask(llm, prompt) == ([0, 0], expected)
    with LLM(folder, cache_dir=tmp_path, video_pruning_rate=0.1) as llm:
        assert [scores(output) for output in llm.generate([prompt] * 2, PARAMS)] == [expected] * 2
    assert len(decodes) == 2


def test_other_weights_arithmetic_or_processing_share_nothing(tiny_smolvlm, tmp_path):
    other_mean = tiny.build("smolvlm", tmp_path / "mean", image_processor={"image_mean": [0.1] * 3})
    for folder, options in [
        (tiny_smolvlm, {}),
        (tiny.build("smolvlm", tmp_path / "other", seed=1), {}),
        (tiny_smolvlm, {"dtype": "float32"}),
        (tiny_smolvlm, {"load_format": "dummy"}),
        (tiny_smolvlm, {"load_format": "dummy", "seed": 1}),
        (tiny_smolvlm, {"hf_overrides": {"vision_config": {"layer_norm_eps": 0.5}}}),
        (other_mean, {}),
    ]:
        with LLM(folder, cache_dir=tmp_path / "cache", **options) as llm:
            assert ask(llm, photo())[0] == [5]


@pytest.mark.parametrize("damage", ["cut", "empty", "flipped", "swapped", "gone"])
def test_a_damaged_entry_is_a_miss_and_is_replaced(tiny_smolvlm, tmp_path, damage):
    with LLM(tiny_smolvlm, cache_dir=tmp_path, enable_prefix_caching=False) as llm:
        first = ask(llm, photo())
        paths = sorted((tmp_path / "v1").iterdir())
        contents = [path.read_bytes() for path in paths]
        for path, data, other in zip(paths, contents, contents[1:] + contents[:1], strict=True):
            spoilt = {"cut": data[:-9], "empty": b"", "flipped": data[:-1] + bytes([data[-1] ^ 1]), "swapped": other}
            path.write_bytes(spoilt[damage]) if damage in spoilt else path.unlink()
        assert afresh(llm, photo()) == first
        assert afresh(llm, photo()) == ([0], first[1])


def test_the_format_is_as_documented(tmp_path):
    cache, arrays = DiskCache(str(tmp_path), 1 << 20), {"parts": np.arange(6, dtype=np.float32).reshape(1, 2, 3)}
    cache.identity = b"encoder"
    name, payload = hashlib.sha256(b"encoder" + b"key").hexdigest(), safetensors.numpy.save(arrays)
    content = b"mirada-cache-1\n" + hashlib.sha256(name.encode() + payload).digest() + payload
    cache.put(b"key", arrays)
    assert {path.name: path.read_bytes() for path in (tmp_path / "v1").iterdir()} == {name: content}


def test_the_folder_stays_within_its_size_and_keeps_what_is_used(tmp_path):
    cache, stranger = DiskCache(str(tmp_path), 50_000), tmp_path / "v1" / "notes.txt"
    stranger.write_text("not ours")
    for number in range(100):
        cache.put(b"%d" % number, {"a": np.zeros(1000 + 37 * number, np.uint8)})
        os.utime(entry_path(tmp_path, b"%d" % number), (number, number))  # the clock may tick less often than this loop
        assert cache.get(b"0") is not None
        assert sum(path.stat().st_size for path in stranger.parent.iterdir() if path != stranger) <= 50_000
    assert cache.get(b"99") is not None and cache.get(b"1") is None and stranger.exists()


def test_two_processes_never_read_half_an_entry(tmp_path):
    program = """if True:
        import sys, numpy as np
        from mirada.prompt.media.disk import DiskCache
        cache, hits = DiskCache(sys.argv[1], 400_000), 0
        for turn in range(600):
            cache.put(bytes([turn % 7]), {"a": np.full(20_000, turn % 7, np.int32)})
            for key in range(7):
                if found := cache.get(bytes([key])):
                    assert found["a"].shape == (20_000,) and (found["a"] == key).all()
                    hits += 1
        assert hits > 100
    """
    with ThreadPoolExecutor(2) as pool:
        runs = pool.map(lambda _: subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True), "ab")
        assert [(run.returncode, run.stderr) for run in runs] == [(0, b"")] * 2


def test_a_folder_that_cannot_be_written(tiny_smolvlm, tmp_path, caplog):
    (tmp_path / "file").touch()
    with pytest.raises(SettingError, match=r"cache_dir .* cannot be used"):
        LLM(tiny_smolvlm, cache_dir=tmp_path / "file")
    with LLM(tiny_smolvlm, cache_dir=tmp_path) as llm:
        (tmp_path / "v1").rmdir()
        (tmp_path / "v1").touch()
        assert ask(llm, photo())[0] == [5]
    assert caplog.text.count("cache_dir cannot be written to") == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_fails_in_the_middle_of_a_write(tiny_smolvlm, tmp_path, monkeypatch, caplog, code):
    def write_half(path, content):
        with path.open("wb") as file:
            file.write(content[: len(content) // 2])
        raise OSError(code, os.strerror(code))

    with LLM(tiny_smolvlm, cache_dir=tmp_path, enable_prefix_caching=False) as llm:
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", write_half)
            first = ask(llm, photo())
            assert afresh(llm, photo()) == first and not list((tmp_path / "v1").iterdir())
        assert afresh(llm, photo()) == first
        assert afresh(llm, photo()) == ([0], first[1])
    assert caplog.text.count("cache_dir cannot be written to") == 1


@pytest.mark.parametrize("stuck", [20_000, 49_000])
def test_an_entry_that_cannot_be_removed_does_not_lift_the_limit(tmp_path, monkeypatch, stuck):
    cache, unlink = DiskCache(str(tmp_path), 50_000), Path.unlink
    cache.put(b"another user's", {"a": np.zeros(stuck, np.uint8)})
    os.utime(theirs := entry_path(tmp_path, b"another user's"), (0, 0))

    def unlink_own(path, missing_ok=False):
        if path == theirs:
            raise PermissionError
        unlink(path, missing_ok)

    monkeypatch.setattr(Path, "unlink", unlink_own)
    for number in range(100):
        cache.put(b"%d" % number, {"a": np.zeros(1000, np.uint8)})
        assert sum(path.stat().st_size for path in theirs.parent.iterdir()) <= 50_000
        assert (cache.get(b"%d" % number) is not None) == (stuck == 20_000)


@pytest.mark.parametrize("rounds", ROUNDS)
def test_an_entry_with_any_damage_is_a_miss(tmp_path, rounds):
    cache, rng = DiskCache(str(tmp_path), 1 << 20), random.Random(0)
    cache.put(b"key", {"parts": np.arange(24, dtype=np.float32)})
    whole = (path := entry_path(tmp_path, b"key")).read_bytes()
    for _ in range(200 * rounds):
        path.write_bytes(content := damaged(whole, rng))
        assert (cache.get(b"key") is None) == (content != whole)


@pytest.mark.long
def test_memory_levels_off_over_distinct_images(tiny_smolvlm):
    program = """if True:
        import sys
        from mirada import LLM, SamplingParams
        from tests.support.driving import noise, png, with_images
        llm = LLM(sys.argv[1])
        for first in range(0, 6000, 500):
            llm.generate([with_images("<image>", png(noise(n, 200, 200))) for n in range(first, first + 500)], SamplingParams(max_tokens=1))
            print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmRSS")))
    """  # noqa: E501
    run = subprocess.run([sys.executable, "-c", program, tiny_smolvlm], capture_output=True, text=True, check=True)
    megabytes = [int(line) / 1000 for line in run.stdout.split()]
    print(megabytes)
    # Keeping each image would add 60 MB for every 500.
    assert megabytes[3] - megabytes[1] < 40 and megabytes[-1] - megabytes[-4] < 10
