"""A prompt of token ids is expanded once, whether its placeholders are bare, wrapped or already expanded."""

import shutil

import numpy as np
import pytest

from mirada.core.errors import RequestError
from tests import tiny
from tests.support.driving import noise
from tests.support.prompting import (
    IMAGE,
    QWEN,
    VIDEO,
    builder,
    frames,
    processor,
    reference_video,
    tiny_folder,
    with_video,
)

FILM = frames(4)
MEDIA = {"image": [noise(1, 90, 60)], "video": [(FILM, {"fps": 1})]}


def with_a_merge(folder, copy, pair):
    """As in the real vocabularies, a label's first character joins the one before it."""

    def merge(values):
        vocabulary = values["model"]["vocab"]
        vocabulary["".join(pair)] = vocabulary.pop("~")
        values["model"]["merges"] = [pair]

    tiny.edit_json(shutil.copytree(folder, copy) / "tokenizer.json", merge)
    return copy


def from_ids(folder, ids, media=MEDIA):
    return builder(folder).build({"prompt_token_ids": ids, "multi_modal_data": media})


def assert_same(prompt, expected):
    assert prompt.token_ids == expected.token_ids
    assert np.array_equal(prompt.positions.prompt, expected.positions.prompt)
    assert [(p.start, p.unit.key) for p in prompt.placements] == [(p.start, p.unit.key) for p in expected.placements]


@pytest.mark.parametrize("name", QWEN)
@pytest.mark.parametrize("text", [f"a{VIDEO}b{IMAGE}", IMAGE + VIDEO, "<|video_pad|>a<|image_pad|>"])
def test_qwen(name, text, tmp_path_factory):
    folder = tiny_folder(name, tmp_path_factory)
    expected = builder(folder).build({"prompt": text, "multi_modal_data": MEDIA})
    theirs = processor(folder)(text=[text], images=MEDIA["image"], **reference_video(FILM, 1, do_sample_frames=False))
    for ids in (processor(folder).tokenizer.encode(text), theirs["input_ids"][0]):
        assert_same(from_ids(folder, ids), expected)


@pytest.mark.parametrize(("count", "options"), [(4, {}), (2, {"max_pixels": 2048})], ids=["pairs", "one token"])
def test_a_timestamp_that_merges_with_the_text_before(count, options, tmp_path_factory, tmp_path):
    folder = with_a_merge(tiny_folder("qwen3_vl", tmp_path_factory), tmp_path / "model", ["Ġ", "<"])
    prompt = with_video((FILM[:count], {"fps": 1}), f"See {VIDEO}!", **options)
    expected, tokenizer = builder(folder).build(prompt), processor(folder).tokenizer
    assert tokenizer.decode(expected.token_ids[3]) == " <"
    assert_same(builder(folder).build(prompt | {"prompt_token_ids": expected.token_ids}), expected)
    wrapped = builder(folder).build(prompt | {"prompt_token_ids": tokenizer.encode(prompt["prompt"])})
    assert tokenizer.decode(wrapped.token_ids) == tokenizer.decode(expected.token_ids)


def test_ids_that_were_expanded_for_other_times_are_refused(tmp_path_factory):
    folder = tiny_folder("qwen3_vl", tmp_path_factory)
    ids = builder(folder).build(with_video((FILM[:2], {"fps": 1}))).token_ids
    with pytest.raises(RequestError, match="video placeholder"):
        from_ids(folder, ids, {"video": (FILM[:2], {"fps": 5})})


def test_smolvlms_frames_are_not_taken_for_images(tiny_smolvlm):
    prompt = {
        "prompt": "a<video><image>",
        "multi_modal_data": MEDIA,
        "mm_processor_kwargs": {"do_image_splitting": False},
    }
    expected = builder(tiny_smolvlm).build(prompt)
    for ids in (processor(tiny_smolvlm).tokenizer.encode(prompt["prompt"]), expected.token_ids):
        assert_same(builder(tiny_smolvlm).build(prompt | {"prompt_token_ids": ids}), expected)


@pytest.mark.parametrize("gap", ["", " ", "\n\n", "a"])
def test_runs_of_media_tokens_get_the_ids_of_the_whole_text(tmp_path_factory, gap):
    prompts = builder(tiny_folder("qwen3_vl", tmp_path_factory))
    bare = "<|image_pad|>"
    text = gap.join(["x", bare, bare, VIDEO, "y"])
    prompt = prompts.build(
        {"prompt": text, "multi_modal_data": {"image": list(FILM[:2]), "video": (FILM[:4], {"fps": 2})}}
    )
    expanded = gap.join(["x", *map(prompts.layout.expand, prompt.media), "y"])
    assert prompt.token_ids == prompts.tokenizer.encode(expanded)
