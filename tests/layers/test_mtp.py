"""The numbers of a model's own draft head. Equal answers say nothing of them, since a wrong draft is only rejected."""

import copy

import pytest
import torch
from safetensors.torch import load_file

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, SettingError
from mirada.runner.drafter import Drafter
from mirada.scheduler.drafting import HeadSlots
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.tiny.families import glm, qwen, qwen3_5

DRAFTS = 3
MTP = {"method": "mtp", "num_speculative_tokens": DRAFTS}


class PlainHead:
    """transformers has no such head, but it has the layer. Every call computes the whole sequence again."""

    def __init__(self, folder, given):
        checkpoint = Checkpoint(str(folder))
        reference = Reference(checkpoint)
        self.model = reference._model
        self.decoder = self.model.get_decoder()
        self.layer = copy.deepcopy(self.decoder.layers[-1])
        self.load(load_file(folder / "model.safetensors"))

        seen = {}
        self.decoder.layers[0].register_forward_pre_hook(lambda _, inputs: seen.update(embedded=inputs[0][0].clone()))
        self.decoder.norm.register_forward_hook(lambda *called: seen.update(states=called[2][0].clone()))
        _, self.positions = reference.run(Processor(checkpoint).inputs(given.case, given.plans), given.token_ids)
        self.embedded = seen["embedded"]
        self.states = seen["states"]

    def norm(self, name, x):
        norm = copy.deepcopy(self.layer.input_layernorm)
        norm.load_state_dict({"weight": self.weights[f"{name}.weight"]})
        return norm(x)

    def last_row_after_layer(self, x):
        rotary = self.decoder.rotary_emb(x, self.positions[:, None, : len(x)])
        causal = torch.full((1, 1, len(x), len(x)), -torch.inf).triu(1)
        return self.layer(x[None], rotary, attention_mask=causal)[0, -1:]

    @torch.inference_mode()
    def logits(self, known, drafts):
        """After the decoder has computed `known` tokens: those for the first draft, and then after each of `drafts`."""
        embedded = self.embedded[1 : known + 1]
        states = self.states[:known]
        states = torch.cat([states, self.next_state(embedded, states)])
        for draft in drafts:
            embedded = torch.cat([embedded, self.decoder.embed_tokens.weight[[draft]]])
            states = torch.cat([states, self.next_state(embedded, states)])
        return self.model.lm_head(self.before_output(states[known:]))


def _under(prefix, weights):
    return {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}


class PlainQwenHead(PlainHead):
    def load(self, stored):
        self.weights = _under("mtp.", stored)
        if any(".experts.0." in name for name in self.weights):
            qwen.fuse_experts(self.weights)
        self.layer.load_state_dict(_under("layers.0.", self.weights))

    def next_state(self, embedded, states):
        joined = torch.cat([self.norm("pre_fc_norm_embedding", embedded), self.norm("pre_fc_norm_hidden", states)], 1)
        return self.norm("norm", self.last_row_after_layer(joined @ self.weights["fc.weight"].T))

    def before_output(self, states):
        return states


class PlainGlmHead(PlainHead):
    """As vLLM computes it: the first row sees no embedding, and only the output is normed."""

    def load(self, stored):
        self.weights = _under(f"model.language_model.layers.{len(self.decoder.layers)}.", stored)
        self.layer.load_state_dict({name: self.weights[name] for name in self.layer.state_dict()})

    def next_state(self, embedded, states):
        embedded = torch.cat([torch.zeros_like(embedded[:1]), embedded[1:]])
        joined = torch.cat([self.norm("enorm", embedded), self.norm("hnorm", states)], 1)
        return self.last_row_after_layer(joined @ self.weights["eh_proj.weight"].T)

    def before_output(self, states):
        return self.norm("shared_head.norm", states)


def _fused_throughout(weights):
    qwen3_5.add_draft_head(weights)
    qwen.fuse_experts(weights)


