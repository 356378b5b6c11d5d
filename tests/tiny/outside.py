"""Stands in for the model and processor of a family that transformers lacks, far enough to write a checkpoint."""

import json
from dataclasses import dataclass
from typing import Any

import torch
from safetensors.torch import save_file


class Parts(torch.nn.Module):
    """Modules that lend their tensors' names and shapes, each under a prefix that may have dots."""

    def __init__(self, config, parts):
        super().__init__()
        self.config = config
        for prefix, part in parts.items():
            *path, last = prefix.split(".")
            owner = self
            for name in path:
                if not hasattr(owner, name):
                    owner.add_module(name, torch.nn.Module())
                owner = owner.get_submodule(name)
            owner.add_module(last, part)

    def save_pretrained(self, folder, max_shard_size):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config))
        save_file(dict(self.named_parameters()), folder / "model.safetensors", metadata={"format": "pt"})


@dataclass
class ProcessorFiles:
    tokenizer: Any
    pixels: dict[str, Any]

    def save_pretrained(self, folder):
        self.tokenizer.save_pretrained(folder)
        (folder / "preprocessor_config.json").write_text(json.dumps(self.pixels))
