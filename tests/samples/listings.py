"""The configs and tensor listings of published checkpoints, which are kept beside the repository."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import transformers

from mirada.checkpoint.formats.fp8 import SCALES
from tests.tiny.families.qwen3_5 import draft_head_shapes

PUBLISHED = Path(__file__).parents[3] / "shared" / "checkpoints"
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


def write_qwen3_5_tokenizer(folder):
    """Its vocabulary is not at hand. This is Qwen3's, filled up to where the folder's special tokens begin."""
    source = PUBLISHED / "Qwen3-VL-4B-Instruct"
    words = json.loads((source / "vocab.json").read_text())
    first_special = min(map(int, json.loads((folder / "tokenizer_config.json").read_text())["added_tokens_decoder"]))
    words |= {f"[{number}]": number for number in range(len(words), first_special)}
    merges = [tuple(line.split()) for line in (source / "merges.txt").read_text().splitlines()[1:]]
    transformers.Qwen3_5Tokenizer(vocab=words, merges=merges).backend_tokenizer.save(str(folder / "tokenizer.json"))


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
    if getattr(config.get_text_config(), "mtp_num_hidden_layers", 0):
        tensors |= {name: _meta(shape, torch.bfloat16) for name, shape in draft_head_shapes(tensors).items()}
    for name in [name for name in tensors if fp8 and re.search(r"\.layers\..*_proj(\.weight)?$", name)]:
        shape = tensors[name].shape
        tensors[name] = _meta(shape, torch.float8_e4m3fn)
        tensors[name + SCALES] = _meta([*shape[:-2], *(math.ceil(size / 128) for size in shape[-2:])], torch.float32)
    return tensors


def _as_published(family, name, tensor):
    if family.startswith("qwen2"):
        return {name.replace("model.visual.", "visual.").replace("language_model.", ""): tensor}
    prefix, experts, kind = name.partition(".experts.")
    if not experts or family == "qwen3_5_moe":
        return {name: tensor}
    if family == "qwen3_vl_moe":
        return {name: tensor.transpose(1, 2)}
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    one = tensor[0].chunk(len(parts))[0]
    return {f"{prefix}.experts.{index}.{part}.weight": one for index in range(len(tensor)) for part in parts}


def _meta(shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")
