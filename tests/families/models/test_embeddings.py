"""CLIP and SigLIP against transformers, and what the engine does around them."""

import asyncio
import functools
import json
import runpy
import shutil
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from mirada import LLM, AsyncLLM
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import Weights
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError, RequestError
from mirada.core.media import Size
from mirada.families.clip.model import Clip
from mirada.layers.loader import Loader
from mirada.media.dummy import dummy_image
from mirada.media.image.item import ImageItem
from mirada.ops.cpu import CpuOps, instruction_sets
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.prompt.inputs import Chat
from mirada.verify.embedding import EmbeddingReference, prompt_for
from mirada.verify.run import verify
from tests import tiny

NAMES = ["clip", "siglip"]
SIZES = [Size(205, 99), Size(61, 250), Size(56, 56), Size(9, 12), Size(3, 400)]
PICTURES = [Image.fromarray(dummy_image(size, seed)) for seed, size in enumerate(SIZES)]
TEXTS = ["a", "The Cat's  hat,\nSEÑOR: 中文 12!", "x" * 62, "one<|endoftext|> two", "cafe\u0301 "]
MIXED = [subject for pair in zip(TEXTS, PICTURES, strict=True) for subject in pair]
VARIANTS = {
    "plain": {},
    "published": {"old_config": True},
    "one layer": {"text": {"num_hidden_layers": 1, "hidden_act": "gelu"}, "vision": {"num_hidden_layers": 1}},
}


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return functools.cache(lambda name, kind="plain": tiny.build(name, tmp_path_factory.mktemp(name), **VARIANTS[kind]))


@pytest.fixture(scope="module")
def reference():
    return functools.cache(lambda folder: EmbeddingReference(Checkpoint(str(folder))))


@pytest.fixture
def llm(built):
    with LLM(built("clip"), threads=1, device="cpu") as engine:
        yield engine


def vectors(llm, subjects, **options):
    return np.array([one.outputs.embedding for one in llm.embed(list(map(prompt_for, subjects)), **options)])


