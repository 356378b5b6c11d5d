"""The head's own numbers. Equal answers say nothing about them, since a wrong draft is only rejected."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import RandomWeights
from mirada.core.config.settings import Settings
from mirada.core.errors import CheckpointError, SettingError
from mirada.core.step import Chunk
from mirada.families.eagle3 import read_head
from mirada.families.registry import family_of
from mirada.layers.drafts.eagle import EagleHead
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.runner.drafter import Drafter
from mirada.scheduler.drafting import HeadSlots
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.tiny import eagle
from tests.tiny.shared import draw

ROOT = Path(__file__).parents[2]
PUBLISHED = ROOT.parent / "shared" / "checkpoints"
TAPS = "eagle_aux_hidden_state_layer_ids"
THREE_AXES = {"rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [2, 2, 2]}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    names = ("qwen3_moe", "qwen3_vl")
    return {name: tiny.build(name, tmp_path_factory.mktemp(name), num_hidden_layers=6) for name in names}


def reference_states(folder, given):
    """Each layer's input over the whole answer, the positions, and the embedding, all from transformers."""
    checkpoint, states = Checkpoint(str(folder)), []
    reference = Reference(checkpoint)
    decoder = reference._model.get_decoder()
    for layer in decoder.layers:
        layer.register_forward_pre_hook(lambda _, arguments: states.append(arguments[0][0].clone()))
    _, positions = reference.run(Processor(checkpoint).inputs(given.case, given.plans), given.token_ids)
    return states, positions, decoder.embed_tokens.weight.detach()


@pytest.mark.parametrize(
    ("name", "options", "taps", "statement", "settings"),
    [
        ("qwen3_moe", {}, (2, 3, 3), {}, {}),
        ("qwen3_moe", {"torch_file": True, "eagle_config": {TAPS: [0, 2, 4]}}, (1, 3, 5), {}, {"enforce_eager": True}),
        ("qwen3_moe", {"speculators": True, TAPS: [4, 0, 2]}, (0, 2, 4), {"norm_before_residual": True}, {}),
        ("qwen3_vl", {"layer": THREE_AXES}, (2, 3, 3), {"axes": [0, 1, 2] * 2}, {"max_num_batched_tokens": 5}),
        ("qwen3_vl", {}, (2, 3, 3), {}, {}),
    ],
)
def test_draft_logits_equal_a_plain_statement(models, name, options, taps, statement, settings, tmp_path, monkeypatch):
    passes, one_pass, draft = [], Drafter._pass, Drafter.draft

    def recorded(self, chunks, states, rows):
        result = one_pass(self, chunks, states, rows)
        passes.append((chunks[0].start, chunks[0].token_ids[0], result[0].clone()))
        return result

    def fearless(self, step):
        step.least_chance = 0
        draft(self, step)
        if step.chunks and step.chunks[0].num_drafts and step.chunks[0].start % 2:  # so that some drafts are accepted
            done = step.chunks[0].start + 1 - len(plain.prompt_ids)
            step.chunks[0].keep_drafts(plain.token_ids[done : done + 2])

    monkeypatch.setattr(Drafter, "_pass", recorded)
    monkeypatch.setattr(Drafter, "draft", fearless)
    monkeypatch.setattr(HeadSlots, "propose", lambda *_: [0] * 3)
    *_, case = cases_for(tiny.RECIPES[name].modalities).values()
    params, common = SamplingParams(seed=0, max_tokens=14, ignore_eos=True), {"dtype": "float32", "threads": 1}
    with LLM(models[name], **common) as llm:
        plain = answer(llm, case, params, score_prompt=False)
    with LLM(models[name], speculative_config={"model": eagle.build(tmp_path, **options)}, **common | settings) as llm:
        assert answer(llm, case, params, score_prompt=False).token_ids == plain.token_ids
        assert sum(llm.engine.loop.scheduler.drafting.accepted) >= 4
    states, positions, embedding = reference_states(models[name], plain)
    tapped, d2t = torch.cat([states[layer] for layer in taps], dim=1), eagle.weights()["d2t"]
    assert len(passes) >= 9
    for first in range(0, 9, 3):
        starts, tokens, logits = zip(*passes[first : first + 3], strict=True)
        known = starts[0] + 1
        embedded = torch.cat([states[0][1 : known + 1], embedding[list(tokens[1:])]])
        expected = eagle.draft_logits(tapped[:known], embedded, positions, **statement)[-3:]
        torch.testing.assert_close(torch.stack(logits).cpu(), expected, rtol=0, atol=1e-3)
        choices = expected[:2].argmax(dim=1)
        assert list(tokens[1:]) == (choices + d2t[choices]).tolist()


