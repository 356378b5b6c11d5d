"""GPTQ, compressed-tensors and ModelOpt, written with none of the engine's code.

A writer takes a matrix and gives the tensors that stand for it, by the last part of their names, and their values.
These draw codes at random, so that every code occurs and neighbouring scales differ.
"""

import math
import re
import shutil

import torch
import torch.nn.functional as F

from tests.tiny.shared import edit_json, edit_weights

DECODER_LINEAR = r"^(?!.*(vis|audio)).*\.layers\..*_proj(_qkv|_z)?$"
FOUR_BIT_FLOATS = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantise(folder, plain, writers, config):
    """Leaves the same values in an ordinary checkpoint, `plain`. `writers` are by a pattern of the modules' names."""
    shutil.copytree(folder, plain)
    values = {}

    def write(weights, module, weight):
        writer = next((writer for pattern, writer in writers.items() if re.search(pattern, module)), None)
        parts, weight = writer(weight.float()) if writer else ({"weight": weight}, weight)
        weights.update({f"{module}.{part}": tensor.contiguous().clone() for part, tensor in parts.items()})
        return weight.float().contiguous()

    def change(weights):
        for name in list(weights):
            if name.endswith(".weight") and weights[name].ndim == 2:
                values[name] = write(weights, name.removesuffix(".weight"), weights.pop(name))
            elif name.endswith(("experts.gate_up_proj", "experts.down_proj")):  # The tools take stacks apart.
                stem, _, stack = name.rpartition(".")
                parts = stack.split("_")[:-1]
                values[name] = weights.pop(name).float()
                for index, expert in enumerate(values[name]):
                    for part, weight in zip(parts, expert.chunk(len(parts)), strict=True):
                        weight.copy_(write(weights, f"{stem}.{index}.{part}_proj", weight))

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        edit_weights(folder, change)
    edit_weights(plain, lambda weights: weights.update(values))
    edit_json(folder / "config.json", lambda whole: whole.update(quantization_config=config))
    return plain


def words(codes, bits):
    """[rows, n] -> [rows, n * bits / 32] int32, the first code lowest."""
    grouped = F.pad(codes.long(), (0, -codes.shape[1] % (32 // bits))).unflatten(1, (-1, 32 // bits))
    return (grouped * 2 ** torch.arange(0, 32, bits)).sum(dim=2).int()


def draw_scales(weight, block, spread):
    """[blocks down, blocks across], for codes of that standard deviation, and each row's block."""
    rows, columns = (size or whole for size, whole in zip(block, weight.shape, strict=True))
    shape = math.ceil(len(weight) / rows), math.ceil(weight.shape[1] / columns)
    scales = ((0.5 + torch.rand(shape)) * weight.std() / spread).bfloat16()
    return scales, torch.arange(len(weight)) // rows, torch.arange(weight.shape[1]) // columns


def draw_integers(weight, bits, block, symmetric, ordered):
    """Unsigned codes and zero points, scales, each input's group, and the values."""
    scales, down, across = draw_scales(weight, block, 2**bits / 3)
    if ordered:  # Matrices with the same inputs have the same order, as they do after calibration.
        across = across[torch.randperm(len(across), generator=torch.Generator().manual_seed(len(across)))]
    codes = torch.randint(2**bits, weight.shape)
    zeros = torch.full(scales.shape, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, scales.shape)
    return codes, zeros, scales, across, (codes - zeros[down][:, across]) * scales.float()[down][:, across]


def gptq(bits=4, group=32, symmetric=True, ordered=False, version=1):
    def write(weight):
        codes, zeros, scales, groups, values = draw_integers(weight, bits, (1, max(group, 0)), symmetric, ordered)
        less = words(torch.full_like(zeros.T, version == 1), bits)
        parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - less, "scales": scales.T}
        return parts | {"g_idx": groups.int()}, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": symmetric, "desc_act": ordered}
    return write, config | ({"checkpoint_format": "gptq_v2"} if version == 2 else {})


def scheme(kind, bits, block, **more):
    """One of compressed-tensors' `config_groups`. In `block`, 0 stands for all rows or columns."""
    by_block = {(0, 0): {"strategy": "tensor"}, (1, 0): {"strategy": "channel"}}
    grouped = {"strategy": "group", "group_size": block[1]}
    otherwise = grouped if block[0] == 1 else {"strategy": "block", "block_structure": list(block)}
    return {
        "targets": ["Linear"],
        "weights": {"type": kind, "num_bits": bits, **by_block.get(block, otherwise), **more},
    }


def compressed(*groups, **more):
    named = {f"group_{index}": group for index, group in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": named, **more}


def integers(bits=4, block=(1, 32), symmetric=True, ordered=False, packed=True):
    def write(weight):
        codes, zeros, scales, groups, values = draw_integers(weight, bits, block, symmetric, ordered)
        parts = {"weight_scale": scales} | ({"weight_g_idx": groups.int()} if ordered else {})
        if packed:
            parts |= {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(weight.shape)}
        else:
            parts |= {"weight": (codes - 2 ** (bits - 1)).char(), "input_scale": torch.ones(1)}
        if not symmetric:
            parts["weight_zero_point"] = words(zeros.T, bits).T if packed else (zeros - 2 ** (bits - 1)).char()
        return parts, values

    return write, scheme("int", bits, block, symmetric=symmetric, actorder="group" if ordered else None)


def fp8(block):
    def write(weight):
        scales, down, across = draw_scales(weight, block, 64)
        codes = (64 * torch.randn(weight.shape)).to(torch.float8_e4m3fn)
        stored = scales.reshape(()) if block == (0, 0) else scales
        parts = {"weight": codes, "weight_scale": stored, "input_scale": torch.ones(())}
        return parts, codes.float() * scales.float()[down][:, across]

    return write, scheme("float", 8, block)


def nvfp4(modelopt=False):
    def write(weight):
        scales, down, across = draw_scales(weight, (1, 16), 3 / 1000)
        scales = scales.to(torch.float8_e4m3fn)
        codes = torch.randint(16, weight.shape)
        pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).byte()
        parts = {"weight_packed": pairs, "weight_global_scale": torch.tensor([1000.0])}
        if modelopt:
            parts = {"weight": pairs, "weight_scale_2": torch.tensor(1 / 1000)}
        return parts | {"weight_scale": scales}, FOUR_BIT_FLOATS[codes] * scales.float()[down][:, across] / 1000

    return write, scheme("float", 4, (1, 16), strategy="tensor_group")
