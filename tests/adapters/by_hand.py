"""Adapters in PEFT's format that are written without it, each with the checkpoint that merging it gives."""

import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
from safetensors.torch import load_file, save_file

from mirada import LoRARequest, SamplingParams
from tests.support.driving import noise

PARAMS = SamplingParams(seed=0, max_tokens=5, ignore_eos=True, logprobs=5)
# Tables, routers, experts and convolutions that are no plain product take no low-rank update.
_OTHERS = (
    *("embed_tokens", "embed_positions", "position_embedding", "pos_embed", "token_embedding", r"\.embedding\."),
    *("lm_head", "proj_out", r"\.experts\.", r"mlp\.gate\.", r"router\.proj", "conv1d", "timm_model", "bos_eos"),
    *(r"subsample_conv_projection\.(conv_|layer)", "^mtp", "^talker", "^token2wav", "^code2wav", r"\.head\."),
)
LINEAR = f"^(?!.*({'|'.join(_OTHERS)}))"


class Made(NamedTuple):
    request: LoRARequest
    merged: Path

    @property
    def folder(self):
        return Path(self.request.lora_path)


def make(base, folder, modules=LINEAR, *, whole=None, biases=False, rank=4, seed=0, rename=str, **config):
    """`modules` and `whole` are searched for in tensors' names: the first get an update, and the others are replaced.

    `rename` gives a module's name in the adapter. `config` is laid over the adapter's.
    """
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": 6} | config
    generator = torch.Generator().manual_seed(seed)
    weights = {name: tensor.clone() for name, tensor in load_file(base / "model.safetensors").items()}
    saved = {}

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    for name, weight in sorted(weights.items()):
        module = f"base_model.model.{rename(name.removesuffix('.weight'))}"
        if (whole and re.search(whole, name)) or (biases and name.endswith(".bias") and re.search(modules, name)):
            weights[name] = saved[f"base_model.model.{rename(name)}"] = weight + 0.2 * weight.std() * draw(
                *weight.shape
            )
        elif name.endswith(".weight") and weight.ndim > 1 and re.search(modules, name):
            own_rank = next((r for end, r in config.get("rank_pattern", {}).items() if module.endswith(end)), rank)
            alpha = next((a for end, a in config.get("alpha_pattern", {}).items() if module.endswith(end)), 6)
            scale = alpha / (math.sqrt(own_rank) if config.get("use_rslora") else own_rank)
            down = draw(own_rank, *weight.shape[1:]) * weight.std()
            up = draw(len(weight), own_rank) * 0.3 / scale / math.sqrt(own_rank)
            merged = weight.flatten(1) + scale * up @ down.flatten(1)
            if name.endswith("embed_tokens.weight"):
                saved[f"{module}.lora_embedding_A"] = up.T.contiguous()
                saved[f"{module}.lora_embedding_B"] = down.T.contiguous()
            else:
                saved[f"{module}.lora_A.weight"] = down
                saved[f"{module}.lora_B.weight"] = up.view(*up.shape, *[1] * (weight.ndim - 2))
            if config.get("use_dora"):
                lengths = weight.flatten(1).norm(dim=1) * (1 + 0.1 * draw(len(weight)))
                saved[f"{module}.lora_magnitude_vector"] = lengths
                merged *= (lengths / merged.norm(dim=1))[:, None]
            weights[name] = merged.view(weight.shape)

    write(folder / "adapter", saved, config)
    shutil.copytree(base, folder / "merged")
    save_file(weights, folder / "merged" / "model.safetensors", metadata={"format": "pt"})
    return Made(LoRARequest(folder.name, 1, folder / "adapter"), folder / "merged")


def write(folder, tensors, config):
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return LoRARequest("mine", 1, folder)


def using(llm, request):
    """Stands in for the LLM, in code that knows nothing of adapters."""
    return SimpleNamespace(
        engine=llm.engine,
        chat=lambda *given, **options: llm.chat(*given, lora_request=request, **options),
        generate=lambda *given, **options: llm.generate(*given, lora_request=request, **options),
    )


def asking(text, picture=None):
    parts = [] if picture is None else [{"type": "image_pil", "image_pil": noise(picture)}]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def assert_close(got, wanted, tolerance=1e-3):
    """Two lists with the logprobs at each place."""
    for ours, theirs in zip(got, wanted, strict=True):
        shared = [token for token in theirs if token in ours and theirs[token].logprob > -30]
        assert len(shared) >= min(3, len(theirs))
        error = max(abs(ours[token].logprob - theirs[token].logprob) for token in shared)
        assert error <= tolerance, error
