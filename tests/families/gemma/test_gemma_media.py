"""What Gemma 3 and Gemma 4 see and hear, against transformers, beyond the cases that every family gets."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import ImageProbe, Size
from mirada.families.gemma4.sounds import MelCutter
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.cpu import instruction_sets
from mirada.ops.reference import ReferenceOps
from mirada.prompt.inputs import Chat
from mirada.verify.reference import Reference
from tests import tiny
from tests.families.gemma.test_gemma3n import RATE, pillow_processor, processed, prompt, sound
from tests.families.test_published_configs import Listed, user
from tests.samples.documents import coloured
from tests.samples.listings import PUBLISHED, listing, needs_published
from tests.support.driving import noise, scores
from tests.support.prompting import builder, frames, reference_video, tiny_folder, with_video

PICTURE, IMAGE, VIDEO, AUDIO = "<start_of_image>", "<|image|>", "<|video|>", "<|audio|>"
NEW_TOKENS = 4
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 20}


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return functools.partial(tiny_folder, tmp_path_factory=tmp_path_factory)


def engine(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "device": "cpu", "threads": 1} | settings)


def generate(llm, prompts):
    """The reference would take a media token in an answer for a place to fill, so answers are of plain bytes."""
    allowed = list(range(100, 200))
    return llm.generate(prompts, SamplingParams(seed=0, max_tokens=NEW_TOKENS, allowed_token_ids=allowed, logprobs=5))


@functools.cache
def reference_of(folder):
    return Reference(Checkpoint(str(folder)))


def check(output, folder, inputs):
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    logits, _ = reference_of(folder).run(inputs, output.outputs[0].token_ids[:-1])
    for ours, theirs in zip(scores(output), logits[-NEW_TOKENS:].log_softmax(1), strict=True):
        assert list(ours.values()) == pytest.approx(theirs[list(ours)].tolist(), abs=1e-3)


def test_pan_and_scan_equals_the_reference(folder_of):
    folder = folder_of("gemma3")
    sizes = {(100, 31): 4, (40, 101): 4, (400, 30): 5, (50, 45): 1, (90, 19): 1}
    cases = [{"text": f"see\n{PICTURE}what?", "image": noise(0, *size), **CROPS} for size in sizes]
    with engine(folder) as llm:
        outputs = generate(llm, [prompt(**case) for case in cases])
    assert [output.media[0]["units"] for output in outputs] == list(sizes.values())
    for output, case in zip(outputs, cases, strict=True):
        check(output, folder, processed(folder, **case))


def test_gemma3_takes_processed_pixels_and_embeddings(folder_of):
    folder, text = folder_of("gemma3"), f"{PICTURE}what?"
    inputs = processed(folder, text, noise(0, 100, 31), **CROPS)
    with torch.inference_mode():
        seen = reference_of(folder)._model.model.get_image_features(inputs["pixel_values"]).pooler_output
    with engine(folder) as llm:
        for given in ({"pixel_values": inputs["pixel_values"]}, {"image_embeds": seen}):
            check(generate(llm, prompt(text, given | {"num_crops": [3]}))[0], folder, inputs)


@pytest.mark.parametrize("name", ["gemma4", "gemma4_unified"])
def test_a_larger_budget_a_thin_picture_and_a_long_recording_equal_the_reference(name, folder_of):
    folder, samples = folder_of(name), sound(31 * RATE)
    pictures = [
        {"text": f"{IMAGE}what?", "image": noise(0, 50, 70), "max_soft_tokens": 140},
        {"text": f"{IMAGE}what?", "image": noise(1, 400, 3)},
    ]
    with engine(folder) as llm:
        *seen, heard = generate(llm, [*(prompt(**case) for case in pictures), prompt(f"{AUDIO}what?", audio=samples)])
    for output, case in zip(seen, pictures, strict=True):
        check(output, folder, processed(folder, **case))
    assert [heard.media[0][key] for key in ("units", "duration", "tokens")] == [2, 31, 31 * 25]
    clips = [samples[: 30 * RATE], samples[30 * RATE :]] if name == "gemma4" else [samples]
    check(heard, folder, processed(folder, AUDIO * len(clips) + "what?", audio=clips))


def test_one_sample_is_padded_with_silence(folder_of):
    folder, sample = folder_of("gemma4"), np.array([0.5], np.float32)
    with engine(folder) as llm:
        [output] = generate(llm, prompt(AUDIO, audio=sample))
    check(output, folder, processed(folder, AUDIO, audio=np.pad(sample, (0, 160))))


@pytest.mark.skipif(not instruction_sets(), reason="equal bits need the native kernels")
@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_unified"])
def test_a_unit_does_not_depend_on_those_beside_it(name, quantization, folder_of):
    prompts = [prompt(PICTURE if name == "gemma3" else IMAGE, noise(seed, 30 + 20 * seed, 40)) for seed in range(3)]
    if name != "gemma3":
        prompts[1:1] = [prompt(AUDIO, audio=sound(samples)) for samples in (9000, 4321)]
    uncached = {"enable_prefix_caching": False, "mm_processor_cache_gb": 0}
    with engine(folder_of(name), dtype="auto", quantization=quantization, **uncached) as llm:
        together = [scores(output) for output in generate(llm, prompts)]
        assert together == [scores(generate(llm, one)[0]) for one in prompts]


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "gemma4_moe", "gemma4_unified"])
def test_random_weights_run_and_the_encoders_can_be_left_out(name, folder_of):
    picture = prompt(PICTURE if name == "gemma3" else IMAGE, noise(0))
    with engine(folder_of(name), load_format="dummy") as llm:
        assert len(generate(llm, picture)[0].outputs[0].token_ids) == NEW_TOKENS
    with engine(folder_of(name), limit_mm_per_prompt=dict.fromkeys(tiny.RECIPES[name].modalities, 0)) as blind:
        check(generate(blind, "this is a text")[0], folder_of(name), processed(folder_of(name), "this is a text"))


@pytest.mark.parametrize("samples", [161, 320, 321, 640, 801, 4321])
@pytest.mark.parametrize("settings", [{}, {"frame_length_ms": 25, "fft_overdrive": True, "preemphasis": 0.9}])
def test_features_equal_the_references(samples, settings):
    cutter = MelCutter(Config(settings, ""))
    for wave in (sound(samples), np.sin(np.arange(samples, dtype=np.float32) * 0.17)):
        wave = np.pad(wave, (0, 40 if settings else 0))  # The longer frame needs so many more samples.
        expected = transformers.Gemma4AudioFeatureExtractor(**settings)([wave])
        real = expected["input_features"][0][expected["input_features_mask"][0]]
        np.testing.assert_allclose(cutter.features(wave), real, rtol=0, atol=1e-4)
        assert cutter.tokens(len(wave)) == len(real[::4])


@pytest.mark.parametrize("budget", [70, 280, 1120])
def test_pictures_are_scaled_as_in_the_reference(budget, folder_of):
    from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

    files = Checkpoint(str(folder_of("gemma4")), overrides={"vision_config": {"position_embedding_size": 10240}})
    layout = family_of(files).load_layout(files)
    options = layout.override(layout.default_options, {"max_soft_tokens": budget})
    sides = np.exp(np.random.default_rng(0).uniform(0, 9, (500, 2))).astype(int).tolist()
    for width, height in [*sides, (70, 1), (10, 7), (640, 448), (1, 1)]:
        expected = get_aspect_ratio_preserving_size(height, width, 4, budget * 9, 3)
        assert layout.plan_image(ImageProbe(Size(width, height)), options).size == expected[::-1]


def test_a_budget_shrinks_pictures_and_videos(folder_of):
    def planned(name, given):
        [plan] = builder(folder_of(name)).build(given).media
        return plan.units, plan.tokens

    assert planned("gemma3", prompt(PICTURE, noise(0, 400, 30), **CROPS, max_media_tokens=30)) == (3, 27)
    assert planned("gemma4", prompt(IMAGE, noise(0, 40, 40), max_soft_tokens=560, max_media_tokens=200)) == (1, 121)
    film = frames(6, (64, 64)), {"fps": 1}
    assert planned("gemma4", with_video(film, VIDEO, max_soft_tokens=140, max_media_tokens=400)) == (6, 384)
    assert planned("gemma4", with_video(film, VIDEO, max_soft_tokens=140, max_media_tokens=200)) == (3, 192)


@pytest.mark.parametrize(
    ("name", "given", "words"),
    [
        ("gemma3", prompt(PICTURE, noise(0), pan_and_scan_max_num_crops=0), "pan_and_scan_max_num_crops must be"),
        ("gemma4", prompt(IMAGE, noise(0), max_soft_tokens=100), "max_soft_tokens must be one of 70, 140"),
        ("gemma4", prompt(IMAGE, noise(0, 300, 1), max_soft_tokens=280), "has positions for 143"),
        ("gemma4", prompt(IMAGE, noise(0), use_audio_in_video=True), "use_audio_in_video"),
        ("gemma4_moe", prompt(AUDIO, audio=sound(999)), "audio"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(name, given, words, folder_of):
    with pytest.raises(RequestError, match=words):
        builder(folder_of(name)).build(given)


@pytest.mark.parametrize(
    ("name", "section", "change"),
    [
        ("gemma3", "vision_config", {"model_type": "clip_vision_model"}),
        ("gemma4", "vision_config", {"num_key_value_heads": 1}),
        ("gemma4", "audio_config", {"attention_context_right": 2}),
        ("gemma4", "audio_config", {"attention_chunk_size": 4}),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(name, section, change, folder_of):
    files = Checkpoint(str(folder_of(name)), overrides={section: change})
    with pytest.raises(CheckpointError, match=f"{section}.{min(change)} must be"):
        family_of(files).load_layout(files)


@needs_published
@pytest.mark.parametrize("name", ["gemma-3-4b-it", "gemma-4-E2B-it", "gemma-4-26B-A4B", "gemma-4-12B-it"])
def test_a_published_config_accounts_for_every_tensor(name):
    checkpoint, tensors = Checkpoint(str(PUBLISHED / name)), listing(PUBLISHED / name)
    family, weights = family_of(checkpoint), StoredWeights(dict.fromkeys(tensors, Listed(tensors)))
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    family.model_class()(loader, family.load_layout(checkpoint))
    weights.check_all_read()
    counts = {"gemma-3-4b-it": (883, 4_300_079_472), "gemma-4-12B-it": (677, 11_907_350_320 + 52_379_904)}
    if name in counts:
        assert (len(tensors), sum(tensor.numel() for tensor in tensors.values())) == counts[name]


def with_published_settings(name, tiny_one, folder):
    """The published config, template and processor settings, with a made-up vocabulary."""
    shutil.copyfile(tiny_one / "tokenizer.json", folder / "tokenizer.json")
    shutil.copyfile(tiny_one / "tokenizer_config.json", folder / "tokenizer_config.json")
    for source in (PUBLISHED / name).iterdir():
        if source.name != "added_tokens.json":
            shutil.copyfile(source, folder / source.name)
    own = json.loads((tiny_one / "config.json").read_text())
    ids = {key: value for key, value in own.items() if "_token_i" in key}
    tiny.edit_json(folder / "config.json", lambda config: config.update(ids))
    return folder


@needs_published
@pytest.mark.parametrize(("name", "recipe"), [("gemma-3-4b-it", "gemma3"), ("gemma-4-E2B-it", "gemma4")])
def test_prompts_equal_the_references_under_the_published_templates(name, recipe, folder_of, tmp_path):
    folder = with_published_settings(name, folder_of(recipe), tmp_path)
    ours, theirs = builder(folder), pillow_processor(folder)
    picture, film, samples = noise(0, 700, 260), frames(67, (60, 40)), sound(20_001)
    image = {"type": "image", "image": picture}
    system, reply = {"role": "system", "content": "Be brief."}, {"role": "assistant", "content": "It is."}
    chats = [([system, user(image, "What?\n"), reply, user("and\n", image, image, " this 1?")], {})]
    if recipe == "gemma3":
        chats.append(([user("see ", image, "this")], {"do_pan_and_scan": True}))
    else:
        video = {"type": "video", "video": (film, {"fps": 0.7, "do_sample_frames": True})}
        chats.append(([user("See 1", video, "\nWell?", {"type": "audio", "audio": (samples, RATE)}, image)], {}))
    for messages, options in chats:
        kinds = [part["type"] for message in messages for part in message["content"] if isinstance(part, dict)]
        media = {"images": [picture] * kinds.count("image")}
        if "video" in kinds:
            media |= reference_video(film, 0.7, do_sample_frames=True) | {"audio": [samples]}
        text = theirs.apply_chat_template(messages, add_generation_prompt=True)
        ids = list(theirs(text=[text], add_special_tokens=False, **media, **options)["input_ids"][0])
        assert ours.build(Chat(messages=messages, mm_processor_kwargs=options)).token_ids == ids
        data = {"image": media["images"]}
        if "video" in kinds:
            data |= {"video": [video["video"]], "audio": [(samples, RATE)]}
        expanded = {"prompt_token_ids": ids, "multi_modal_data": data, "mm_processor_kwargs": options}
        assert ours.build(expanded).token_ids == ids


def test_adjacent_pictures_stay_apart_beside_a_document(folder_of):
    """Gemma 3's placeholder is also the marker before a picture."""
    given = prompt(PICTURE * 3, [noise(0), noise(1), coloured(2)])
    assert len(builder(folder_of("gemma3")).build(given).media) == 4
