"""The decoders of Gemma 3 and Gemma 4, beyond the cases that every family gets."""

import json

import pytest
import torch
import transformers

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import CheckpointError, SettingError
from mirada.families.registry import family_of
from mirada.layers.decoder import Decoder
from mirada.layers.loader import Loader
from mirada.ops.cpu import instruction_sets
from mirada.ops.reference import ReferenceOps
from tests import tiny
from tests.families.test_published_configs import Listed
from tests.samples.listings import PUBLISHED, needs_published
from tests.support.driving import scores
from tests.support.prompting import tiny_folder
from tests.support.serving import serving
from tests.tiny.families.gemma_text import FULL, SLIDING

PARAMS = SamplingParams(seed=0, max_tokens=6, ignore_eos=True, logprobs=5)
PROMPTS = ["A prompt that is longer than the window, and than two steps.", "Hi", "Another one, which ends later. " * 3]


def engine(folder, **settings):
    return LLM(folder, **{"device": "cpu", "threads": 1} | settings)


def assert_equals_the_reference(outputs, folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for output in outputs:
        ids = [*output.prompt_token_ids, *output.outputs[0].token_ids[:-1]]
        with torch.no_grad():
            expected = model(torch.tensor([ids])).logits[0, -PARAMS.max_tokens :].log_softmax(1)
        for ours, theirs in zip(scores(output), expected, strict=True):
            assert list(ours.values()) == pytest.approx(theirs[list(ours)].tolist(), abs=1e-3)


@pytest.mark.parametrize("kernels", [*instruction_sets()[:1], "reference"])
def test_only_sampled_rows_pass_the_layers_that_share_a_cache(kernels, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("MIRADA_KERNELS", kernels)
    through_tail = Decoder.through_tail
    rows = []

    def counting(self, x, *arguments):
        rows.append(len(x))
        return through_tail(self, x, *arguments)

    monkeypatch.setattr(Decoder, "through_tail", counting)
    folder = tiny_folder("gemma4_text", tmp_path_factory)
    # This much memory gives the sliding layers a pool of their own, and so the step a second table of blocks.
    with engine(folder, dtype="float32", max_num_batched_tokens=24, enable_prefix_caching=False) as llm:
        assert len(llm.engine.loop.scheduler.budgets.caches) == 2
        outputs = llm.generate(PROMPTS, PARAMS)
        assert 1 < max(rows) <= len(PROMPTS)
        rows.clear()
        scored = llm.generate(PROMPTS, PARAMS.clone(prompt_logprobs=0))
        assert not rows
    assert_equals_the_reference(outputs, folder)
    if kernels != "reference":
        assert list(map(scores, outputs)) == list(map(scores, scored))


def spread_gains(weights):
    for name in weights:
        if name.endswith("per_expert_scale"):
            weights[name] = torch.tensor([0.1, 4, 0.5, 2, 8, 0.25])


def test_the_gains_of_experts_reach_fp8_weights(tmp_path):
    folder = tiny.build("gemma4_moe_text", tmp_path / "model", edit=spread_gains, fp8=(16, 32))
    with engine(folder, dtype="float32") as llm:
        outputs = llm.generate(PROMPTS[0], PARAMS)
    assert_equals_the_reference(outputs, tiny.dequantised(folder, (16, 32), tmp_path / "plain"))


@pytest.mark.skipif(not instruction_sets(), reason="int8 needs the native kernels")
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("gemma3_text", {}),
        ("gemma4_text", {}),
        ("gemma4_moe_text", {"top_k_experts": 6, "edit": spread_gains}),  # Rounding cannot swap any of its experts.
    ],
)
def test_int8_stays_close(name, options, tmp_path):
    folder = tiny.build(name, tmp_path, **options)
    params = PARAMS.clone(max_tokens=1, prompt_logprobs=0)
    with engine(folder, dtype="float32") as exact, engine(folder, quantization="int8") as small:
        rows = [llm.generate(PROMPTS[0], params)[0].prompt_logprobs[1:] for llm in (exact, small)]
    errors = [
        abs(ours[token].logprob - wanted[token].logprob) for wanted, ours in zip(*rows, strict=True) for token in ours
    ]
    assert 0 < sum(errors) / len(errors) < 0.2