def metric(llm, name):
    return next(one for one in llm.get_metrics() if one.name == f"mirada:{name}")


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("variant", "kernels"),
    [*(("plain", kernels) for kernels in instruction_sets()), *((variant, "reference") for variant in VARIANTS)],
)
def test_float32_equals_the_reference(name, variant, kernels, built, reference, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    folder = built(name, variant)
    with LLM(folder, dtype="float32", threads=1, device="cpu") as llm:
        outputs = llm.embed(list(map(prompt_for, MIXED)))
    for subject, output in zip(MIXED, outputs, strict=True):
        assert reference(folder).compare(subject, output).fault is None
    ours, theirs = (
        np.array([one.outputs.embedding for one in outputs]),
        np.stack(list(map(reference(folder).vector, MIXED))),
    )
    assert np.abs(ours - theirs)[:-1].max() < 1e-5  # of the last picture, a strip, only the middle is resized
    assert (theirs @ theirs.T - np.eye(len(MIXED))).max() < 0.9999, "such alike vectors would hide a mix-up"


@pytest.mark.skipif(not instruction_sets(), reason="needs the native kernels")
@pytest.mark.parametrize("name", NAMES)
def test_the_default_arithmetic_is_close_and_the_same_alone_or_in_a_batch(name, built, reference):
    with LLM(built(name), threads=1, device="cpu") as llm:
        together = vectors(llm, MIXED)
        llm.reset_mm_cache()
        alone = np.concatenate([vectors(llm, [subject]) for subject in MIXED])
        assert metric(llm, "encoder_units").value == 2 * len(MIXED)
    assert np.array_equal(together, alone)
    assert min(together[index] @ reference(built(name)).vector(one).numpy() for index, one in enumerate(MIXED)) > 0.9999


@pytest.mark.parametrize("name", NAMES)
def test_verify_passes_and_notices_a_fault(name, built, monkeypatch):
    report = verify(str(built(name)), threads=1)
    assert not report.mismatches
    assert str(report).count(" ok") == 3
    monkeypatch.setattr("mirada.families.clip.inputs.SquareCrop.__call__", lambda self, p: p.resize([self.side] * 2, 0))
    assert [fault.partition(",")[0] for fault in verify(str(built(name)), threads=1).mismatches] == [
        "image",
        "second image",
    ]


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_torch_file_of_views_and_a_tokenizer_without_a_class_load(dtype, built, tmp_path):
    """A conversion that transposes a matrix leaves a view, and PyTorch's format keeps that."""
    folder = shutil.copytree(built("clip", "published"), tmp_path / "copy")
    stored = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    views = {name: tensor.T.contiguous().T for name, tensor in stored.items() if tensor.ndim == 2}
    torch.save(stored | views, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    tiny.edit_json(folder / "tokenizer_config.json", lambda config: config.pop("tokenizer_class"))
    settings = {"threads": 1, "device": "cpu", "dtype": dtype}
    with LLM(folder, cache_dir=tmp_path / "cache", **settings) as llm, LLM(built("clip"), **settings) as plain:
        assert vectors(llm, MIXED[:4]) == pytest.approx(vectors(plain, MIXED[:4]), abs=1e-6)


def test_no_kv_cache_is_allocated(built, monkeypatch):
    for ops in (CpuOps, ReferenceOps):
        monkeypatch.setattr(ops, "new_cache", lambda *_: pytest.fail("a cache was made"))
    with LLM(built("clip"), threads=1, device="cpu", kv_cache_memory_bytes=1 << 60) as llm:
        assert vectors(llm, PICTURES).shape == (5, 24)
        assert metric(llm, "kv_cache_usage_perc").value == 0


def test_prompts_are_batched_and_each_content_is_encoded_once(llm):
    outputs = llm.embed([f"text {index % 10}" for index in range(30)])
    assert metric(llm, "encoder_units").value == 10
    assert {one.timings["num_encoder_calls"] for one in outputs} == {1}
    assert len({one.timings["encoder_forward_time"] for one in outputs}) == 1, "they shared one call"
    first, again = (llm.embed(prompt_for(PICTURES[0]))[0] for _ in range(2))
    plan = {"type": "image", "tokens": 17, "source_size": [205, 99], "size": [56, 56], "units": 1, "warnings": []}
    assert (first.media, again.media) == ([plan | {"units_encoded": 1}], [plan | {"units_encoded": 0}])
    assert first.outputs == again.outputs
    assert metric(llm, "e2e_request_latency_seconds").count == 32
    llm.embed({"prompt": "text 1", "cache_salt": "mine"})
    assert metric(llm, "encoder_units").value == 12


def test_more_prompts_than_places_keep_their_order(built, llm):
    with LLM(built("clip"), threads=1, device="cpu", max_num_seqs=2, max_num_batched_tokens=8) as narrow:
        given = vectors(narrow, MIXED, priority=list(range(len(MIXED), 0, -1)))
    np.testing.assert_allclose(given, vectors(llm, MIXED), atol=1e-5)


@pytest.mark.parametrize(("room", "decodings"), [(1 << 20, 3), (1, 5)])
def test_a_file_is_decoded_once_unless_its_pixels_cannot_be_held(room, decodings, built, llm, tmp_path, monkeypatch):
    expected, decode, calls = vectors(llm, PICTURES[:3]), ImageItem.decode, []
    paths = [tmp_path / f"{index}.png" for index in range(3)]
    for path, picture in zip(paths, PICTURES, strict=False):
        picture.save(path)
    monkeypatch.setattr("mirada.tasks.feed.HELD_MEDIA_BYTES", room)
    monkeypatch.setattr(ImageItem, "decode", lambda self, warn: calls.append(self) or decode(self, warn))
    with LLM(built("clip"), threads=1, device="cpu", mm_processor_cache_gb=0) as uncached:
        np.testing.assert_allclose(vectors(uncached, paths), expected, atol=1e-5)
    assert len(calls) == decodings


def test_a_uuid_stands_for_an_image(llm):
    named = [prompt_for(picture) | {"multi_modal_uuids": {"image": str(n)}} for n, picture in enumerate(PICTURES[:2])]
    first, again = llm.embed(named), llm.embed({"multi_modal_uuids": {"image": "1"}})
    assert again[0].outputs == first[1].outputs


def test_the_disk_cache_serves_another_engine_but_not_other_weights(built, tmp_path):
    def run(folder):
        with LLM(folder, threads=1, device="cpu", cache_dir=str(tmp_path / "cache")) as llm:
            return vectors(llm, MIXED[:2]).tolist(), metric(llm, "encoder_units").value

    first, again = run(built("clip")), run(built("clip"))
    assert (first[1], again) == (2, (first[0], 0))
    changed = shutil.copytree(built("clip"), tmp_path / "changed")
    tiny.edit_weights(changed, lambda weights: weights["text_projection.weight"].neg_())
    np.testing.assert_allclose(run(changed)[0][0], -np.array(first[0][0]), atol=1e-4)


def test_token_ids_in_each_form_equal_their_text(llm):
    [text] = llm.embed("a cat")
    ids = text.prompt_token_ids
    for given in (ids, [ids], {"prompt_token_ids": ids}, [np.array(ids)], [[*ids, 5, 6]]):
        assert [one.outputs for one in llm.embed(given)] == [text.outputs]
    assert llm.embed([]) == []


@pytest.mark.parametrize("name", NAMES)
def test_ids_without_the_models_framing_are_refused(name, built, reference):
    prompts = Frontend(str(built(name)), Settings()).prompts
    tokenizer = reference(built(name))._processor.tokenizer
    own = tokenizer("a cat")["input_ids"]
    for ids in (own, tokenizer("a cat", padding="max_length", max_length=20)["input_ids"]):
        assert prompts.build(ids).token_ids == ids
    misplaced = own[1:] if name == "clip" else [*own, 64]
    for ids in ([64, 65], [64, 90_000], misplaced):
        with pytest.raises(RequestError, match=r"another tokenizer's ids.*check_embedding_ctx_length"):
            prompts.build(ids)


@pytest.mark.parametrize("name", NAMES)
def test_a_long_text_is_refused_or_cut_as_the_tokenizer_cuts_it(name, built, reference):
    text, theirs, context = "a b c " * 40, reference(built(name)), {"clip": 77, "siglip": 64}[name]
    with LLM(built(name), threads=1, device="cpu", dtype="float32") as llm:
        for long in (text, text * 5000):
            with pytest.raises(RequestError, match=f"context .* is {context}; .* truncate_prompt_tokens"):
                llm.embed(long)
        assert not llm.plan(text)["fits"]
        for most, options in [
            (context, {"truncate_prompt_tokens": -1}),
            (9, {"truncate_prompt_tokens": 9}),
            (8, {"tokenization_kwargs": {"truncate_prompt_tokens": 8}}),
            (7, {"tokenization_kwargs": {"truncation": True, "max_length": 7, "padding": "max_length"}}),
        ]:
            ids = theirs._processor.tokenizer(text, truncation=True, max_length=most)["input_ids"]
            [output] = llm.embed(text, **options)
            assert output.prompt_token_ids == ids
            np.testing.assert_allclose(output.outputs.embedding, theirs.vector(ids), atol=1e-5)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ({"prompt": "a cat", "multi_modal_data": {"image": PICTURES[0]}}, {}, "both text and an image"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"image": PICTURES[0]}}, {}, "both text and an image"),
        ({"multi_modal_data": {"image": PICTURES[:2]}}, {}, "2 media items; give each a prompt"),
        ({"multi_modal_data": {"video": "clip.mp4"}}, {}, "takes no video"),
        ({"multi_modal_data": {"image": b"no picture"}}, {}, r"image\[0\]"),
        (prompt_for(PICTURES[0]) | {"mm_processor_kwargs": {"size": 3}}, {}, "unknown processor option 'size'"),
        (["a", ""], {}, "prompt 1: the prompt is empty"),
        (["a", [1, 2]], {}, "prompt 1: the prompt lacks the end token"),
        ([1, 10**6], {}, "token id must be"),
        ([None], {}, "a string or a dict"),
        *(("a", {"truncate_prompt_tokens": most}, "truncate_prompt_tokens must be") for most in (0, -2, 78, "3", True)),
        ("a", {"tokenization_kwargs": {"stride": 1}}, "unknown key of tokenization_kwargs"),
    ],
)
def test_a_bad_prompt_is_refused_by_name(prompts, options, message, llm):
    with pytest.raises(RequestError, match=message):
        llm.embed(prompts, **options)
    assert metric(llm, "encoder_units").value == 0


