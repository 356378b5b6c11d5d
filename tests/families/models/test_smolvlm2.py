"""SmolVLM2's frames, their sizes and its video prompt against the reference's processor."""

import random
import shutil

import numpy as np
import pytest
import torch
from num2words import num2words
from transformers.video_utils import VideoMetadata

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
from mirada.core.media import Size, VideoProbe
from mirada.families.parts.video.frames import MOST_FRAMES
from mirada.families.smolvlm.layout import SmolVlm2Layout
from mirada.families.smolvlm.video import in_words
from mirada.prompt.inputs import Chat
from tests import tiny
from tests.samples.clips import clip
from tests.support.prompting import builder, frames, processor, reference_video, tiny_folder, with_video


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("smolvlm2", tmp_path_factory)


def test_the_count_of_frames_is_spelled_as_the_reference_spells_it():
    numbers = [*range(1, 1300), *random.Random(0).sample(range(MOST_FRAMES), 500), MOST_FRAMES]
    assert list(map(in_words, numbers)) == list(map(num2words, numbers))


@pytest.mark.parametrize("variant", ["plain", "published"])
def test_frames_and_sizes_are_the_references(variant, tmp_path):
    from transformers.models.smolvlm.video_processing_smolvlm import get_resize_output_image_size

    folder = tiny.build("smolvlm2", tmp_path, **tiny.RECIPES["smolvlm2"].variants.get(variant, {}))
    layout = SmolVlm2Layout(Checkpoint(str(folder)))
    reference = processor(folder).video_processor
    rng = random.Random(0)
    for _ in range(500):
        total = rng.choice([rng.randint(1, 40), rng.randint(1, 5000)])
        rate = rng.choice([0.5, 1, 10, 24, 25, 30000 / 1001])
        fps = rng.choice([None, 0.5, 2])
        size = Size(rng.randint(1, 400), rng.randint(1, 400))
        options = layout.override(layout.default_options, {"fps": fps} if fps else {})
        plan = layout.plan_video(VideoProbe(size, np.arange(total) / rate, total / rate), options)
        indices = reference.sample_frames(VideoMetadata(total, fps=rate, duration=total / rate), fps=fps)
        assert list(plan.timestamps) == (indices / rate).tolist(), (total, rate, fps)
        shaped = torch.empty(0, size.height, size.width)
        assert plan.scaled[::-1] == get_resize_output_image_size(shaped, reference.size["longest_edge"])


@pytest.mark.parametrize(("count", "rate"), [(1, 25), (53, 10), (200, 2), (40, 0.01)])
def test_the_prompt_is_the_references(folder, count, rate):
    pixels = frames(count)
    text = "See <video> now"
    prompt = builder(folder).build(with_video((pixels, {"fps": rate, "do_sample_frames": True}), text))
    expected = processor(folder)(text=[text], **reference_video(pixels, rate, do_sample_frames=True))
    assert prompt.token_ids == list(expected["input_ids"][0])


def test_text_is_split_as_tokenizer_json_says_whatever_class_is_named(folder, tmp_path):
    def as_published(file):
        digits = {"type": "Digits", "individual_digits": True}
        file["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, file["pre_tokenizer"]]}
        # This merge takes the place of a byte that the text lacks.
        file["model"]["vocab"]["12"] = file["model"]["vocab"].pop("~")
        file["model"]["merges"] = [["1", "2"]]

    copy = shutil.copytree(folder, tmp_path / "copy")
    tiny.edit_json(copy / "tokenizer.json", as_published)
    tiny.edit_json(copy / "tokenizer_config.json", lambda values: values.update(tokenizer_class="GPT2Tokenizer"))
    assert builder(copy).build("Is 12 odd?").token_ids == processor(copy).tokenizer.encode("Is 12 odd?")


def test_a_part_of_a_file_keeps_its_true_times(folder):
    video = {"type": "video", "video": clip(150, 2), "start": 61, "end": 64}
    prompt = builder(folder).build(Chat(messages=[{"role": "user", "content": [video]}]))
    assert "three frames from a 0:01:15 [H:MM:SS] video.\n\nFrame from 01:01:" in processor(folder).decode(
        prompt.token_ids
    )
    assert prompt.media[0].timestamps == (61, 62, 63.5)


@pytest.mark.parametrize(
    "setting", [{"image_mean": [0.1] * 3}, {"resample": 2}, {"max_image_size": {"longest_edge": 8}}]
)
def test_a_video_processor_that_would_be_ignored_is_refused(setting, tmp_path):
    folder = tiny.build("smolvlm2", tmp_path, video_processor=setting)
    with pytest.raises(CheckpointError, match=rf"video_processor\.{min(setting)}\S* must be"):
        SmolVlm2Layout(Checkpoint(str(folder)))