def test_the_server_gives_structured_output(tmp_path_factory):
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["b", "c"]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    shape = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
    with serving(tiny_folder("gemma4_text", tmp_path_factory)) as served:
        reply = served.post(messages=[{"role": "user", "content": "Hi"}], response_format=shape, max_tokens=200, seed=0)
    assert json.loads(reply.json()["choices"][0]["message"]["content"])["a"] in ("b", "c")


def test_a_pipeline_that_would_part_a_cache_from_its_readers_is_refused(tmp_path_factory):
    with pytest.raises(SettingError, match="layers that share a KV cache on different stages"):
        engine(tiny_folder("gemma4_text", tmp_path_factory), pipeline_parallel_size=3)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("gemma3_text", "use_bidirectional_attention", True),
        ("gemma3_text", "attn_logit_softcapping", 50.0),
        ("gemma4_text", "use_bidirectional_attention", "all"),
        ("gemma4_text", "num_kv_shared_layers", 4),
        ("gemma4_text", "hidden_activation", "silu"),
        ("gemma4_text", "per_layer_config", {"9": {"head_dim": 8}}),
        ("gemma4_moe_text", "top_k_experts", 7),
    ],
)
def test_a_config_that_would_be_run_wrongly_is_refused(name, key, value, tmp_path_factory):
    with pytest.raises(CheckpointError, match=f"{key} must be"):
        engine(tiny_folder(name, tmp_path_factory), hf_overrides={key: value})


def _layers(count):
    return {"num_hidden_layers": count, "layer_types": ([SLIDING] * 5 + [FULL]) * (count // 6)}


# The published files of these two sizes are not at hand, so they are changes to those of their nearest kin.
E4B = {"hidden_size": 2560, "intermediate_size": 10240, "num_key_value_heads": 2, **_layers(42)}
E4B |= {"num_kv_shared_layers": 18, "use_double_wide_mlp": False}
DENSE_31B = {"hidden_size": 5376, "intermediate_size": 21504, "enable_moe_block": False, **_layers(60)}
DENSE_31B |= {"num_attention_heads": 32, "num_key_value_heads": 16, "num_global_key_value_heads": 4}


@needs_published
@pytest.mark.parametrize(
    ("name", "changes", "prefix", "billions", "caches"),
    [
        ("gemma-3-4b-it", {}, "Gemma3", 3.9, 34),
        ("gemma-4-E2B-it", {}, "Gemma4", 4.6, 15),
        ("gemma-4-E2B-it", E4B, "Gemma4", 7.5, 24),
        ("gemma-4-12B-it", {}, "Gemma4Unified", 11.9, 48),
        ("gemma-4-26B-A4B", {}, "Gemma4", 25.2, 30),
        ("gemma-4-26B-A4B", DENSE_31B, "Gemma4", 30.7, 60),
    ],
)
@pytest.mark.long
def test_each_size_of_decoder_reads_every_parameter(name, changes, prefix, billions, caches, tmp_path):
    text = json.loads((PUBLISHED / name / "config.json").read_text())["text_config"] | changes
    (tmp_path / "config.json").write_text(json.dumps(text | {"architectures": [f"{prefix}ForCausalLM"]}))
    with torch.device("meta"):
        reference = getattr(transformers, f"{prefix}ForCausalLM")(transformers.AutoConfig.from_pretrained(tmp_path))
    tensors = reference.state_dict()
    del tensors["lm_head.weight"]
    assert round(sum(tensor.numel() for tensor in tensors.values()) / 1e9, 1) == billions

    checkpoint = Checkpoint(str(tmp_path))
    family = family_of(checkpoint)
    weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)))
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    model = family.model_class()(loader, family.load_layout(checkpoint))
    weights.check_all_read()
    assert len(model.decoder.cache_kinds) == caches
