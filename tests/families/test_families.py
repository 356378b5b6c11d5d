"""Every registered family against transformers. A new one needs a recipe in tests/tiny, and nothing here.

One that transformers lacks is compared with what tests/recorded keeps of other references.
"""

import functools
import itertools
import json
import random
import re

import numpy as np
import pytest
import torch

from mirada import LLM, SamplingParams
from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import AudioProbe, ImageProbe, Size, VideoProbe
from mirada.families.registry import families, family_of
from mirada.ops.cpu import instruction_sets
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.recorded import assert_as_recorded, recorded

KERNELS = [*instruction_sets(), "reference"]
PARAMS = SamplingParams(seed=0, max_tokens=10, ignore_eos=True)  # sampled: a tiny model's likeliest token repeats


@functools.cache
def cases_of(name):
    """The last one asks the most of the model."""
    recipe = tiny.ALL_RECIPES[name]
    cases = cases_for(recipe.modalities)
    return {key: case for key, case in cases.items() if recipe.hears_video or not case.has_sound_in_video}


def runs(from_records):
    ends = dict.fromkeys((KERNELS[0], KERNELS[-1]))  # the native builds share all but their arithmetic
    for name, recipe in tiny.RECIPES.items():
        if recipe.recorded != from_records:
            continue
        prompts = list(cases_of(name))
        yield from ((name, "plain", prompt, kernels) for prompt in prompts for kernels in ends)
        yield from ((name, "plain", prompts[-1], kernels) for kernels in KERNELS[1:-1])
        yield from ((name, variant, prompts[-1], kernels) for variant in recipe.variants for kernels in ends)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """Gives a checkpoint's folder, and the reference's processor and model for it."""

    @functools.cache
    def build(name, variant="plain"):
        recipe = tiny.ALL_RECIPES[name]
        options = {} if variant == "plain" else recipe.variants[variant]
        folder = plain = tiny.build(name, tmp_path_factory.mktemp(name), **options)
        if recipe.recorded:
            return folder, None, None
        if variant in recipe.twins:
            return folder, *build(name, recipe.twins[variant])[1:]
        if "fp8" in options:
            plain = tiny.dequantised(folder, options["fp8"], tmp_path_factory.mktemp(name))
        return folder, Processor(Checkpoint(str(plain))), Reference(Checkpoint(str(plain)))

    return build


@pytest.mark.parametrize("architecture", families())
def test_a_registered_family_has_a_recipe_for_all_its_modalities(architecture, built):
    names = [name for name, recipe in tiny.ALL_RECIPES.items() if recipe.architecture == architecture]
    assert names, f"tests/tiny has no recipe for {architecture}"
    for name in names:
        checkpoint = Checkpoint(str(built(name)[0]))
        family = family_of(checkpoint)
        assert family.architecture == architecture
        modalities = set(family.load_layout(checkpoint).placeholders)
        assert modalities == set(tiny.ALL_RECIPES[name].modalities)
        assert modalities == {modality for case in cases_of(name).values() for modality in case.modalities}


@pytest.mark.parametrize(("name", "variant", "prompt", "kernels"), list(runs(from_records=False)))
def test_float32_equals_the_reference(name, variant, prompt, kernels, built, monkeypatch, record_property):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    folder, processor, reference = built(name, variant)
    with LLM(folder, dtype="float32", device="cpu") as llm:
        given = answer(llm, cases_of(name)[prompt], PARAMS, processor.as_images)
    result = compare(given, processor, reference)
    assert not result.mismatches(1e-3)
    assert result.has_positions == (name != "whisper")  # which has no rotary
    assert len(result.scores.ours) == result.tokens - 1 + PARAMS.max_tokens
    assert min(row.std() for row in result.scores.theirs[-PARAMS.max_tokens :]) > 1, "such flat logits hide a fault"
    assert (result.resizing_error or 0) <= 2
    record_property("largest_error", result.scores.largest_error)


@pytest.mark.parametrize(("name", "variant", "prompt", "kernels"), list(runs(from_records=True)))
def test_float32_equals_the_recorded_reference(name, variant, prompt, kernels, built, monkeypatch, record_property):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    with LLM(built(name, variant)[0], dtype="float32", device="cpu") as llm:
        record_property("largest_error", assert_as_recorded(llm, cases_of(name)[prompt], recorded(name)[prompt]))


