"""A prompt whose media is not what its probe said comes out as if it had been planned rightly from the start."""

import pytest

from tests.media.video.test_video_damage import INTRA, wiped
from tests.samples.clips import clip
from tests.support.driving import noise, png
from tests.support.prompting import IMAGE, VIDEO, builder, tiny_folder


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    return builder(tiny_folder("qwen2_vl", tmp_path_factory))


def content(prompt):
    return prompt.token_ids, [(placement.start, placement.unit.key) for placement in prompt.placements]


def test_the_tokens_that_a_damaged_video_cannot_use_go_to_the_other_items(prompts):
    def request(video):
        return {
            "prompt": VIDEO + IMAGE,
            "multi_modal_data": {"video": video, "image": noise(0, 600, 600)},
            "mm_processor_kwargs": {"max_media_tokens": 64},
        }

    planned = prompts.plan_prompt(prompts.parse(request(wiped(clip(100, options=INTRA), range(30, 100)))))
    video_before, image_before = planned.report()["media"]
    prompt = planned.finish()
    video, image = prompt.media
    assert video.tokens < video_before["tokens"] and image.tokens > image_before["tokens"]
    assert content(prompt) == content(prompts.build(request(clip(30, options=INTRA))))
    assert planned.tokens == len(prompt.token_ids)


@pytest.mark.parametrize("modality", ["image", "video"])
def test_a_file_that_is_replaced_after_its_release_is_planned_anew(prompts, modality, tmp_path):
    placeholder, before, after = {
        "image": (IMAGE, png(noise(0, 60, 60)), png(noise(1, 200, 120))),
        "video": (VIDEO, clip(20), clip(60)),
    }[modality]
    path = tmp_path / "item"
    request = {"prompt": placeholder, "multi_modal_data": {modality: path}}
    path.write_bytes(before)
    planned = prompts.plan_prompt(prompts.parse(request))
    tokens_before = planned.tokens
    planned.release_files()
    path.write_bytes(after)
    assert content(planned.finish()) == content(prompts.build(request))
    assert planned.tokens > tokens_before