def test_a_model_does_only_its_own_task(llm, tiny_llama):
    for work in (lambda: llm.generate("a"), lambda: llm.chat([{"role": "user", "content": "a"}])):
        with pytest.raises(RequestError, match="cannot generate: it is an embedding model"):
            work()
    with LLM(tiny_llama, threads=1) as writer, pytest.raises(RequestError, match="cannot embed"):
        writer.embed("a")


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("siglip", {"architectures": None, "model_type": "siglip2"}, "NaFlex"),
        ("siglip", {"architectures": ["Siglip2Model"], "model_type": "siglip2"}, "NaFlex"),
        ("siglip", {"vision_config": {"vision_use_head": False}}, "vision_use_head must be"),
        ("siglip", {"vision_config": {"image_size": 56}}, "size must be the model's 56x56"),
        ("clip", {"vision_config": {"image_size": 42}}, "crop_size must be the model's 42x42"),
        ("clip", {"architectures": ["CLIPVisionModel"]}, "unsupported architecture"),
    ],
)
def test_a_variant_that_would_be_run_wrongly_is_refused(name, overrides, message, built):
    with pytest.raises(CheckpointError, match=message):
        LLM(built(name), hf_overrides=overrides)


def test_a_unit_that_fails_harms_no_other_and_an_abort_frees_its_place(built, monkeypatch):
    encode, entered, go_on = Clip.encode, threading.Event(), threading.Event()

    def faulty(self, units):
        entered.set()
        go_on.wait()
        if any(len(unit.data) == 5 for unit in units):
            raise ValueError("no good")
        return encode(self, units)

    async def run(llm):
        left = asyncio.create_task(llm.embed("left"))
        await asyncio.to_thread(entered.wait)
        others = asyncio.gather(*map(llm.embed, ["a", "a b c", "b"]), return_exceptions=True)
        left.cancel()
        await asyncio.wait([left])
        go_on.set()
        return await others

    monkeypatch.setattr(Clip, "encode", faulty)
    with AsyncLLM(built("clip"), threads=1, device="cpu") as llm:
        first, failed, last = asyncio.run(run(llm))
        ended = {one.labels["finished_reason"]: one.value for one in llm.get_metrics() if one.labels}
        assert metric(llm, "num_requests_running").value == 0
    assert "no good" in str(failed)
    assert first.outputs.hidden_size == last.outputs.hidden_size == 24
    assert (ended["stop"], ended["abort"], ended["error"]) == (2, 1, 1)


