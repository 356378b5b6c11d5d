"""A request with an adapter gets what the merged checkpoint gives, which the families' tests hold to transformers."""

import re

import pytest
import torch
from safetensors.torch import load_file

from mirada import LLM, SamplingParams
from mirada.ops.cpu import instruction_sets
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from tests import tiny
from tests.adapters.by_hand import LINEAR, PARAMS, asking, assert_close, make, using, write
from tests.checkpoint.gguf.test_gguf import mixture
from tests.checkpoint.gguf.writing import Converted
from tests.checkpoint.test_packed_formats import written
from tests.support.dividing import BASE, EXPERTS, OVERLAP, assert_same, conversations
from tests.support.driving import noise

EXACT = {"device": "cpu", "dtype": "float32", "threads": 1}
IN_CI = ("gemma4", "qwen3_5", "whisper")
REFUSED = {"vila": r"vision_tower.*layers\.2", "gemma3n": "embedding_projection"}
"""The first is a layer that is never run."""


def assert_as_merged(base, made, modalities, hears_video=True, **settings):
    cases = [case for case in cases_for(modalities).values() if hears_video or not case.has_sound_in_video]
    params = SamplingParams(seed=0, max_tokens=4, ignore_eos=True)
    with LLM(base, enable_lora=True, **EXACT | settings) as llm, LLM(made.merged, **EXACT) as merged:
        wanted = answer(merged, cases[-1], params).logprobs
        assert_close(answer(using(llm, made.request), cases[-1], params).logprobs, wanted)
        with pytest.raises(AssertionError):
            assert_close(answer(llm, cases[-1], params).logprobs, wanted, tolerance=0.01)
        # Where no prompt is scored, a model may take only the sampled rows through its last layers.
        got = answer(using(llm, made.request), cases[0], params, score_prompt=False)
        assert_close(got.logprobs, answer(merged, cases[0], params, score_prompt=False).logprobs)


@pytest.mark.parametrize(
    "name", [name if name in IN_CI else pytest.param(name, marks=pytest.mark.long) for name in tiny.RECIPES]
)
def test_every_linear_layer_of_a_family(name, tmp_path):
    base = tiny.build(name, tmp_path / "base")
    recipe = tiny.RECIPES[name]
    modules = f"{LINEAR}(?!.*{REFUSED[name]})" if name in REFUSED else LINEAR
    assert_as_merged(base, make(base, tmp_path, modules), recipe.modalities, recipe.hears_video)


KINDS = {
    "ranks and scales": {"use_rslora": True, "rank_pattern": {"k_proj": 16, "fc1": 1}, "alpha_pattern": {"v_proj": 40}},
    "DoRA and biases": {"use_dora": True, "biases": True},
    "the embedding and the head": {"modules": "embed_tokens|lm_head|up_proj"},
    "whole modules": {"modules": "q_proj", "whole": r"connector|post_layernorm|fc2|embed_tokens|lm_head"},
}


@pytest.mark.parametrize("kind", KINDS)
def test_kinds_of_adapter(kind, tiny_smolvlm, tmp_path):
    assert_as_merged(tiny_smolvlm, make(tiny_smolvlm, tmp_path, **KINDS[kind]), ["image"])


