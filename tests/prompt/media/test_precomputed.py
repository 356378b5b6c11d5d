"""The reference's pixels and embeddings stand for the raw item, offline and over HTTP."""

import base64
import functools
from dataclasses import dataclass

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError
from mirada.families.parts.precomputed.fields import SOUND_NAMES, Fields
from mirada.families.parts.vision.pixels import token_side
from mirada.families.precomputed import is_precomputed, read_precomputed
from mirada.families.registry import family_of
from tests.media.test_tensors import npy, saved
from tests.support.driving import noise
from tests.support.prompting import IMAGE, QWEN, VIDEO, processor, reference_video, tiny_folder
from tests.support.serving import about, refusal, serving

PARAMS = SamplingParams(max_tokens=3, temperature=0, logprobs=0, prompt_logprobs=0, ignore_eos=True)
CHUNKED = {"dtype": "float32", "max_num_batched_tokens": 7, "max_num_seqs": 2, "enable_prefix_caching": False}
RATE, COUNT = 0.5, 4


@dataclass
class Forms:
    raw: object
    pixels: dict
    embeddings: dict


@functools.cache
def layout_of(folder):
    checkpoint = Checkpoint(str(folder))
    return family_of(checkpoint).load_layout(checkpoint)


@functools.cache
def reference(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


@functools.cache
def image_processor(folder):
    """The one that resizes with Pillow, as we do."""
    return transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")


def is_tiled(folder):
    return "smolvlm" in folder.name


def embed(folder, pixels, grid=None):
    """Still attached to its graph, as a user would have it."""
    output = reference(folder).model.get_image_features(pixels, grid)
    parts = [output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]
    return torch.cat([torch.cat(list(part)) for part in parts], dim=-1)


@functools.cache
def images(folder, count=1):
    raw = [noise(0, 130, 70), noise(1, 70, 130)][:count]
    extra = {"return_row_col_info": True} if is_tiled(folder) else {}
    inputs = dict(image_processor(folder)(images=raw, return_tensors="pt", **extra))
    beside = {name: value for name, value in inputs.items() if not name.startswith("pixel")}
    embeddings = embed(folder, inputs["pixel_values"], inputs.get("image_grid_thw"))
    return Forms(raw, inputs, {"image_embeds": embeddings, **beside})


@functools.cache
def video(folder):
    """Qwen's frames need no resizing, which the reference does with another library than for images."""
    step = 20 if is_tiled(folder) else token_side(layout_of(folder).vision.patch)
    times = np.arange(COUNT) / RATE
    frames = np.stack([noise(seed, 3 * step, 2 * step) for seed in range(COUNT)])
    if is_tiled(folder):
        pictures = [Image.fromarray(frame) for frame in frames]
        inputs = image_processor(folder)(images=pictures, do_image_splitting=False, return_tensors="pt")
        pixels, beside = inputs["pixel_values"], {"timestamps": times}
    else:
        inputs = processor(folder)(
            text=VIDEO, **reference_video(frames, RATE, do_sample_frames=False), return_tensors="pt"
        )
        pixels = inputs["pixel_values_videos"]
        beside = {name: inputs[name] for name in ("video_grid_thw", "second_per_grid_ts") if name in inputs}
        if "qwen3" in folder.name:
            beside["timestamps"] = times.reshape(-1, 2).mean(1).tolist()
    embeddings = embed(folder, pixels, beside.get("video_grid_thw"))
    raw = (frames, {"fps": RATE, "do_sample_frames": False})
    return Forms([raw], {"pixel_values_videos": pixels, **beside}, {"video_embeds": embeddings, **beside})


@pytest.fixture(scope="module", params=["smolvlm", *QWEN])
def folder(request, tmp_path_factory):
    return tiny_folder(request.param, tmp_path_factory)


@pytest.fixture(scope="module")
def llm(folder):
    with LLM(folder, threads=1, **CHUNKED) as engine:
        yield engine


def run(llm, folder, order, **media):
    marks = {"i": "<image>", "v": "<video>"} if is_tiled(folder) else {"i": IMAGE, "v": VIDEO}
    [output] = llm.generate(
        {"prompt": "See " + " and ".join(map(marks.get, order)) + "?", "multi_modal_data": media}, PARAMS
    )
    return output


def logprobs(output):
    positions = [*output.prompt_logprobs[1:], *output.outputs[0].logprobs]
    return [entry.logprob for entries in positions if entries for entry in entries.values()]


def assert_same(output, expected):
    assert output.prompt_token_ids == expected.prompt_token_ids
    assert output.outputs[0].token_ids == expected.outputs[0].token_ids
    assert logprobs(output) == pytest.approx(logprobs(expected), abs=1e-4)


@pytest.mark.parametrize(("modality", "order"), [("image", "i"), ("image", "ii"), ("video", "v")])
def test_pixels_and_embeddings_give_the_raw_items_logprobs(llm, folder, modality, order):
    forms = video(folder) if modality == "video" else images(folder, len(order))
    embedded, processed, raw = (
        run(llm, folder, order, **{modality: data}) for data in (forms.embeddings, forms.pixels, forms.raw)
    )
    assert_same(embedded, raw)
    assert_same(processed, raw)
    assert [item["units_encoded"] for item in embedded.media] == [0] * len(order)
    assert processed.media[-1]["units_encoded"] > 0
    for key in ("type", "tokens", "size", "units", "temporal_factor"):
        assert embedded.media[-1].get(key) == processed.media[-1].get(key) == raw.media[-1].get(key)


def test_they_mix_with_raw_items(llm, folder):
    image, clip, other = images(folder), video(folder), noise(9)
    raw = run(llm, folder, "iviiv", image=[*image.raw, other, *image.raw], video=clip.raw * 2)
    mixed = run(llm, folder, "iviiv", image=[image.embeddings, other, image.pixels], video=[clip.embeddings, *clip.raw])
    assert_same(mixed, raw)


def test_a_raw_item_and_a_dict_are_two_items(llm, folder):
    image = images(folder)
    assert_same(
        run(llm, folder, "ii", image=[*image.raw, image.embeddings]), run(llm, folder, "ii", image=image.raw * 2)
    )


def wire(fields, save=saved):
    def encode(value):
        return base64.b64encode(save(torch.as_tensor(value).detach())).decode()

    return {name: encode(value) for name, value in fields.items()}


def test_over_http(llm, folder, tmp_path):
    image, clip = images(folder), video(folder)
    image.raw[0].save(path := tmp_path / "own.png")
    raw = {"type": "image_url", "image_url": {"url": "data:;base64," + base64.b64encode(path.read_bytes()).decode()}}
    parts = [
        {"type": "image_embeds", "image_embeds": wire(image.embeddings)},
        {"type": "video_embeds", "video_embeds": wire(clip.embeddings, npy)},
        {"type": "image_embeds", "image_embeds": wire(image.pixels)},
        raw,
    ]
    originals = [raw, {"type": "video", "video": clip.raw[0]}, raw, raw]
    [expected] = llm.chat([{"role": "user", "content": originals}], PARAMS)
    with serving(folder, dtype="float32", enable_mm_embeds=True) as served:
        messages = [{"role": "user", "content": parts}]
        reply = served.chat(messages, max_tokens=3, logprobs=True, extra_body={"ignore_eos": True})
        answer = [entry.logprob for entry in reply.choices[0].logprobs.content]
        assert answer == pytest.approx(logprobs(expected)[-3:], abs=1e-4)
        assert [item["units_encoded"] for item in reply.media[:2]] == [0, 0]
        assert served.plan(messages=messages).json()["prompt_tokens"] == reply.usage.prompt_tokens
        assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)
        sources = [{"image_embeds": value} for value in (str(path), {"url": str(path)}, {"image_embeds": str(path)})]
        for fields in (*sources, {"url": str(path)}, {"image_embeds": 5}, {"image_embeds": [[]]}, {}):
            assert "content[0]" in refusal(served.post(messages=about({"type": "image_embeds", **fields})))["message"]


