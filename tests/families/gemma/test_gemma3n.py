"""Gemma 3n against transformers, beyond the cases that every family gets."""

import functools
import re
import shutil

import numpy as np
import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import Unit
from mirada.families.gemma3n.inputs import Features
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.cpu import instruction_sets
from mirada.ops.interface import Ops
from mirada.ops.reference import ReferenceOps
from mirada.output.detokenizer import Detokenizer
from mirada.prompt.inputs import Chat
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.scheduler.caches.full import FullCache
from mirada.scheduler.caches.sliding import SlidingCache
from mirada.verify.processor import pillow_image_processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.families.test_published_configs import Listed
from tests.samples.listings import PUBLISHED, listing, needs_published
from tests.support.driving import noise, scores
from tests.support.prompting import builder, processor, tiny_folder
from tests.tiny.families.gemma import AUDIO_TOKENS, WINDOW

RATE = 16_000
IMAGE, AUDIO = "<image_soft_token>", "<audio_soft_token>"
TEXT = "this is a text, señor, that is  far longer than the window\n\n\nof 中文 🙂"
PARAMS = SamplingParams(seed=0, max_tokens=WINDOW + 4, ignore_eos=True, logprobs=5)


def sound(samples, seed=0):
    """A rising tone in noise that swells and fades."""
    time, rng = np.arange(samples) / RATE, np.random.default_rng(seed)
    return (0.3 * np.sin(900 * time + 300 * time**2) + 0.1 * np.cos(7 * time) * rng.normal(size=samples)).astype("f")


def prompt(text, image=None, audio=None, **options):
    data = {"image": image, "audio": (audio, RATE) if isinstance(audio, np.ndarray) else audio}
    given = {modality: item for modality, item in data.items() if item is not None}
    return {"prompt": text, "multi_modal_data": given, "mm_processor_kwargs": options}


