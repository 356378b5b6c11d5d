"""Checkpoints that the makers' own packages quantise, pack and unpack. Each package is found through PYTHONPATH."""

import importlib.util
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from tests import tiny
from tests.checkpoint.test_packed_formats import alone, assert_equals_transformers
from tests.tiny import packed

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]

GROUPS = {"strategy": "group", "group_size": 32}
BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8_BY_TOKEN = BY_TOKEN | {"type": "float"}
NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "float8_e4m3fn"}


def group(targets=("Linear",), activations=None, **weights):
    return {"targets": list(targets), "weights": weights, "input_activations": activations}


SCHEMES = {
    "w4a16": [group(num_bits=4, **GROUPS)],
    "w4a16-asymmetric": [group(num_bits=4, symmetric=False, **GROUPS)],
    "w4a16-by-channel": [group(num_bits=4, strategy="channel")],
    "w4a16-ordered": [group(num_bits=4, actorder="group", **GROUPS)],
    "w8a16": [group(num_bits=8, strategy="channel")],
    "w8a8": [group(activations=BY_TOKEN, num_bits=8, strategy="channel")],
    "fp8-by-tensor": [group(activations={"type": "float", "strategy": "tensor"}, type="float", strategy="tensor")],
    "fp8-by-channel": [group(activations=FP8_BY_TOKEN, type="float", strategy="channel")],
    "fp8-by-block": [group(activations=FP8_BY_TOKEN, type="float", strategy="block", block_structure=[16, 32])],
    "nvfp4": [group(**NVFP4)],
    "two-groups": [
        group(["re:.*attn.*_proj$"], num_bits=8, strategy="channel"),
        group(["re:.*mlp.*_proj$"], num_bits=4, **GROUPS),
    ],
}


def package(name):
    return pytest.importorskip(name, reason=f"{name} is not on PYTHONPATH")


def calibrate(module):
    """Scales from the weights' ranges, as llm-compressor's simplest observer finds them. Gives the rounded weights."""
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments = module.quantization_scheme.weights
    weight = module.weight.data
    more = {}
    if hasattr(module, "weight_g_idx"):
        groups = torch.randperm(weight.shape[1]) // arguments.group_size
        more["g_idx"] = module.weight_g_idx.data.copy_(groups)
        weight = weight[:, groups.argsort()]
    if hasattr(module, "weight_global_scale"):
        more["global_scale"] = module.weight_global_scale.data.copy_(generate_gparam(weight.min(), weight.max()))
    rows, columns = (*module.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    ranges = (blocks.amin(dim=(1, 3)), blocks.amax(dim=(1, 3)))
    scales, zeros = calculate_qparams(*ranges, arguments, global_scale=more.get("global_scale"))
    module.weight_scale.data.copy_(scales.view_as(module.weight_scale))
    if hasattr(module, "weight_zero_point"):
        module.weight_zero_point.data.copy_(zeros.view_as(module.weight_zero_point))
    return fake_quantize(module.weight.data, scales, zeros, arguments, **more)


@pytest.mark.parametrize(
    ("family", "scheme"),
    [("qwen3_vl", scheme) for scheme in SCHEMES] + [("gemma4_text", "w4a16"), ("gemma3", "fp8-by-channel")],
)
def test_compressed_tensors(family, scheme, tmp_path):
    library = package("compressed_tensors")
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    folder = tiny.build(family, tmp_path / "quantised")
    plain = shutil.copytree(folder, tmp_path / "plain")
    model_class = getattr(transformers, tiny.RECIPES[family].architecture)
    model, rounded = (model_class.from_pretrained(folder, dtype=torch.float32) for _ in range(2))
    uneven = [name for name, module in model.named_modules() if getattr(module, "in_features", 0) % 32]
    groups = {f"group_{index}": group for index, group in enumerate(SCHEMES[scheme])}
    try:
        config = QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*vis.*", *uneven])
    except ValueError as error:
        if "has been removed" not in str(error):
            raise
        pytest.skip("this release no longer writes an activation order; 0.12 does")
    apply_quantization_config(model, config)
    torch.manual_seed(0)
    quantised = {name: module for name, module in model.named_modules() if hasattr(module, "weight_scale")}
    assert len(quantised) >= 10
    for name, module in quantised.items():
        rounded.get_submodule(name).weight.data.copy_(calibrate(module))
    rounded.save_pretrained(plain)
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    assert_equals_transformers(family, folder, plain, quantization="compressed-tensors")


@pytest.mark.parametrize(
    ("family", "bits", "ordered"), [("qwen3", 4, True), ("qwen2_vl", 8, False), ("llama", 2, False)]
)
def test_auto_gptq(family, bits, ordered, tmp_path):
    found = importlib.util.find_spec("auto_gptq") or pytest.skip("auto_gptq is not on PYTHONPATH")
    # The whole package needs a transformers of its time, but the file that packs and multiplies does not.
    spec = importlib.util.spec_from_file_location(
        "packing", Path(found.origin).parent / "nn_modules/qlinear/qlinear_cuda.py"
    )
    spec.loader.exec_module(packing := importlib.util.module_from_spec(spec))

    def write(weight):
        outputs, inputs = weight.shape
        _, zeros, scales, groups, values = packed.draw_integers(weight, bits, (1, 32), False, ordered)
        # It cannot store a zero point of 0.
        values = values.where(zeros[:, groups] > 0, 0)
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = values
        layer = packing.QuantLinear(bits, 32, inputs, outputs, bias=False)
        layer.pack(linear, scales.float(), zeros.clamp(min=1).float(), groups.int())
        return layer.state_dict(), layer(torch.eye(inputs)).T

    folder = tiny.build(family, tmp_path / "quantised")
    config = packed.gptq(bits, symmetric=False, ordered=ordered)[1]
    assert_equals_transformers(family, folder, packed.quantise(folder, tmp_path / "plain", *alone(write, config)))


def test_modelopts_nvfp4(tmp_path):
    quantised = package("modelopt.torch.quantization.qtensor").NVFP4QTensor

    def write(weight):
        codes, scales, factor = quantised.quantize(weight, 16)
        values = codes.dequantize(scale=scales, double_scale=factor, block_sizes={-1: 16})
        return {"weight": codes._quantized_data, "weight_scale": scales, "weight_scale_2": factor}, values

    folder = tiny.build("qwen3", tmp_path / "quantised")
    config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    assert_equals_transformers("qwen3", folder, packed.quantise(folder, tmp_path / "plain", *alone(write, config)))
