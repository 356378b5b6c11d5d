"""Loading from a folder: every fault gives one line that names its cause."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tokenizers import AddedToken, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as Backend

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.safetensors_file import shard_of
from mirada.checkpoint.weights import StoredWeights
from mirada.core.errors import CheckpointError, SettingError
from mirada.families.registry import families, family_of
from mirada.prompt.text.tokenizer import Tokenizer
from tests import tiny
from tests.support.driving import noise

TENSOR = "model.layers.1.mlp.up_proj.weight"
INDEX = "model.safetensors.index.json"


@pytest.fixture
def llama(tiny_llama, tmp_path):
    return shutil.copytree(tiny_llama, tmp_path / "llama")


@pytest.fixture
def smolvlm(tiny_smolvlm, tmp_path):
    return shutil.copytree(tiny_smolvlm, tmp_path / "smolvlm")


@pytest.fixture
def sharded(tmp_path):
    return tiny.build("llama", tmp_path, shard_size="100KB")


def assert_refused(model, *words, **settings):
    with pytest.raises(CheckpointError) as raised:
        LLM(model, **settings)
    message = str(raised.value)
    assert "\n" not in message
    assert all(word in message for word in words), message


def logprobs(model, prompt="Hello", **settings):
    with LLM(model, **settings) as llm:
        [output] = llm.generate(prompt, SamplingParams(temperature=0, max_tokens=3, logprobs=2, ignore_eos=True))
    return [entry.logprob for position in output.outputs[0].logprobs for entry in position.values()]


@pytest.mark.parametrize("named", [["MambaForCausalLM"], [], [["LlamaForCausalLM"]]], ids=str)
def test_an_unknown_architecture_lists_the_supported_ones(tiny_llama, named):
    assert_refused(tiny_llama, repr(named), *families(), hf_overrides={"architectures": named})


@pytest.mark.parametrize("named", [None, "LlamaForCausalLM"])
def test_without_a_list_of_architectures_transformers_goes_by_the_model_type(tiny_llama, named):
    expected = logprobs(tiny_llama, dtype="float32")
    assert logprobs(tiny_llama, dtype="float32", hf_overrides={"architectures": named}) == pytest.approx(
        expected, abs=1e-4
    )
    assert_refused(tiny_llama, repr(named), *families(), hf_overrides={"architectures": named}, model_impl="native")


def test_a_folder_without_a_model(tmp_path):
    assert_refused(tmp_path, "has no config.json", *families())


def test_a_path_that_is_no_folder(tiny_llama):
    assert_refused(tiny_llama / "missing", "missing", "is not a folder")
    assert_refused(tiny_llama / "config.json", "is not a folder")
    assert_refused("", "is not a folder")


def _spoil(value):
    return lambda weights: weights[TENSOR][50, 7].fill_(value)


def _convert(change):
    return lambda weights: weights.update({TENSOR: change(weights[TENSOR])})


TENSOR_FAULTS = {
    "missing": (lambda weights: weights.pop(TENSOR), ["lacks", TENSOR]),
    "missing-head": (lambda weights: weights.pop("lm_head.weight"), ["lacks", "lm_head.weight"]),
    "transposed": (_convert(lambda tensor: tensor.T.contiguous()), [TENSOR, "is [64, 96]", "makes it [96, 64]"]),
    "extra": (lambda weights: weights.update({"model.extra.bias": torch.ones(3)}), ["model.extra.bias", "no use"]),
    "nan": (_spoil(torch.nan), [TENSOR, "not finite"]),
    "infinite": (_spoil(-torch.inf), [TENSOR, "not finite"]),
    "integers": (_convert(lambda tensor: tensor.int()), [TENSOR, "int32"]),
    "fp8": (_convert(lambda tensor: tensor.to(torch.float8_e4m3fn)), [TENSOR, "float8"]),
}


@pytest.mark.parametrize("fault", TENSOR_FAULTS)
def test_a_faulty_tensor_is_named(llama, fault):
    change, words = TENSOR_FAULTS[fault]
    tiny.edit_weights(llama, change)
    assert_refused(llama, *words)


def test_stored_rotary_frequencies_are_ignored(tiny_llama, llama):
    tiny.edit_weights(llama, lambda weights: weights.update({"model.rotary_emb.inv_freq": torch.ones(8)}))
    assert logprobs(llama) == logprobs(tiny_llama)


@pytest.mark.parametrize(
    ("length", "words"),
    [(-1, ["cut off at tensor model.norm.weight"]), (10_000, ["cut off at tensor lm_head.weight"]), (100, []), (0, [])],
)
def test_a_cut_off_file(llama, length, words):
    path = llama / "model.safetensors"
    path.write_bytes(path.read_bytes()[:length])
    assert_refused(llama, "model.safetensors is damaged", *words)


def test_a_clone_without_its_large_files(llama):
    (llama / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n")
    assert_refused(llama, "model.safetensors", "git lfs pull")


def test_no_weight_file(llama):
    (llama / "model.safetensors").rename(llama / "model.gguf")
    assert_refused(llama, "has no model.safetensors", "nor a pytorch_model.bin")


def test_pytorchs_own_format_gives_its_tensors_and_runs_no_code(llama, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    expected, tensors, path = logprobs(llama), load_file(llama / "model.safetensors"), llama / "pytorch_model.bin"
    torch.save(tensors, path)
    (llama / "model.safetensors").unlink()
    assert logprobs(llama) == expected
    path.write_bytes(path.read_bytes()[:5000])
    assert_refused(llama, "pytorch_model.bin is damaged")
    torch.save(tensors | {"trap": Trap()}, path)
    assert_refused(llama, "holds more than tensors")
    assert not (tmp_path / "sprung").exists()


def test_a_missing_shard(sharded):
    shard = shard_of(Checkpoint(str(sharded)))["lm_head.weight"]
    (sharded / shard).unlink()
    assert_refused(sharded, f"has no {shard}", "lm_head.weight")


def test_a_tensor_in_two_shards(sharded):
    shutil.copy(sharded / shard_of(Checkpoint(str(sharded)))["lm_head.weight"], sharded / "again.safetensors")
    tiny.edit_json(sharded / INDEX, lambda index: index["weight_map"].update({"another": "again.safetensors"}))
    assert_refused(sharded, "lm_head.weight", "twice")


@pytest.mark.parametrize("file", ["../model.safetensors", 3])
def test_an_index_names_files_in_its_own_folder(sharded, file):
    tiny.edit_json(sharded / INDEX, lambda index: index["weight_map"].update({TENSOR: file}))
    assert_refused(sharded, TENSOR, "no plain file name")


@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "processor_config.json", "tokenizer_config.json", INDEX]
)
def test_damaged_json(smolvlm, file):
    if file == INDEX:  # beside this, it is not read
        (smolvlm / "model.safetensors").unlink()
    for content, problem in ((b'{"a": 1', "not valid JSON"), (b"[]", "not a JSON object"), (b"\xff", "cannot be read")):
        (smolvlm / file).write_bytes(content)
        assert_refused(smolvlm, file, problem)


_YARN = {"rope_type": "yarn", "factor": 2}


@pytest.mark.parametrize(
    ("changes", "key"),
    [
        ({"hidden_size": "64"}, "hidden_size"),
        ({"num_hidden_layers": 2.5}, "num_hidden_layers"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"head_dim": 15}, "head_dim"),
        ({"vocab_size": True}, "vocab_size"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps"),
        ({"rms_norm_eps": -1}, "rms_norm_eps"),
        ({"tie_word_embeddings": "false"}, "tie_word_embeddings"),
        ({"hidden_act": ["silu"]}, "hidden_act"),
        ({"rope_parameters": 7}, "rope_parameters"),
        ({"rope_parameters": {"rope_theta": 0}}, "rope_parameters.rope_theta"),
        ({"rope_scaling": {"type": "longrope"}}, "rope_scaling.rope_type"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor"),
        ({"rope_scaling": {**_YARN, "beta_fast": -1}}, "rope_scaling.beta_fast"),
        ({"rope_scaling": {**_YARN, "beta_slow": 0}}, "rope_scaling.beta_slow"),
        ({"rope_scaling": {**_YARN, "mscale": 1}}, "rope_scaling.mscale"),
    ],
    ids=str,
)
def test_a_bad_decoder_config_names_the_key(llama, changes, key):
    tiny.edit_json(llama / "config.json", lambda config: config.update(changes))
    assert_refused(llama, f"config.json: {key} must be")


@pytest.mark.parametrize(
    ("file", "section", "key", "value"),
    [
        ("config.json", None, "text_config", "llama"),
        ("config.json", None, "scale_factor", 4),
        ("config.json", "text_config", "model_type", "mistral"),
        ("config.json", "vision_config", "num_attention_heads", 5),
        ("config.json", "vision_config", "layer_norm_eps", -1),
        ("config.json", "vision_config", "image_size", 3),
        ("processor_config.json", "image_processor", "image_mean", [0.5, 0.5]),
        ("processor_config.json", "image_processor", "image_mean", float("nan")),
        ("processor_config.json", "image_processor", "image_std", [1, 0, 1]),
        ("processor_config.json", "image_processor", "rescale_factor", 0),
        ("processor_config.json", "image_processor", "resample", "lanczos"),
        ("processor_config.json", "image_processor", "max_image_size", {"longest_edge": 25}),
    ],
    ids=str,
)
def test_a_bad_vision_config_names_the_key(smolvlm, file, section, key, value):
    tiny.edit_json(smolvlm / file, lambda config: (config[section] if section else config).update({key: value}))
    assert_refused(smolvlm, f"{file}: {section + '.' if section else ''}{key}", "must be")


def test_overrides_reach_into_sub_configs_and_leave_their_other_keys(tiny_smolvlm, smolvlm):
    tiny.edit_json(smolvlm / "config.json", lambda config: config["text_config"].update(rms_norm_eps=0.5))
    overridden = logprobs(tiny_smolvlm, hf_overrides={"text_config": {"rms_norm_eps": 0.5}})
    assert overridden == logprobs(smolvlm) != logprobs(tiny_smolvlm)


@pytest.mark.parametrize("name", ["llama", "qwen2_5_vl", "qwen3_vl"])
@pytest.mark.parametrize("old_config", [False, True])
def test_rope_is_overridden_in_any_spelling_and_at_any_level(name, old_config, tmp_path):
    def decoder(folder, overrides=None):
        checkpoint = Checkpoint(str(folder), overrides=overrides)
        return family_of(checkpoint).load_layout(checkpoint).decoder

    folder, saved = tiny.build(name, tmp_path / "a", old_config=old_config), tiny.build(name, tmp_path / "b")
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    for rope, spellings in [
        (yarn, [{"rope_scaling": yarn}, {"rope_parameters": yarn}]),
        ({"rope_theta": 777.0}, [{"rope_scaling": yarn, "rope_theta": 777.0}]),
    ]:
        tiny.edit_json(
            saved / "config.json", lambda c, new=rope: c.get("text_config", c)["rope_parameters"].update(new)
        )
        for overrides in spellings:
            assert decoder(folder, overrides) == decoder(folder, {"text_config": overrides}) == decoder(saved)
    assert decoder(folder, {"rope_theta": 777.0}).rotary != decoder(folder).rotary
    assert decoder(folder, {"rms_norm_eps": 0.125}).eps == 0.125


@pytest.mark.parametrize("settings", [{}, {"legacy": True}, {"add_prefix_space": False}])
@pytest.mark.parametrize("kind", ["plain", "normalized", "byte-level"])
def test_a_llama_tokenizer_splits_as_the_references(kind, settings, tmp_path):
    special, space = ["<unk>", "<s>", "</s>"], "\u0120" if kind == "byte-level" else "\u2581"
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), space, "H", "i", "Hi", space + "Hi"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    stored = Backend(models.BPE(vocabulary, [("H", "i"), (space, "Hi")], byte_fallback=True))
    if kind == "byte-level":
        stored.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        stored.normalizer = normalizers.Sequence([normalizers.Prepend(space), normalizers.Replace(" ", space)])
    stored.add_special_tokens([AddedToken(token, normalized=kind == "normalized") for token in special])
    stored.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    stored.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizerFast", **settings}))
    ours, theirs = Tokenizer(Checkpoint(str(tmp_path)), None), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for text in ("Hi</s>\nHi", "<s>Hi Hi</s> Hi", " Hi", "  Hi é"):
        assert (ids := ours.encode(text)) == theirs.encode(text), text
        assert ours.decode(ids[1:]) == theirs.decode(ids[1:]), text


def test_a_stale_index_beside_a_single_file(tiny_llama, llama):
    (llama / INDEX).write_text(json.dumps({"weight_map": {TENSOR: "model-00001-of-00002.safetensors"}}))
    assert logprobs(llama) == logprobs(tiny_llama)


def test_weights_that_do_not_fit(tiny_llama, monkeypatch):
    monkeypatch.setattr(StoredWeights, "read", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(SettingError, match="do not fit in the free memory"):
        LLM(tiny_llama)


def test_overrides_that_leave_tensors_over_are_refused(tiny_llama):
    assert_refused(tiny_llama, "model.layers.2.", "and 8 more", hf_overrides={"num_hidden_layers": 2})


def test_dummy_weights_need_no_file_and_follow_the_seed(smolvlm):
    (smolvlm / "model.safetensors").unlink()
    prompt = {"prompt": "<image>Hello", "multi_modal_data": {"image": noise(0, 30, 20)}}
    first, again, other = (logprobs(smolvlm, prompt, load_format="dummy", seed=seed) for seed in (0, 0, -1))
    assert first == again != other
    assert all(-20 < value < 0 for value in first)