CASES = {
    "text": {"text": TEXT},
    "image": {"text": f"see\n{IMAGE}\nwhat is it?", "image": noise(0, 90, 70)},
    "smaller image": {"text": f"{IMAGE}and?", "image": noise(0, 90, 70), "size": {"height": 64, "width": 64}},
    "audio": {"text": f"hear {AUDIO} this", "audio": sound(5 * RATE + 77)},
    "both": {"text": f"{TEXT}{AUDIO}{IMAGE}well?", "image": noise(1), "audio": sound(2 * RATE, 1)},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_folder("gemma3n", tmp_path_factory)


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(Checkpoint(str(folder)))


@pytest.fixture(scope="module")
def llm(folder):
    with engine(folder, enable_prefix_caching=False, max_num_batched_tokens=1024) as llm:
        yield llm


def engine(folder, **settings):
    return LLM(folder, **{"dtype": "float32", "device": "cpu", "threads": 1} | settings)


def generate(llm, prompts):
    """The reference would take a media token in an answer for a place to fill."""
    banned = dict.fromkeys(llm.get_tokenizer().convert_tokens_to_ids([IMAGE, AUDIO]), -100.0)
    return llm.generate(prompts, SamplingParams(**vars(PARAMS) | {"logit_bias": banned}))


@functools.cache
def pillow_processor(folder):
    whole = transformers.AutoProcessor.from_pretrained(folder)
    whole.image_processor = pillow_image_processor(folder)
    return whole


def processed(folder, text, image=None, audio=None, **options):
    inputs = pillow_processor(folder)(text=[text], images=image, audio=audio, return_tensors="pt", **options)
    return {name: value for name, value in inputs.items() if name != "attention_mask"}


def check(output, reference, inputs):
    assert output.prompt_token_ids == inputs["input_ids"][0].tolist()
    logits, _ = reference.run(inputs, output.outputs[0].token_ids[:-1])
    for ours, theirs in zip(scores(output), logits[-PARAMS.max_tokens :].log_softmax(1), strict=True):
        assert list(ours.values()) == pytest.approx(theirs[list(ours)].tolist(), abs=1e-3)


def test_one_batch_of_every_kind_equals_the_reference(folder, llm, reference):
    outputs = generate(llm, [prompt(**case) for case in CASES.values()])
    for output, case in zip(outputs, CASES.values(), strict=True):
        check(output, reference, processed(folder, **case))


@pytest.mark.long
@pytest.mark.parametrize(("shards", "stages"), [(2, 1), (1, 2), (2, 2)])
def test_tensor_and_pipeline_parallelism_equal_the_reference(folder, reference, shards, stages):
    cases = [CASES["text"], CASES["both"]]
    with engine(folder, tensor_parallel_size=shards, pipeline_parallel_size=stages) as divided:
        outputs = generate(divided, [prompt(**case) for case in cases])
    for output, case in zip(outputs, cases, strict=True):
        check(output, reference, processed(folder, **case))


@pytest.mark.parametrize(("dtype", "ahead"), [("auto", 1), pytest.param("float32", 0, marks=pytest.mark.long)])
def test_chunks_neighbours_the_prefix_cache_and_running_ahead_change_nothing(folder, dtype, ahead, monkeypatch):
    prompts = [prompt(**CASES[name]) for name in ("both", "text", "audio")]
    with engine(folder, dtype=dtype, enable_prefix_caching=False, max_num_batched_tokens=1024) as whole:
        expected = [scores(generate(whole, one)[0]) for one in prompts]
    monkeypatch.setattr(Ops, "steps_ahead", ahead)
    with engine(folder, dtype=dtype, max_num_batched_tokens=13) as chunked:
        first, again = generate(chunked, prompts), generate(chunked, prompts)
    assert all(output.num_cached_tokens > WINDOW for output in again)
    for output, rows in zip(first + again, expected * 2, strict=True):
        assert scores(output) == (rows if instruction_sets() else [pytest.approx(row, abs=1e-2) for row in rows])


def test_sliding_layers_keep_only_their_window(folder, reference):
    text, sizes = TEXT * 8, {"kv_cache_memory_bytes": 1 << 19, "max_num_seqs": 1, "max_num_batched_tokens": 32}
    with engine(folder, **sizes) as sliding, engine(folder, hf_overrides={"sliding_window": 2048}, **sizes) as wide:
        check(generate(sliding, text)[0], reference, processed(folder, text))
        with pytest.raises(RequestError, match="KV cache"):
            generate(wide, text)


def test_the_markers_have_embeddings_of_their_own_even_without_encoders(folder, reference):
    text = "<start_of_image>a<end_of_image><start_of_audio>b<end_of_audio>"
    with engine(folder, limit_mm_per_prompt={"image": 0, "audio": 0}) as blind:
        check(generate(blind, text)[0], reference, processed(folder, text))


def test_a_long_recording_is_heard_whole_as_several_clips(folder, llm, reference):
    samples = sound(33 * RATE)
    [output] = generate(llm, prompt(f"{AUDIO}what?", audio=samples))
    assert (output.media[0]["units"], output.media[0]["duration"]) == (2, 33)
    clips = [samples[: 30 * RATE], samples[30 * RATE :]]
    inputs = processed(folder, f"{AUDIO}{AUDIO}what?", audio=clips)
    # In a batch, the reference lets a clip hear a little of its padding. These are as if each came alone.
    alone = processed(folder, AUDIO, audio=clips[1])["input_features"].shape[1]
    assert alone % 60 > 6, "the last token would see the padding"
    inputs["input_features_mask"][1, alone:] = False
    check(output, reference, inputs)


def test_one_sample_is_padded_with_silence(folder, llm, reference):
    [output] = generate(llm, prompt(AUDIO, audio=np.array([0.5], np.float32)))
    check(output, reference, processed(folder, AUDIO, audio=np.pad(np.array([0.5], np.float32), (0, 512))))


@pytest.mark.parametrize("samples", [513, 640, 641, 4321, 3 * RATE])
@pytest.mark.parametrize(
    "settings", [{}, {"frame_length_ms": 25, "hop_length_ms": 12, "fft_overdrive": False, "preemphasis": 0.0}]
)
def test_features_equal_the_references(samples, settings):
    tone = np.sin(np.arange(samples, dtype=np.float32) * 0.17)
    for wave in (sound(samples), tone, np.zeros(samples, np.float32)):
        expected = transformers.Gemma3nAudioFeatureExtractor(**settings)(wave)["input_features"][0]
        np.testing.assert_allclose(Features(Config(settings, ""))(wave), expected, rtol=0, atol=1e-5)


def test_processed_media_and_embeddings_give_the_same_answer(folder, llm, reference):
    case, model = CASES["both"], reference._model.model
    inputs = processed(folder, **case)
    features, mask = inputs["input_features"], inputs["input_features_mask"]
    padded = torch.nn.functional.pad(features, (0, 0, 0, 9)), torch.nn.functional.pad(mask, (0, 9))
    with torch.inference_mode():
        seen = model.get_image_features(inputs["pixel_values"]).pooler_output
        heard = model.get_audio_features(features, ~mask).pooler_output[0]
        filler = model.embed_audio(input_ids=torch.tensor([model.vocab_size - 1] * (AUDIO_TOKENS - len(heard))))
    for image, audio in (
        ({"pixel_values": inputs["pixel_values"]}, {"input_features": padded[0], "input_features_mask": padded[1]}),
        ({"image_embeds": seen}, {"audio_embeds": torch.cat([heard, filler])}),
    ):
        check(generate(llm, prompt(case["text"], image, audio))[0], reference, inputs)
    with pytest.raises(RequestError, match=f"audio_embeds must be a multiple of {AUDIO_TOKENS}"):
        generate(llm, prompt(AUDIO, audio={"audio_embeds": heard}))


def encoded(checkpoint, dtype, units):
    family = family_of(checkpoint)
    loader = Loader(ReferenceOps(torch.device("cpu"), dtype), StoredWeights.open(weight_files(checkpoint)))
    job, pauses = family.model_class()(loader, family.load_layout(checkpoint)).encode(units), 0
    while True:
        try:
            next(job)
        except StopIteration as end:
            return end.value.embeddings, pauses
        pauses += 1


def test_large_convolutions_survive_float16_and_the_encoders_give_way(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "model")
    tiny.edit_weights(
        copy, lambda weights: weights["model.vision_tower.timm_model.blocks.0.1.conv_pwl.weight"].mul_(1e5)
    )
    units = [
        Unit(np.asarray(noise(0, 64, 64))[None], 16),
        Unit(Features(Config({}, ""))(sound(RATE)), AUDIO_TOKENS, modality="audio"),
    ]
    (wide, pauses), (half, _) = (encoded(Checkpoint(str(copy)), dtype, units) for dtype in (torch.float32, torch.half))
    assert pauses == 84 + 2
    torch.testing.assert_close(half.float(), wide, rtol=0, atol=0.03)


def test_a_stem_without_its_bias_has_none(folder, tmp_path):
    name, units = "model.vision_tower.timm_model.conv_stem.conv.bias", [Unit(np.asarray(noise(0, 32, 32))[None], 16)]
    copy, outputs = shutil.copytree(folder, tmp_path / "model"), []
    for change in (lambda weights: weights[name].zero_(), lambda weights: weights.pop(name)):
        tiny.edit_weights(copy, change)
        outputs.append(encoded(Checkpoint(str(copy)), torch.float32, units)[0])
    torch.testing.assert_close(*outputs)


@pytest.mark.parametrize(
    ("section", "key", "value"),
    [
        ("text_config", "altup_active_idx", 1),
        ("text_config", "hidden_activation", "silu"),
        ("text_config", "rope_scaling", {"rope_type": "linear", "factor": 2}),
        ("text_config", "num_kv_shared_layers", 4),
        ("text_config", "intermediate_size", [96]),
        ("text_config", "activation_sparsity_pattern", 1),
        ("text_config", "layer_types", ["chunked_attention"] * 5),
        ("vision_config", "architecture", "mobilenetv5_base"),
        ("vision_config", "model_args", {"pad_type": ""}),
        ("audio_config", "conf_attention_context_right", 2),
        ("audio_config", "sscp_conv_stride_size", [[2, 2], [1, 1]]),
        ("audio_config", "vocab_offset", 5),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(folder, section, key, value):
    with pytest.raises(CheckpointError, match=rf"{section}\.{key} must be"):
        LLM(folder, hf_overrides={section: {key: value}})


@pytest.mark.parametrize("options", [{"size": {"height": 129, "width": 64}}, {"size": 64}, {"max_pixels": 64}])
def test_a_bad_option_is_refused(folder, options):
    with pytest.raises(RequestError, match=min(options)):
        builder(folder).build(prompt(IMAGE, noise(0), **options))


@pytest.mark.parametrize("name", ["image", "both"])
def test_ids_whether_expanded_or_not_have_their_line_ends_merged(folder, name):
    ids, data = processed(folder, **CASES[name])["input_ids"][0].tolist(), prompt(**CASES[name])["multi_modal_data"]
    for given in (ids, processor(folder).tokenizer.encode(CASES[name]["text"])):
        assert builder(folder).build({"prompt_token_ids": given, "multi_modal_data": data}).token_ids == ids


def test_text_comes_back_from_its_tokens(folder):
    tokenizer = Tokenizer(Checkpoint(str(folder)), None)
    ids, stream = tokenizer.encode(f" {TEXT}"), Detokenizer(tokenizer, skip_special_tokens=True)
    assert ids == processor(folder).tokenizer.encode(f" {TEXT}")
    assert "".join(map(stream.add, ids)) + stream.finish() == f" {TEXT}"


@needs_published
def test_the_published_template(folder):
    template = (PUBLISHED / "gemma-3n-E2B" / "chat_template.jinja").read_text()
    picture, samples = noise(0), sound(RATE)

    def messages(audio):
        media = [{"type": "image", "image": picture}, {"type": "audio", "audio": audio}]
        turns = {"system": [], "user": media * 2, "assistant": []}
        chat = [{"role": role, "content": [*parts, {"type": "text", "text": TEXT}]} for role, parts in turns.items()]
        return [*chat, chat[1]]

    expected = processor(folder).apply_chat_template(
        messages(samples), chat_template=template, add_generation_prompt=True, tokenize=True
    )
    ids = builder(folder).build(Chat(messages=messages((samples, RATE)), chat_template=template)).token_ids
    assert ids == list(expected[0])
    assert ids.count(processor(folder).tokenizer.bos_token_id) == 1


@needs_published
def test_the_published_config_accounts_for_every_tensor_and_keeps_20_caches():
    checkpoint, tensors = Checkpoint(str(PUBLISHED / "gemma-3n-E2B")), listing(PUBLISHED / "gemma-3n-E2B")
    for name in [name for name in tensors if re.search(r"layers\.[0-9]\.self_attn\.[kv]", name)]:
        tensors[name.replace("layers.", "layers.2")] = tensors[name]  # as transformers 4 saved the sharing layers
    family, weights = family_of(checkpoint), StoredWeights(dict.fromkeys(tensors, Listed(tensors)))
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    model = family.model_class()(loader, family.load_layout(checkpoint))
    weights.check_all_read()
    assert model.decoder.cache_kinds == [*[SlidingCache(2, 256, 512)] * 4, FullCache(2, 256)] * 4
