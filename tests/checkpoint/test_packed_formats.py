"""GPTQ, compressed-tensors and ModelOpt checkpoints, against transformers on the values that they were written from."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.codes import Coded, Fp8
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import SettingError
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.reference import ReferenceOps
from mirada.verify.reference import Reference, _dequantised
from tests import tiny
from tests.checkpoint.test_checkpoint import assert_refused
from tests.checkpoint.test_quantised import LAYER, stored
from tests.families.test_published_configs import VOCABULARY, Listed
from tests.parallel.test_sharding import logprobs
from tests.samples.listings import PUBLISHED, needs_published
from tests.tiny import packed
from tests.tiny.packed import DECODER_LINEAR, compressed, fp8, gptq, integers, nvfp4

IDS = list(range(40, 70))


def alone(writer, config):
    return {DECODER_LINEAR: writer}, config if "quant_method" in config else compressed(config)


def mixed(**by_pattern):
    writers = {rf"(?={DECODER_LINEAR}).*{pattern}": writer for pattern, (writer, _) in by_pattern.items()}
    return writers, compressed(*(group for _, group in by_pattern.values()))


MODELOPT_LAYERS = {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4", "group_size": 16}}
MODELOPT = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MODELOPT_LAYERS}
DYNAMIC = {"lm_head": {}, "-:.*attn.*": {}, "+:.*down_proj": {"bits": 8, "group_size": 16}}
FORMATS = {
    "gptq": alone(*gptq()),
    "gptq-ordered": alone(*gptq(symmetric=False, ordered=True)),
    "gptq-short-group": alone(*gptq(group=64, symmetric=False, version=2)),
    "gptq-8-by-row": alone(*gptq(8, -1, symmetric=False)),
    "gptq-2": alone(*gptq(2, 16)),
    "gptq-dynamic": ({"down_proj": gptq(8, 16)[0], "(gate|up)_proj": gptq()[0]}, gptq()[1] | {"dynamic": DYNAMIC}),
    "w4a16": alone(*integers()),
    "w4a16-ordered": alone(*integers(symmetric=False, ordered=True)),
    "w4a16-by-row": alone(*integers(block=(1, 0), symmetric=False)),
    "w2a16": alone(*integers(2, symmetric=False)),
    "w8a16": alone(*integers(8)),
    "w8a8": alone(*integers(8, (1, 0), packed=False)),
    "w8a8-by-tensor": alone(*integers(8, (0, 0), symmetric=False, packed=False)),
    "w4a8": alone(*integers(packed=False)),
    "fp8-by-tensor": alone(*fp8((0, 0))),
    "fp8-by-row": alone(*fp8((1, 0))),
    "fp8-by-block": alone(*fp8((24, 40))),
    "nvfp4": alone(*nvfp4()),
    "mixed": mixed(q_proj=fp8((1, 0)), v_proj=integers(8, (1, 0), packed=False), up=nvfp4(), mlp=integers()),
    "modelopt": ({"q_proj": fp8((1, 0))[0], "attn": fp8((0, 0))[0], "mlp|lm_head": nvfp4(True)[0]}, MODELOPT),
}  # fmt: skip


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny.build("llama", tmp_path_factory.mktemp("llama"), tie_word_embeddings=False)


def written(original, tmp_path, name):
    """The quantised checkpoint, and the ordinary one of its values."""
    folder = shutil.copytree(original, tmp_path / "quantised")
    return folder, packed.quantise(folder, tmp_path / "plain", *FORMATS[name])


def engine_logprobs(folder, dtype="float32", **settings):
    with LLM(folder, dtype=dtype, device="cpu", threads=1, **settings) as llm:
        [output] = llm.generate({"prompt_token_ids": IDS}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    return [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], IDS[1:], strict=True)]


def chosen_logprobs(logits):
    return logits.log_softmax(1)[range(len(IDS) - 1), IDS[1:]].tolist()


def assert_equals_transformers(family, folder, plain, **settings):
    """The engine does, and so does the reference of `mirada verify`."""
    model = getattr(transformers, tiny.RECIPES[family].architecture).from_pretrained(plain, dtype=torch.float32)
    with torch.no_grad():
        expected = chosen_logprobs(model(torch.tensor([IDS])).logits[0])
    assert engine_logprobs(folder, **settings) == pytest.approx(expected, abs=1e-3)
    logits, _ = Reference(Checkpoint(str(folder))).run({"input_ids": torch.tensor([IDS])}, [])
    assert chosen_logprobs(logits) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_every_matrix_has_its_values_whole_and_in_parts(name, original, tmp_path):
    folder, plain = written(original, tmp_path, name)
    weights = stored(folder)
    checkpoint = Checkpoint(str(folder))
    independent = _dequantised(checkpoint, quantization_of(checkpoint, None))
    kinds = set()
    for key, values in load_file(plain / "model.safetensors").items():
        torch.testing.assert_close(weights.read(key, values.shape), values)
        torch.testing.assert_close(independent.pop(key), values)
        if "layers.1.mlp" in key:
            kinds.add(type(weights.read_matrix(key, values.shape)))
            for rows, columns in ((slice(5, 30), slice(32, 64)), (slice(24, 64), slice(9, 50))):
                part = weights.read_part(key, values.shape, rows, columns)
                torch.testing.assert_close(part if torch.is_tensor(part) else part.values, values[rows, columns])
    weights.check_all_read()
    assert not independent
    assert kinds == {Fp8 if name.startswith("fp8") else Coded}


@pytest.mark.parametrize(
    ("family", "name", "setting"),
    [
        ("llama", "modelopt", "modelopt_mixed"),
        ("qwen3_5_moe", "gptq-dynamic", "moe_wna16"),
        ("gemma4_moe_text", "w4a16-by-row", "compressed-tensors"),
        pytest.param("qwen3_vl_moe", "fp8-by-row", None, marks=pytest.mark.long),
        pytest.param("qwen2_vl", "gptq-ordered", "gptq_marlin", marks=pytest.mark.long),
    ],
)
def test_a_model_equals_transformers(family, name, setting, tmp_path):
    whole_groups = {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32} if "3_5" in family else {}
    folder = tiny.build(family, tmp_path / "quantised", tie_word_embeddings=False, **whole_groups)
    plain = packed.quantise(folder, tmp_path / "plain", *FORMATS[name])
    assert_equals_transformers(family, folder, plain, quantization=setting)


@pytest.mark.parametrize("name", ["gptq-ordered", "gptq-8-by-row", "mixed", "modelopt"])
def test_the_default_kernels_and_shards_give_those_of_the_values(name, original, tmp_path):
    folder, plain = written(original, tmp_path, name)
    exact = logprobs(plain)
    rounding = (logprobs(plain, dtype="auto") - exact).abs().mean()
    torch.testing.assert_close(logprobs(folder, 2), exact, atol=1e-3, rtol=0)
    for shards in (1, 2):
        assert (logprobs(folder, shards, dtype="auto") - exact).abs().mean() <= 3 * rounding + 1e-4


@pytest.mark.long
@pytest.mark.parametrize("name", ["gptq-ordered", "w4a16", "nvfp4"])
@pytest.mark.parametrize("spread", [False, True])
def test_experts_on_two_devices(name, spread, tmp_path):
    folder = tiny.build("qwen3_moe", tmp_path / "quantised", moe_intermediate_size=64, num_experts=6)
    plain = packed.quantise(folder, tmp_path / "plain", *FORMATS[name])
    divided = {"tensor_parallel_size": 2, "enable_expert_parallel": spread}
    assert_equals_transformers("qwen3_moe", folder, plain, **divided)


def test_the_zero_points_of_gptqs_first_version_are_stored_less_one(original, tmp_path):
    folder, _ = written(original, tmp_path, "gptq")
    assert load_file(folder / "model.safetensors")[f"{LAYER}.qzeros"].unique().tolist() == [0x77777777]
    assert stored(folder).read_matrix(f"{LAYER}.weight", (64, 96)).offsets is None


def test_a_bias_that_the_model_lacks_must_be_zero(original, tmp_path):
    folder, _ = written(original, tmp_path, "gptq")
    before = logprobs(folder)
    tiny.edit_weights(folder, lambda weights: weights.update({f"{LAYER}.bias": torch.zeros(64)}))
    assert logprobs(folder).equal(before)
    tiny.edit_weights(folder, lambda weights: weights.update({f"{LAYER}.bias": torch.ones(64)}))
    assert_refused(folder, f"{LAYER}.bias", "no use")


def test_schemes_for_activations_and_the_cache_are_named(original, tmp_path, caplog):
    folder, _ = written(original, tmp_path, "w8a8")
    before = logprobs(folder)
    assert "not applied" not in caplog.text

    def change(config):
        config["quantization_config"]["kv_cache_scheme"] = {"num_bits": 8, "type": "float"}
        config["quantization_config"]["config_groups"]["group_0"]["input_activations"] = {"num_bits": 8}

    tiny.edit_json(folder / "config.json", change)
    tiny.edit_weights(folder, lambda weights: weights.update({"model.layers.0.self_attn.k_scale": torch.ones(1)}))
    assert logprobs(folder).equal(before)
    assert "activations is not applied" in caplog.text and "KV cache is not applied" in caplog.text


def test_modelopts_own_config_file_is_enough(original, tmp_path):
    folder, _ = written(original, tmp_path, "modelopt")
    before = logprobs(folder)
    tiny.edit_json(folder / "config.json", lambda config: config.pop("quantization_config"))
    apart = {"quant_algo": "MIXED_PRECISION", "quantized_layers": MODELOPT_LAYERS}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": apart}))
    assert logprobs(folder).equal(before)
    with pytest.raises(SettingError, match="not a GPTQ checkpoint"):
        quantization_of(Checkpoint(str(folder)), "gptq")


def group(kind="int", bits=4, size=32, **more):
    return compressed(packed.scheme(kind, bits, (1, size), **more))


def rotation(location):
    return {"transform_config": {"config_groups": {"R4": {"type": "hadamard", "apply": [{"location": location}]}}}}


def test_what_is_already_in_the_weights_needs_nothing(original, tmp_path):
    folder, _ = written(original, tmp_path, "w4a16")
    changes = rotation("weight_input") | {"sparsity_config": {"format": "dense", "sparsity_structure": "2:4"}}
    assert logprobs(folder).equal(logprobs(shutil.copytree(folder, tmp_path / "same")))
    tiny.edit_json(folder / "config.json", lambda config: config["quantization_config"].update(changes))
    assert logprobs(folder).equal(logprobs(tmp_path / "same"))


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("gptq", {"bits": 3}, "bits must be"),
        ("gptq", {"bits": 8}, "but the config makes it"),
        ("gptq", {"group_size": 16}, "scales is"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format"),
        ("gptq", {"pack_dtype": "int16"}, "pack_dtype"),
        ("gptq", {"dynamic": {".*": {"adapter": {"rank": 8}}}}, "adapter"),
        ("w4a16", {"format": "marlin-24"}, "format"),
        ("w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config.format"),
        ("w4a16", {"moe_sparsity_config": {"method": "novice"}}, "moe_sparsity_config"),
        ("w4a16", rotation("input"), "R4 transforms activations"),
        ("w4a16", group(bits=3), "num_bits"),
        ("w4a16", group(bits=8), "no scheme in config_groups"),
        ("w4a16", group(size=16), "no scheme in config_groups"),
        ("w4a16", group(symmetric=False), "lacks tensor"),
        ("w4a16", group(actorder="group"), "g_idx"),
        ("nvfp4", group("float"), "NVFP4"),
        ("modelopt", {"quantized_layers": {"b": {"quant_algo": "W4A8_AWQ"}}}, "W4A8_AWQ"),
    ],
)
def test_a_config_that_is_not_supported_or_does_not_fit(name, changes, words, original, tmp_path):
    assert_refused(written(original, tmp_path, name)[0], words, hf_overrides={"quantization_config": changes})


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("gptq", "qweight", lambda tensor: tensor.float(), "int32"),
        ("gptq", "g_idx", lambda tensor: tensor * 2, "groups of 32"),
        ("gptq", "scales", lambda tensor: tensor / 0, "not finite"),
        ("w4a16", "weight_shape", lambda tensor: tensor + 1, "[65, 97]"),
        ("w4a16", "weight_packed", lambda tensor: tensor[1:], "[63, 12]"),
        ("w4a16", "weight_scale", None, "lacks"),
        ("w4a16", "weight_packed", None, "lacks"),
        ("w4a8", "weight", lambda tensor: tensor * 4, "4 bits"),
        ("fp8-by-row", "weight", lambda tensor: tensor.float(), "float8"),
        ("nvfp4", "weight_global_scale", lambda tensor: tensor * 0, "not finite"),
        ("modelopt", "weight_scale_2", None, ""),
    ],
)
def test_a_faulty_tensor_is_named(name, part, change, words, original, tmp_path):
    def spoil(weights):
        tensor = weights.pop(f"{LAYER}.{part}")
        weights.update({f"{LAYER}.{part}": change(tensor).contiguous()} if change else {})

    folder, _ = written(original, tmp_path, name)
    tiny.edit_weights(folder, spoil)
    assert_refused(folder, LAYER, words)


def test_a_file_that_is_cut_off(original, tmp_path):
    file = written(original, tmp_path, "w4a16")[0] / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-5000])
    assert_refused(file.parent, "cut off at tensor")


@needs_published
def test_the_published_nvfp4_config_builds(tmp_path):
    """No list of its tensors is at hand, so they are made from the layers that its config names."""
    shutil.copyfile(PUBLISHED / "Qwen3.6-27B-NVFP4" / "config.json", tmp_path / "config.json")
    shutil.copyfile(VOCABULARY / "preprocessor_config.json", tmp_path / "preprocessor_config.json")
    checkpoint = Checkpoint(str(tmp_path))
    values = dict(checkpoint.config.values)
    layers = values.pop("quantization_config")["quantized_layers"]
    with torch.device("meta"):
        config = transformers.Qwen3_5Config.from_dict(values)
        tensors = transformers.Qwen3_5ForConditionalGeneration(config).state_dict()
        for layer, how in layers.items():
            outputs, inputs = tensors[f"{layer}.weight"].shape
            if how["quant_algo"] == "FP8":
                tensors[f"{layer}.weight"] = torch.empty(outputs, inputs, dtype=torch.float8_e4m3fn)
                tensors[f"{layer}.weight_scale"] = tensors[f"{layer}.input_scale"] = torch.empty(())
            else:
                tensors[f"{layer}.weight"] = torch.empty(outputs, inputs // 2, dtype=torch.uint8)
                tensors[f"{layer}.weight_scale"] = torch.empty(outputs, inputs // 16, dtype=torch.float8_e4m3fn)
                tensors[f"{layer}.weight_scale_2"] = torch.empty(())
    weights = StoredWeights(dict.fromkeys(tensors, Listed(tensors)), quantization_of(checkpoint, "modelopt_fp4"))
    family = family_of(checkpoint)
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    assert len(family.model_class()(loader, family.load_layout(checkpoint)).decoder.cache_kinds) == 64
    weights.check_all_read()