@pytest.mark.parametrize("name", [name for name, recipe in tiny.RECIPES.items() if recipe.recorded])
@pytest.mark.parametrize("kernels", instruction_sets())
def test_the_default_arithmetic_is_close_to_the_records_and_replays_to_the_bit(name, kernels, built, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    *_, (prompt, case) = cases_of(name).items()
    with LLM(built(name)[0], device="cpu") as replaying, LLM(built(name)[0], device="cpu", enforce_eager=True) as eager:
        assert answer(replaying, case, PARAMS).logprobs == answer(eager, case, PARAMS).logprobs
        assert ("logits", 1) in replaying.engine.loop.runner._forward.replays.recorded
        assert_as_recorded(replaying, case, recorded(name)[prompt], tolerance=0.03)  # about a KL of 0.0005


@pytest.mark.parametrize("name", [name for name, recipe in tiny.RECIPES.items() if not recipe.recorded])
@pytest.mark.parametrize("kernels", instruction_sets())
def test_the_default_arithmetic_is_close_and_replays_to_the_bit(name, kernels, built, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    folder, processor, reference = built(name)
    *_, case = cases_of(name).values()
    with LLM(folder, device="cpu") as replaying, LLM(folder, device="cpu", enforce_eager=True) as eager:
        replayed, direct = (answer(llm, case, PARAMS, processor.as_images) for llm in (replaying, eager))
        assert ("logits", 1) in replaying.engine.loop.runner._forward.replays.recorded
        assert not eager.engine.loop.runner._forward.replays.recorded
    assert replayed.logprobs == direct.logprobs
    kl = compare(replayed, processor, reference).scores.kl
    assert torch.stack([kl.mean(), kl[-PARAMS.max_tokens :].mean()]).max() <= 0.0005


def _text(**values):
    return {"text_config": values}


def _vision(**values):
    return {"vision_config": values}


@pytest.mark.parametrize(
    ("name", "overrides", "key"),
    [
        ("qwen3", {"layer_types": ["full_attention"] * 2 + ["sliding_attention"]}, "layer_types"),
        ("qwen3", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen3_moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
        ("qwen2_vl", _text(use_sliding_window=True, max_window_layers=2, layer_types=None), "use_sliding_window"),
        ("qwen2_vl", _text(rope_parameters={"mrope_section": [2, 3, 4]}), "mrope_section"),
        ("qwen2_vl", _vision(rope_parameters={"rope_type": "linear", "factor": 2}), "rope_type"),
        ("qwen2_5_vl", _vision(out_hidden_size=48), "out_hidden_size"),
        ("qwen3_vl", _vision(out_hidden_size=48), "out_hidden_size"),
        ("qwen3_vl", _vision(deepstack_visual_indexes=[1, 1]), "deepstack_visual_indexes"),
        ("qwen3_vl", _vision(deepstack_visual_indexes=[-1, 1]), "deepstack_visual_indexes"),
        ("qwen2_5_omni", {"position_id_per_seconds": 1e300}, "position_id_per_seconds"),
        ("qwen2_5_omni", {"audio_config": {"n_window": 2**30}}, "n_window"),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(name, overrides, key, built):
    with pytest.raises(CheckpointError, match=f"{key} must be"):
        LLM(built(name)[0], hf_overrides=overrides)


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("setting", [{"image_mean": [0.1] * 3}, {"image_std": [0.1] * 3}, {"resample": 2}])
def test_a_video_processor_that_would_be_ignored_is_refused(name, setting, tmp_path):
    with pytest.raises(CheckpointError, match=f"video_processor.{min(setting)} must be"):
        LLM(tiny.build(name, tmp_path, video_processor=setting))


ODD_VALUES = [2**31, 1e300, None, 0, -1, 1, 3, 1e-300, 0.5, "x", True, [], {}, [0], [[1]], [2**31] * 3]


class Edited(Checkpoint):
    """With its JSON files given."""

    def __init__(self, folder, files):
        self._files = files
        super().__init__(str(folder))

    def json(self, file):
        return Config(self._files.get(file, {}), f"{file}: ")


def mutations(values, chosen):
    """Copies with one value replaced, at any depth."""
    for key, value in values.items():
        inner = mutations(value, chosen) if isinstance(value, dict) else ()
        yield from ({**values, key: odd} for odd in itertools.chain(chosen(), inner))


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("count", [1, pytest.param(len(ODD_VALUES), marks=pytest.mark.long)])
@pytest.mark.parametrize("name", tiny.ALL_RECIPES)
def test_an_odd_value_in_a_config_is_refused_by_name_or_planned_with(name, count, built):
    folder, rng, refusals = built(name)[0], random.Random(0), 0
    files = {path.name: json.loads(path.read_text()) for path in folder.glob("*config.json")}
    family, size = family_of(Checkpoint(str(folder))), Size(91, 40)
    for file in sorted(files.keys() - {"tokenizer_config.json", "generation_config.json"}):
        for values in mutations(files[file], lambda: [ODD_VALUES[0], *rng.sample(ODD_VALUES, count)]):
            try:
                layout = family.load_layout(Edited(folder, files | {file: values}))
                assert layout.context_length > 0 < layout.vocabulary_size
                probes = {
                    "image": ImageProbe(size),
                    "video": VideoProbe(size, np.arange(9) / 3, duration=3.0),
                    "audio": AudioProbe(1, layout.sample_rate),
                }
                for kind in layout.placeholders:
                    getattr(layout, f"plan_{kind}")(probes[kind], layout.default_options)
            except CheckpointError as error:
                assert re.match(r"\w+\.json: [\w.]+ must be|the checkpoint has no \w+\.json", str(error))
                refusals += 1
            except RequestError as error:
                assert re.search("do_resize|font", str(error))
    assert refusals > 5


@pytest.mark.parametrize(
    ("name", "part", "setting"),
    [
        ("gemma3n", "image_processor", {"do_center_crop": True}),
        ("whisper", "feature_extractor", {"padding_value": 1.0}),
        ("whisper", "feature_extractor", {"n_fft": 10**5}),
        ("whisper", "feature_extractor", {"padding_side": "left"}),
        ("qwen2_5_omni", "feature_extractor", {"padding_side": "left"}),
    ],
)
def test_a_processor_setting_that_cannot_be_honoured_is_refused(name, part, setting, built):
    checkpoint = Checkpoint(str(built(name)[0]))
    files = {file: checkpoint.json(file).values for file in ("config.json", "processor_config.json")}
    files["processor_config.json"][part] = checkpoint.processor(part, "preprocessor_config.json").values | setting
    with pytest.raises(CheckpointError, match=f"{part}.{min(setting)} must be"):
        family_of(checkpoint).load_layout(Edited(checkpoint.folder, files))