@pytest.mark.parametrize("variant", ["norms", "no output layer", "another width", "under model"])
def test_other_published_kinds_of_head(variant, tmp_path, monkeypatch):
    width, tensors, options = 96 if variant == "another width" else 64, eagle.weights(), {TAPS: [0, 1, 2]}
    folder = tiny.build("llama", tmp_path / "model", hidden_size=width)
    own = load_file(folder / "model.safetensors")
    table, tapped = own["model.embed_tokens.weight"], draw("tapped", (5, 3 * width), 0)
    stored, seen = tensors, tapped
    if variant == "norms":
        gains = 1 + draw("gains", (3, width), 0) / 2
        options |= {"fc_norm": True, "norm_output": True}
        stored = tensors | {f"fc_norm.{n}.weight": gain.clone() for n, gain in enumerate(gains)}
        seen = (torch.rms_norm(tapped.view(5, 3, width), [width], eps=eagle.EPS) * gains).flatten(1)
    elif variant == "no output layer":
        stored = {name: tensor for name, tensor in tensors.items() if name not in ("lm_head.weight", "d2t", "t2d")}
        options["draft_vocab_size"], tensors["lm_head.weight"] = None, own["lm_head.weight"]
    elif variant == "another width":
        options["target_hidden_size"], tensors["fc.weight"] = width, draw("fc", (64, 3 * width), 0) / 8
        table = tensors["embed_tokens.weight"] = draw("table", (len(table), 64), 0)
    else:
        stored = {"model." * (name != "lm_head.weight") + name: tensor for name, tensor in tensors.items()}
    monkeypatch.setattr(eagle, "weights", lambda: stored)
    config = {"model": eagle.build(tmp_path / "head", **options)}
    monkeypatch.setattr(eagle, "weights", lambda: tensors)
    with LLM(folder, speculative_config=config, dtype="float32", threads=1, device="cpu") as llm:
        passes, one_pass = [], Drafter._pass
        monkeypatch.setattr(Drafter, "_pass", lambda *arguments: passes.append(1) or one_pass(*arguments))
        llm.generate("abc", SamplingParams(max_tokens=4, ignore_eos=True))
        drafter, ids = llm.engine.loop.runner._drafter, [64, 65, 66, 67, 68]
        chunk = Chunk(0, 0, ids, tables=[[0]], samples=[])
        inputs, head = drafter._buffers.fill([chunk], 5, {}), drafter._head
        assert passes
    state = head.state_of(tapped)
    logits = head(head.embed(inputs.token_ids), state, drafter._cache, inputs.batch)
    torch.testing.assert_close(logits, eagle.draft_logits(seen, table[ids], torch.arange(5)[None]), rtol=0, atol=1e-3)
    hands_on_normed = torch.allclose(state @ tensors["lm_head.weight"].T, logits, atol=1e-3)
    assert hands_on_normed == (variant == "norms")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": {"hidden_size": 48}}, "a width of 48, but the model's is 64"),
        ({"target_hidden_size": 96}, "a width of 96, but the model's is 64"),
        ({"layer": {"vocab_size": 321}}, "a vocabulary of 321, but the model's is 320"),
        ({TAPS: [1, 2, 7]}, r"layers \[1, 2, 7\], but the model has 6"),
        ({TAPS: [1, 2]}, r"fc.weight is \[64, 192\]"),
        ({"layer": THREE_AXES}, "axes: 3, but the model's is 1"),
        ({"layer": {"num_hidden_layers": 2}}, "num_hidden_layers must be 1"),
        ({"fc_norm": True}, "lacks tensor fc_norm.0.weight"),
        ({"parallel_drafting": True}, "parallel_drafting must be false"),
        ({"speculators": True, "speculators_model_type": "eagle"}, "not an EAGLE3 head"),
        ({"edit": {"d2t": torch.full((200,), 121)}}, "outside the vocabulary"),
        ({"edit": {"extra.weight": torch.ones(1)}}, "extra.weight"),
        ({"torch_file": True, "edit": {"code": Settings}}, "holds more than tensors"),
    ],
)
def test_a_head_that_does_not_fit_is_refused(models, options, message, tmp_path):
    with pytest.raises(CheckpointError, match=f"speculative_config.model .*{message}"):
        LLM(models["qwen3_moe"], speculative_config={"model": eagle.build(tmp_path, **options)})


def test_a_decoder_with_cross_attention_takes_no_head(tmp_path):
    with pytest.raises(SettingError, match="cannot take an EAGLE3 head"):
        LLM(tiny.build("whisper", tmp_path), speculative_config={"model": "unread"})


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published configs are not at hand")
@pytest.mark.parametrize(
    ("head", "model", "taps", "axes"),
    [
        ("EAGLE3-Qwen3-30B-A3B-SpecForge", "Qwen3-30B-A3B", (2, 24, 45), 1),
        ("EAGLE3-Qwen3-VL-2B-AngelSlim", "Qwen3-VL-2B-Instruct", (2, 14, 25), 3),
    ],
)
def test_published_heads_build(head, model, taps, axes, tmp_path):
    for file in (PUBLISHED / model / "config.json", *(PUBLISHED / "Qwen3-VL-4B-Instruct").glob("*processor*")):
        shutil.copy(file, tmp_path)
    target = Checkpoint(str(tmp_path))
    config = read_head(Checkpoint(str(PUBLISHED / head)).config, family_of(target).load_layout(target).decoder)
    built = EagleHead(Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), RandomWeights(0)), config, None)
    assert (config.taps, config.layer.position_axes, len(built.token_ids)) == (taps, axes, 32_000)


@pytest.mark.long
def test_the_example_trains_a_head_whose_drafts_are_accepted(tmp_path):
    model, talks, head = "HuggingFaceTB/SmolLM2-135M-Instruct", tmp_path / "talks", tmp_path / "head"
    for script, arguments in (("collect", [talks, "--minutes", "1"]), ("train", [talks, head, "--minutes", "2"])):
        subprocess.run([sys.executable, ROOT / f"examples/eagle3/{script}.py", model, *arguments], check=True)
    assert json.loads((head / "config.json").read_text())["draft_vocab_size"] == 6144
    with LLM(model, speculative_config={"model": head}) as llm:
        llm.chat([{"role": "user", "content": "Why is the sky blue?"}], SamplingParams(temperature=0, max_tokens=200))
        assert sum(llm.engine.loop.scheduler.drafting.accepted) > 10