@pytest.mark.parametrize("kernels", [*instruction_sets()[1:], "reference"])
def test_other_back_ends(kernels, tiny_llama, tmp_path, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    assert_as_merged(tiny_llama, make(tiny_llama, tmp_path, rank=5, use_dora=True), [])


def test_todays_names_fit_an_older_checkpoint(tmp_path):
    base = tiny.build("qwen2_vl", tmp_path / "base")
    assert "visual.merger.ln_q.weight" in load_file(base / "model.safetensors")

    def rename(name):
        return re.sub(r"^visual", "model.visual", re.sub(r"^model\.", "model.language_model.", name))

    assert_as_merged(base, make(base, tmp_path, rename=rename), ["image"])


def test_trained_tokens(tiny_llama, tmp_path):
    made = make(tiny_llama, tmp_path, modules="nothing")
    tokens = [70, 3, *range(80, 90)]
    rows = torch.randn(len(tokens), 64, generator=torch.Generator().manual_seed(0))
    saved = {"base_model.model.model.embed_tokens.token_adapter.trainable_tokens_delta": rows}
    write(made.folder, saved, {"peft_type": "LORA", "trainable_token_indices": tokens})

    def put_rows(weights):
        weights["model.embed_tokens.weight"][tokens] = rows

    tiny.edit_weights(made.merged, put_rows)
    assert_as_merged(tiny_llama, made, [])


@pytest.mark.long
@pytest.mark.parametrize("name", ["clip", "siglip"])
def test_a_model_that_embeds(name, tmp_path):
    base = tiny.build(name, tmp_path / "base")
    made = make(base, tmp_path)
    prompts = ["a cat", {"multi_modal_data": {"image": noise(0)}}] * 2
    with LLM(base, enable_lora=True, **EXACT) as llm, LLM(made.merged, **EXACT) as merged, LLM(base, **EXACT) as plain:
        got = llm.embed(prompts, lora_request=[made.request, None, None, made.request])
        for output, model, prompt in zip(got, (merged, plain, plain, merged), prompts, strict=True):
            assert output.outputs.embedding == pytest.approx(model.embed(prompt)[0].outputs.embedding, abs=1e-4)
        assert got[0].outputs.embedding != pytest.approx(got[2].outputs.embedding, abs=1e-2)


@pytest.mark.parametrize("dora", [False, pytest.param(True, marks=pytest.mark.long)])
def test_on_quantised_weights(dora, tmp_path):
    base = tiny.build("qwen3", tmp_path / "base", fp8=(16, 16))
    (tmp_path / "wide").mkdir()
    assert_as_merged(base, make(tiny.dequantised(base, (16, 16), tmp_path / "wide"), tmp_path, use_dora=dora), [])


def assert_as_merged_in_both_precisions(base, made, modalities):
    """Only the default precision keeps the codes. It may draw other tokens, so just the first place is compared."""
    assert_as_merged(base, made, modalities)
    prompt = asking("Say something.", 0 if modalities else None)
    with LLM(base, enable_lora=True, device="cpu", threads=1) as llm, LLM(made.merged, **EXACT) as merged:
        [got] = llm.chat(prompt, PARAMS, lora_request=made.request)
        [wanted] = merged.chat(prompt, PARAMS)
    assert_close(got.outputs[0].logprobs[:1], wanted.outputs[0].logprobs[:1], tolerance=0.03)


@pytest.mark.parametrize("dora", [False, pytest.param(True, marks=pytest.mark.long)])
def test_on_a_gguf_file(dora, tiny_smolvlm, tmp_path):
    model = Converted(tiny_smolvlm)
    made = make(model.quantise(mixture, tmp_path / "wide"), tmp_path, f"{LINEAR}|lm_head", use_dora=dora)
    assert_as_merged_in_both_precisions(model.save(tmp_path), made, ["image"])


@pytest.mark.parametrize(
    "name", ["gptq-ordered", *(pytest.param(name, marks=pytest.mark.long) for name in ("w4a16", "nvfp4", "mixed"))]
)
def test_on_packed_weights(name, tiny_llama, tmp_path):
    base, plain = written(tiny_llama, tmp_path, name)
    assert_as_merged_in_both_precisions(base, make(plain, tmp_path, use_dora=True), [])


@pytest.mark.skipif(not instruction_sets(), reason="there are no native kernels")
@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_bits_are_equal_alone_and_together_and_replayed(quantization, tiny_smolvlm, tmp_path):
    kinds = [{}, {"rank": 16, "use_dora": True}, {"modules": "v_proj"}, KINDS["the embedding and the head"]]
    made = [make(tiny_smolvlm, tmp_path / str(seed), seed=seed, **kind) for seed, kind in enumerate(kinds)]
    requests = [*(one.request for one in made), None, made[0].request, made[0].request]
    prompts = [asking("Say " + "more " * index, picture=0 if index % 2 else None) for index in range(len(requests))]
    settings = {"device": "cpu", "threads": 2, "quantization": quantization, "enable_prefix_caching": False}

    def logprobs(llm, prompts, adapters):
        return [output.outputs[0].logprobs for output in llm.chat(prompts, PARAMS, lora_request=adapters)]

    with LLM(tiny_smolvlm, enable_lora=True, enforce_eager=True, **settings) as llm:
        alone = [logprobs(llm, prompt, request)[0] for prompt, request in zip(prompts, requests, strict=True)]
    with LLM(tiny_smolvlm, enable_lora=True, max_loras=4, **settings) as llm:
        assert logprobs(llm, prompts, requests) == alone
        texts = [0, 2, 4, 6]  # These leave the vocabulary as it is, so their whole step is one replay.
        assert logprobs(llm, [prompts[i] for i in texts], [requests[i] for i in texts]) == [alone[i] for i in texts]
        assert (("logits", "with adapters"), 4) in llm.engine.loop.runner._forward.replays.recorded
    with LLM(tiny_smolvlm, enable_lora=True, max_loras=2, **settings) as llm:
        assert logprobs(llm, prompts, requests) == alone
    with LLM(tiny_smolvlm, **settings) as llm:
        assert logprobs(llm, prompts[4], None) == [alone[4]]
    if quantization is None:
        with LLM(made[1].merged, **EXACT) as llm:
            assert_close(alone[1], logprobs(llm, prompts[1], None)[0], tolerance=0.03)  # That is a KL of about 0.0005.


DIVISIONS = {
    "tensors": ("smolvlm", {"tensor_parallel_size": 2}),
    "tensors of a recurrence": ("qwen3_5", {"tensor_parallel_size": 2}),
    "pipeline": ("smolvlm", {"pipeline_parallel_size": 2}),
    "halved steps": ("qwen3_5_moe", {"data_parallel_size": 2} | EXPERTS | OVERLAP),
    "drafts": ("smolvlm", {"speculative_config": {"method": "ngram", "num_speculative_tokens": 3}}),
}


@pytest.mark.long
@pytest.mark.parametrize("division", DIVISIONS)
def test_on_several_devices_or_with_drafts(division, tmp_path):
    name, settings = DIVISIONS[division]
    base = tiny.build(name, tmp_path / "base")
    kinds = [
        {"use_dora": True, "biases": name == "smolvlm"},
        {"modules": f"{LINEAR}|lm_head", "whole": "embed_tokens"},
        {},
    ]
    made = [make(base, tmp_path / str(seed), seed=seed, **kind) for seed, kind in enumerate(kinds)]
    chosen = [made[0], made[1], None, made[2], made[0]]
    prompts = conversations(sees=True)
    params = SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=3, prompt_logprobs=1)
    expected = []
    for prompt, one in zip(prompts, chosen, strict=True):
        with LLM(one.merged if one else base, **BASE) as merged:
            expected += merged.chat(prompt, params)
    with LLM(base, enable_lora=True, max_loras=2, **BASE, **settings) as llm:
        assert_same(llm.chat(prompts, params, lora_request=[one and one.request for one in chosen]), expected)