def test_any_float_type_becomes_an_array_of_our_own(folder):
    fields = images(folder).embeddings
    tensor = fields["image_embeds"].bfloat16()
    array, keys = tensor.detach().float().numpy(), set()
    sglang = {"image_embeds": None, "format": "precomputed_embedding", "feature": tensor, "pixel_values": [0.0]}
    changes = [{"image_embeds": value} for value in (tensor, tensor.double(), array, array.tolist(), [tensor])]
    for change in (*changes, sglang, {"image_embeds": None, "precomputed_features": array}):
        [(_, units)] = read_precomputed(layout_of(folder), "image", fields | change)
        for part in (part for unit in units for part in unit.encoded.parts):
            assert part.dtype == np.float32 and part.flags.writeable and not np.shares_memory(part, array)
        keys.add(tuple(unit.key for unit in units))
    assert len(keys) == 1


def test_bad_data_is_refused_by_name(folder):
    for fields, name in ((images(folder).embeddings, "image_embeds"), (images(folder).pixels, "pixel_values")):
        good = fields[name].detach()
        wrong = [good[..., 1:], torch.cat([good, good]), good[:0], good.long(), good.to_sparse(), good.to("meta")]
        wrong += [good * torch.nan, good.double() * 1e300, "text", {}, [None], 1.5]
        for value in wrong:
            with pytest.raises(RequestError, match=name):
                read_precomputed(layout_of(folder), "image", fields | {name: value})
        for change, words in (({"grid": 1}, "unknown key 'grid'"), ({name: None}, "neither")):
            with pytest.raises(RequestError, match=words):
                read_precomputed(layout_of(folder), "image", fields | change)
    with pytest.raises(RequestError, match="image_embeds and pixel_values"):
        read_precomputed(layout_of(folder), "image", images(folder).embeddings | images(folder).pixels)


