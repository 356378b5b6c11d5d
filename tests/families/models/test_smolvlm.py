"""SmolVLM's sizes, prompt and pixels against the reference's Pillow processor."""

import random

import numpy as np
import pytest
import torch

from mirada.checkpoint.files import Checkpoint
from mirada.core.config.settings import Settings
from mirada.core.errors import RequestError
from mirada.core.media import ImageProbe, Size
from mirada.families.smolvlm.layout import SmolVlmLayout
from mirada.families.smolvlm.model import position_ids
from mirada.prompt.builder import PromptBuilder
from mirada.prompt.capacity import PromptCapacity
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.verify.processor import Processor
from tests.support.driving import noise

SIZES = [(1, 1), (2, 1), (24, 24), (25, 24), (23, 49), (49, 49), (600, 400), (333, 77), (18, 700), (4096, 18)]
OPTIONS = {
    "default": {},
    "whole": {"do_image_splitting": False},
    "one-tile": {"size": {"longest_edge": 24}},
    "odd-edge": {"size": {"longest_edge": 101}},
    "more-tiles-than-labels": {"size": {"longest_edge": 200}},
    "under-a-tile": {"size": {"longest_edge": 7}},
    "own-size-whole": {"do_resize": False, "do_image_splitting": False},
}


def load_processor(folder):
    return Processor(Checkpoint(str(folder))).processor


@pytest.fixture(scope="module")
def layout(tiny_smolvlm):
    return SmolVlmLayout(Checkpoint(str(tiny_smolvlm)))


@pytest.fixture(scope="module")
def check(tiny_smolvlm, layout):
    builder = PromptBuilder(
        layout, Tokenizer(Checkpoint(str(tiny_smolvlm)), None), PromptCapacity(10**5, 10**5), Settings()
    )
    processor, patch, text = load_processor(tiny_smolvlm), layout.vision.patch, "Look: <image> What is it?"

    def check(size, options):
        picture = noise(0, *size)
        prompt = builder.build({"prompt": text, "multi_modal_data": {"image": picture}, "mm_processor_kwargs": options})
        expected = processor(text=text, images=[picture], return_tensors="np", **options)
        assert prompt.token_ids == expected["input_ids"][0].tolist(), size
        tiles = np.concatenate([placement.unit.data for placement in prompt.placements])
        assert prompt.media[0].units == len(tiles)
        pixels = ((tiles - patch.mean) / patch.std).transpose(0, 3, 1, 2)
        # One level of a byte is over 1e-2 here.
        np.testing.assert_allclose(pixels, expected["pixel_values"][0], rtol=0, atol=1e-5, err_msg=str(size))

    return check


@pytest.mark.parametrize("options", OPTIONS)
def test_prompt_and_pixels_equal_the_reference(check, options):
    numbers = random.Random(options)
    for size in SIZES + [(numbers.randint(1, 300), numbers.randint(1, 300)) for _ in range(20)]:
        check(size, OPTIONS[options])


@pytest.mark.parametrize("size", SIZES)
def test_a_picture_is_tiled_at_its_own_size(check, size):
    check(size, {"do_resize": False})


@pytest.mark.parametrize("size", [(5000, 19), (3, 700)])
def test_a_size_past_the_reference_limit_is_capped(check, size):
    check(size, {"size": {"longest_edge": 6000}})


def test_grids_equal_the_reference_at_the_published_sizes(tiny_smolvlm):
    """Float rounding decides a grid only now and then, so this takes many sizes and no pixels."""
    layout = SmolVlmLayout(Checkpoint(str(tiny_smolvlm)))
    processor, numbers = load_processor(tiny_smolvlm).image_processor, random.Random(0)
    for layout.tile, edge in ((512, 2048), (384, 1536), (364, 1456)):
        size = {"longest_edge": edge}
        for _ in range(1000):
            unit = numbers.choice([1, 7, 49, 100])
            width, height = (unit * numbers.randint(1, 4000 // unit) for _ in range(2))
            plan = layout.plan_image(
                ImageProbe(Size(width, height)), layout.override(layout.default_options, {"size": size})
            )
            given = {"size": size, "max_image_size": {"longest_edge": layout.tile}}
            expected = processor.get_number_of_image_patches(height, width, given)
            assert (plan.units, plan.rows, plan.columns) == expected, (width, height)


def test_patch_positions_equal_the_reference_for_any_side():
    from transformers.models.idefics3.modeling_idefics3 import Idefics3VisionConfig, Idefics3VisionEmbeddings

    uncounted = []
    for side in range(2, 65):
        module = Idefics3VisionEmbeddings(Idefics3VisionConfig(hidden_size=1, image_size=side, patch_size=1))
        module.patch_embedding.bias.data.zero_()
        module.position_embedding.weight.data = torch.arange(side * side).float()[:, None]
        expected = module(torch.zeros(1, 3, side, side), torch.ones(1, side, side, dtype=torch.bool)).flatten()
        assert position_ids(side).flatten().tolist() == expected.tolist(), side
        uncounted += [side] * (expected.tolist() != list(range(side * side)))
    assert uncounted, "the reference now simply counts, and so can the model"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"do_image_spliting": False}, "did you mean 'do_image_splitting'"),
        ({"do_resize": "no"}, "do_resize must be true or false"),
        ({"size": 512}, "size must be"),
        ({"max_image_size": {"longest_edge": 7}}, "max_image_size must be the model's tile"),
        ({"size": {"shortest_edge": 512}}, "size must be"),
        ({"size": {"longest_edge": 0}}, "size.longest_edge must be an integer"),
    ],
)
def test_bad_options_are_refused(layout, options, message):
    with pytest.raises(RequestError, match=message):
        layout.override(layout.default_options, options)


def test_the_models_own_tile_may_be_stated(layout):
    stated = {"max_image_size": {"longest_edge": layout.tile}}
    assert layout.override(layout.default_options, stated) == layout.default_options
