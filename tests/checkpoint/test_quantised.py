"""AWQ checkpoints, and how FP8 ones reach a back end."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from mirada import LLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.awq import Awq, unpack_awq
from mirada.checkpoint.formats.codes import Fp8
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.views import Fingerprinted, Skipped
from mirada.checkpoint.weight_files import weight_files
from mirada.checkpoint.weights import StoredWeights
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError
from mirada.families.registry import family_of
from mirada.layers.loader import Loader
from mirada.ops.cpu import instruction_sets
from mirada.ops.cpu.packing import Packer
from mirada.ops.reference import ReferenceOps
from mirada.prompt.frontend import Frontend
from mirada.runner.loading import load_model
from mirada.verify.answer import answer
from mirada.verify.cases import cases_for
from mirada.verify.comparison import compare
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference
from tests import tiny
from tests.checkpoint.test_checkpoint import assert_refused
from tests.families.test_published_configs import Listed
from tests.samples.listings import PUBLISHED, needs_published

LAYER = "model.layers.1.mlp.down_proj"
REFERENCE = ReferenceOps(torch.device("cpu"), torch.float32)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return tiny.build("llama", tmp_path_factory.mktemp("awq"), awq_group=32)


@pytest.fixture
def awq(pristine, tmp_path):
    return shutil.copytree(pristine, tmp_path / "awq")


def stored(folder):
    checkpoint = Checkpoint(str(folder))
    return StoredWeights.open(weight_files(checkpoint), quantization_of(checkpoint, None))


@pytest.mark.parametrize(
    ("name", "options"), [("llama", {}), ("qwen2_vl", {}), ("qwen3_moe", {"moe_intermediate_size": 32})]
)
def test_awq_equals_transformers_on_its_dequantised_weights(name, options, tmp_path):
    folder = tiny.build(name, tmp_path / "awq", **options)
    plain, ids = tiny.awq.rounded(folder, 32, tmp_path / "plain"), list(range(40, 70))
    tiny.awq.quantise(folder, 32)
    names = load_file(folder / "model.safetensors")
    assert any(key.endswith("down_proj.qweight") and ("experts" in key) == ("moe" in name) for key in names)
    with LLM(folder, dtype="float32", device="cpu", threads=1, quantization="awq_marlin") as llm:
        [output] = llm.generate({"prompt_token_ids": ids}, SamplingParams(max_tokens=1, prompt_logprobs=0))
    model = getattr(transformers, tiny.RECIPES[name].architecture).from_pretrained(plain, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor([ids])).logits[0].log_softmax(1)[range(len(ids) - 1), ids[1:]]
    got = [entry[token].logprob for entry, token in zip(output.prompt_logprobs[1:], ids[1:], strict=True)]
    assert got == pytest.approx(expected.tolist(), abs=1e-3)


@pytest.mark.skipif(not instruction_sets(), reason="the native kernels were not built")
@pytest.mark.parametrize(("name", "options"), [("qwen2_vl", {}), ("qwen3_moe", {"moe_intermediate_size": 32})])
def test_awq_stays_in_4_bits_on_the_native_kernels(name, options, tmp_path, monkeypatch):
    folder, kept, packing = tiny.build(name, tmp_path, awq_group=32, **options), [], Packer._kept_packing
    monkeypatch.setattr(Packer, "_kept_packing", lambda self, coded: kept.append(coded) or packing(self, coded))
    with LLM(folder, device="cpu", threads=1) as llm:
        given = answer(llm, cases_for(())["text"], SamplingParams(seed=0, max_tokens=10, ignore_eos=True))
    assert {(coded.bits, coded.group) for coded in kept} == {(4, 32)}
    checkpoint = Checkpoint(str(folder))
    assert compare(given, Processor(checkpoint), Reference(checkpoint)).scores.kl.mean() < 1e-5


def test_the_order_of_outputs_in_a_word():
    word = torch.tensor([[0xFDB9ECA8 - 2**32]], dtype=torch.int32)
    assert unpack_awq(word, word * 0, torch.ones(1, 8)).values.flatten().tolist() == list(range(8, 16))


def test_an_awq_weight_stays_in_its_codes(pristine):
    coded = Loader(REFERENCE, stored(pristine)).projection(LAYER, 64, 96, bias=False).stored
    assert (coded.scales.shape, coded.offsets.shape, coded.bits, coded.group) == ((64, 3), (64, 3), 4, 32)
    assert coded.codes.unique().tolist() == list(range(16))


def test_a_config_that_names_the_marlin_kernel_is_awq(pristine):
    def answer(method):
        with LLM(pristine, threads=1, hf_overrides={"quantization_config": {"quant_method": method}}) as llm:
            return llm.generate("Hello", SamplingParams(temperature=0, logprobs=1))[0].outputs

    assert answer("awq_marlin") == answer("awq")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("version", "gemv"),
        ("format", "gemv_fast"),
        ("backend", "llm-awq"),
        ("bits", 8),
        ("zero_point", False),
        ("group_size", -1),
        ("group_size", 48),
    ],
)
def test_other_kinds_of_awq_are_refused_by_name(pristine, key, value):
    assert_refused(pristine, f"{key} must be", str(value), hf_overrides={"quantization_config": {key: value}})


@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        ("qweight", lambda tensor: tensor.float(), "int32"),
        ("qzeros", lambda tensor: tensor[:1], "makes it [3, 8]"),
        ("scales", lambda tensor: tensor / 0, "not finite"),
    ],
)
def test_a_faulty_awq_tensor_is_named(awq, part, change, words):
    name = f"{LAYER}.{part}"
    tiny.edit_weights(awq, lambda weights: weights.update({name: change(weights[name])}))
    assert_refused(awq, name, words)


def test_groups_that_do_not_divide_the_inputs(pristine):
    assert_refused(pristine, "qweight", "groups of 128", hf_overrides={"quantization_config": {"group_size": 128}})


def test_the_setting_must_match_the_checkpoint(pristine, tiny_llama):
    awq, plain = Checkpoint(str(pristine)), Checkpoint(str(tiny_llama))
    assert {quantization_of(awq, asked) for asked in (None, "awq", "awq_marlin", "int8", "int4")} == {Awq(32)}
    assert {quantization_of(plain, asked) for asked in (None, "int8", "int4")} == {None}
    for checkpoint, asked, words in [(awq, "fp8", "an FP8"), (plain, "awq_marlin", "an AWQ"), (awq, "torchao", "int4")]:
        with pytest.raises(SettingError, match=words):
            quantization_of(checkpoint, asked)


@pytest.mark.parametrize(("options", "part"), [({"awq_group": 32}, "scales"), ({"fp8": (16, 32)}, "weight_scale_inv")])
def test_quantised_tensors_are_fingerprinted_and_skipped(options, part, tmp_path):
    def digest():
        Loader(REFERENCE, view := Fingerprinted(stored(folder))).projection(LAYER, 64, 96, bias=False)
        return view.digest.digest()

    folder = tiny.build("llama", tmp_path, **options)
    before, weights = digest(), stored(folder)
    checkpoint = Checkpoint(str(folder))
    family, loader = family_of(checkpoint), Loader(ReferenceOps(torch.device("meta"), torch.float32), Skipped(weights))
    family.model_class()(loader, family.load_layout(checkpoint))
    weights.check_all_read()
    tiny.edit_weights(folder, lambda weights: weights[f"{LAYER}.{part}"][0, 0].mul_(2))
    assert digest() != before


@pytest.mark.parametrize(("part", "value"), [("weight", 0x7F), ("weight", 0xFF), ("weight_scale_inv", torch.inf)])
def test_damaged_fp8_is_found_without_dequantising(part, value, tmp_path):
    def spoil(weights):
        tensor = weights[f"{LAYER}.{part}"]
        (tensor.view(torch.uint8) if part == "weight" else tensor)[1, 1] = value

    tiny.edit_weights(folder := tiny.build("llama", tmp_path, fp8=(16, 32)), spoil)
    assert_refused(folder, LAYER, "not finite")


def test_dummy_weights_are_fp8_where_published_ones_are(tmp_path):
    class Watching(ReferenceOps):
        def pack(self, projections, gate=None):
            self.seen.append([isinstance(part.stored, Fp8) for part in projections])
            self.spreads += [float(part.weight.std() * part.weight.shape[1] ** 0.5) for part in projections]
            return super().pack(projections, gate)

    folder, seen = tiny.build("qwen3_vl_moe", tmp_path, fp8=(16, 32), tie_word_embeddings=True), []
    for settings in (Settings(), Settings(load_format="dummy")):
        ops = Watching(torch.device("cpu"), torch.float32)
        ops.seen, ops.spreads = [], []
        load_model(Frontend(str(folder), settings), settings, ops)
        seen.append(ops.seen)
    assert seen[0] == seen[1] and [True] in seen[1] and [False] in seen[1]
    assert ops.spreads == pytest.approx([1] * len(ops.spreads), abs=0.2)


@needs_published
def test_the_published_awq_config_builds():
    folder = PUBLISHED / "Qwen2-VL-2B-Instruct-AWQ"
    values = json.loads((folder / "config.json").read_text())
    del values["quantization_config"]
    with torch.device("meta"):
        model = transformers.Qwen2VLForConditionalGeneration(transformers.Qwen2VLConfig.from_dict(values))
    tensors = {}
    for name, tensor in model.state_dict().items():
        name = name.replace("model.visual.", "visual.").replace("language_model.", "")
        if ".layers." in name and name.endswith("_proj.weight"):
            (outputs, inputs), stem = tensor.shape, name.removesuffix("weight")
            tensors[stem + "qweight"] = tensor.new_empty((inputs, outputs // 8), dtype=torch.int32)
            tensors[stem + "qzeros"] = tensor.new_empty((inputs // 128, outputs // 8), dtype=torch.int32)
            tensors[stem + "scales"] = tensor.new_empty((inputs // 128, outputs), dtype=torch.float16)
        elif name != "lm_head.weight":
            tensors[name] = tensor
    checkpoint = Checkpoint(str(folder))
    weights, family = (
        StoredWeights(dict.fromkeys(tensors, Listed(tensors)), quantization_of(checkpoint, "awq")),
        family_of(checkpoint),
    )
    loader = Loader(ReferenceOps(torch.device("meta"), torch.bfloat16), weights)
    assert len(family.model_class()(loader, family.load_layout(checkpoint)).decoder.cache_kinds) == 28
    weights.check_all_read()