@pytest.mark.parametrize(
    ("config", "processor", "tokens", "parameters"),
    [
        ({"model_type": "clip", "text_config": {"eos_token_id": 2}}, {"size": 224, "crop_size": 224}, 50, 151_277_313),
        ({"model_type": "siglip"}, {"size": {"height": 224, "width": 224}}, 196, 203_155_970),
    ],
)
def test_the_published_base_configs_rest_on_defaults(config, processor, tokens, parameters, built, tmp_path):
    """The counts are those of transformers' default models, which are ViT-B/32 and SigLIP B/16."""

    class Counted(Weights):
        total = 0

        def read(self, name, shape):
            self.total += int(np.prod(shape))
            return torch.empty(shape, device="meta")

    folder = shutil.copytree(built(config["model_type"], "published"), tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    front, weights = Frontend(str(folder), Settings()), Counted()
    front.family.model_class()(Loader(ReferenceOps(torch.device("meta"), torch.float32), weights), front.layout)
    assert weights.total + {"clip": 1, "siglip": 2}[config["model_type"]] == parameters  # the logits' scale and bias
    plan = front.prompts.plan(
        Chat(messages=[{"role": "user", "content": [{"type": "image", "image": PICTURES[0]}, ""]}])
    )
    assert (plan["prompt_tokens"], plan["fits"]) == (tokens, True)


def test_the_example_ranks_photos_as_the_reference_does(built, reference, tmp_path, monkeypatch, capsys):
    (tmp_path / "more").mkdir()
    paths = [tmp_path / name for name in ("a.png", "b.PNG", "more/c.png", "d.bmp")]
    for path, picture in zip(paths, PICTURES, strict=False):
        picture.save(path)
    (tmp_path / "notes.txt").write_text("no photo")
    (tmp_path / "broken.jpg").write_text("no photo")
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path), "a cat", "--model", str(built("clip")), "--top", "3"])
    runpy.run_path(str(Path(__file__).parents[3] / "examples" / "search_photos.py"), run_name="__main__")
    theirs, printed = reference(built("clip")), capsys.readouterr()
    ranked = sorted(paths, key=lambda path: -theirs.vector(Image.open(path)) @ theirs.vector("a cat"))
    assert [line.split(maxsplit=1)[1] for line in printed.out.splitlines()] == list(map(str, ranked[:3]))
    assert "broken.jpg" in printed.err