def test_pixels_that_were_never_normalised_get_a_warning(folder):
    fields = images(folder).pixels
    assert not any(plan.warnings for plan, _ in read_precomputed(layout_of(folder), "image", fields))
    raw = fields | {"pixel_values": fields["pixel_values"].clamp(0, 1) * 255}
    assert "not to be normalised" in read_precomputed(layout_of(folder), "image", raw)[0][0].warnings[0]


def test_a_feature_extractors_own_mask_says_which_frames_are_real():
    made = transformers.WhisperFeatureExtractor()(np.zeros(16_000), sampling_rate=16_000, return_attention_mask=True)
    [clip] = Fields(made, "audio", SOUND_NAMES).features(80, bands_first=True)
    assert len(clip) == 100
    of_tokens = {**made, "input_ids": [[1, 2]], "attention_mask": [[1, 1]]}
    assert Fields(of_tokens, "audio", SOUND_NAMES).frame_counts() is None


def test_grids_and_times_are_never_guessed(folder):
    for modality, fields in (("image", images(folder).embeddings), ("video", video(folder).embeddings)):
        for name in fields.keys() - {f"{modality}_embeds"}:
            for value in (None, -torch.as_tensor(fields[name]), [1] * 7, [10**30], [float("nan")]):
                with pytest.raises(RequestError, match=name if value is None or name != "rows" else "rows|cols"):
                    read_precomputed(layout_of(folder), modality, fields | {name: value})
    with pytest.raises(RequestError, match=r"needs (rows|image_grid_thw)"):
        read_precomputed(layout_of(folder), "image", images(folder).embeddings["image_embeds"].flatten(0, -2))


def test_bare_embeddings_are_images_of_one_tile(tmp_path_factory):
    folder, raw = tiny_folder("smolvlm", tmp_path_factory), [noise(3), noise(4)]
    pixels = image_processor(folder)(images=raw, do_image_splitting=False, return_tensors="pt")
    embeddings = embed(folder, pixels["pixel_values"]).view(2, 9, -1)
    assert is_precomputed(layout_of(folder), embeddings)
    assert not any(is_precomputed(layout_of(folder), data) for data in (raw[0], np.ones((9, 9, 3)), "a.png"))
    with LLM(folder, threads=1, dtype="float32", mm_processor_kwargs={"do_image_splitting": False}) as llm:
        expected = run(llm, folder, "ii", image=raw)
        for data in (embeddings, list(embeddings), embeddings.detach().numpy()):
            assert_same(run(llm, folder, "ii", image=data), expected)
    with pytest.raises(RequestError, match="pixel_attention_mask"):
        read_precomputed(layout_of(folder), "image", {**pixels, "pixel_attention_mask": [1, 0]})


def test_a_text_model_takes_none(tiny_llama):
    with pytest.raises(RequestError, match="takes no"):
        read_precomputed(layout_of(tiny_llama), "image", {"image_embeds": [[0.5]]})