@pytest.mark.parametrize(
    ("name", "options", "settings"),
    [
        ("qwen3_5", qwen3_5.PUBLISHED | {"tie_word_embeddings": True}, {"max_num_batched_tokens": 9}),
        ("qwen3_5_moe", qwen3_5.PUBLISHED, {}),
        ("qwen3_5_moe_text", {"edit": _fused_throughout}, {"enforce_eager": True}),
        ("glm_ocr", {"edit": glm.add_draft_head}, {"max_num_batched_tokens": 9}),
    ],
)
def test_draft_logits_equal_a_plain_statement(name, options, settings, tmp_path, monkeypatch, record_property):
    passes = []
    one_pass = Drafter._pass
    draft = Drafter.draft

    def recorded(self, chunks, states, rows):
        logits = one_pass(self, chunks, states, rows)
        passes.append((chunks[0].start, chunks[0].token_ids[0], logits[0].clone()))
        return logits

    def right_every_other_time(self, step):
        step.least_chance = 0
        draft(self, step)
        if step.chunks and step.chunks[0].num_drafts and len(passes) % 2:
            done = step.chunks[0].start + 1 - len(plain.prompt_ids)
            step.chunks[0].keep_drafts(plain.token_ids[done : done + 2])

    monkeypatch.setattr(Drafter, "_pass", recorded)
    monkeypatch.setattr(Drafter, "draft", right_every_other_time)
    monkeypatch.setattr(HeadSlots, "propose", lambda *_: [0] * DRAFTS)
    folder = tiny.build(name, tmp_path, **options)
    *_, case = cases_for(tiny.RECIPES[name].modalities).values()
    params = SamplingParams(seed=0, max_tokens=14, ignore_eos=True)
    common = {"dtype": "float32", "threads": 1, "device": "cpu"}
    with LLM(folder, **common) as llm:
        plain = answer(llm, case, params, score_prompt=False)
    with LLM(folder, speculative_config=MTP, **common | settings) as llm:
        assert answer(llm, case, params, score_prompt=False).token_ids == plain.token_ids
        assert sum(llm.engine.loop.scheduler.drafting.accepted) >= 4

    head = (PlainGlmHead if name == "glm_ocr" else PlainQwenHead)(folder, plain)
    largest = 0.0
    for first in range(0, 4 * DRAFTS, DRAFTS):
        starts, tokens, logits = zip(*passes[first : first + DRAFTS], strict=True)
        expected = head.logits(starts[0] + 1, tokens[1:])
        assert expected.std() > 1, "such flat logits hide a fault"
        assert list(tokens[1:]) == expected[:-1].argmax(dim=1).tolist()
        largest = max(largest, float((torch.stack(logits) - expected).abs().max()))
    assert largest <= 1e-3
    record_property("largest_error", largest)


def _with_a_second_layer(weights):
    qwen3_5.add_draft_head(weights)
    weights["mtp.layers.1.input_layernorm.weight"] = torch.zeros(3)


@pytest.mark.parametrize(
    ("name", "edit", "config", "error", "message"),
    [
        ("qwen3", None, MTP, SettingError, "mtp is not supported for this model's family"),
        ("qwen3_5_text", None, {"method": "qwen3_next_mtp"}, CheckpointError, "method mtp: .* has no mtp tensors"),
        ("glm_ocr", None, {"method": "glm_ocr_mtp"}, CheckpointError, "method mtp: .* has no .*layers.3 tensors"),
        ("qwen3_5_text", _with_a_second_layer, MTP, CheckpointError, "method mtp: .* mtp.layers.1"),
        ("qwen3_5_text", None, MTP | {"model": "another"}, SettingError, "model must be absent with mtp"),
    ],
)
def test_a_head_that_is_missing_or_different_is_refused(name, edit, config, error, message, tmp_path):
    with pytest.raises(error, match=message):
        LLM(tiny.build(name, tmp_path, edit=edit), speculative_config=config)
