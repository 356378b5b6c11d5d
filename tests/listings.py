"""The configs and tensor listings of published checkpoints, which are kept beside the repository."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import transformers

from mirada.checkpoint.weights import SCALES

PUBLISHED = Path(__file__).parents[2] / "shared" / "checkpoints"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason=f"there are no published configs at {PUBLISHED}")


def listing(folder):
    """Each tensor's name, with a stand-in on the meta device: from the checkpoint's own files as far as they say."""
    if (log := folder / "tensors.log").exists():
        rows = re.findall(r"^(\S+) +\(([\d, ]+)\) +torch\.(\w+)", log.read_text(), re.MULTILINE)
        return {
            name: _meta(list(map(int, re.findall(r"\d+", shape))), getattr(torch, kind)) for name, shape, kind in rows
        }
    tensors = _as_transformers_builds(folder)
    if (index := folder / "model.safetensors.index.json").exists():
        return {name: tensors[name] for name in json.loads(index.read_text())["weight_map"]}
    return tensors


def _as_transformers_builds(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    fp8 = vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = getattr(transformers, config.architectures[0])(config)
    tensors = {}
    for name, tensor in model.state_dict().items():
        tensors |= _as_published(config.model_type, name, _meta(tensor.shape, torch.bfloat16))
    if config.tie_word_embeddings and not fp8:
        del tensors["lm_head.weight"]
    for name in [name for name in tensors if fp8 and re.search(r"\.layers\..*_proj(\.weight)?$", name)]:
        shape = tensors[name].shape
        tensors[name] = _meta(shape, torch.float8_e4m3fn)
        tensors[name + SCALES] = _meta([*shape[:-2], *(math.ceil(size / 128) for size in shape[-2:])], torch.float32)
    return tensors


def _as_published(family, name, tensor):
    if family.startswith("qwen2"):
        return {name.replace("model.visual.", "visual.").replace("language_model.", ""): tensor}
    prefix, experts, kind = name.partition(".experts.")
    if not experts:
        return {name: tensor}
    if family == "qwen3_vl_moe":
        return {name: tensor.transpose(1, 2)}
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    one = tensor[0].chunk(len(parts))[0]
    return {f"{prefix}.experts.{index}.{part}.weight": one for index in range(len(tensor)) for part in parts}


def _meta(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")
