"""A model's folder: its configs at once, its weight files when they are asked for."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mirada.checkpoint import hub
from mirada.checkpoint.config import Config
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

_INDEX = "model.safetensors.index.json"
# No more than is read: offline, a cache that lacks any match is refused, and other tools fill it with no more.
_SMALL_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*", _INDEX]


class Checkpoint:
    def __init__(
        self, name: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None, offline: bool = False
    ) -> None:
        """With `offline`, the hub is not asked about a model that is in its cache."""
        self.name = name
        local = Path(name).expanduser()
        self._from_hub = not (name and local.is_dir())
        cached = hub.cached(name, revision, _SMALL_FILES) if offline and self._from_hub else None
        self.folder = cached or (hub.download(name, revision, _SMALL_FILES) if self._from_hub else local)
        self.config = Config(_merge(self.json("config.json").values, overrides or {}), "config.json: ")

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            return None
        except (OSError, UnicodeError) as error:
            raise CheckpointError(f"{file} of {self.name} cannot be read: {error}") from None

    def json(self, file: str) -> Config:
        """Empty if there is no such file."""
        text = self.text(file)
        try:
            values = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{file} of {self.name} is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{file} of {self.name} is not a JSON object")
        return Config(values, f"{file}: ")

    def processor(self, part: str, *files: str) -> Config:
        """A processor's settings: from processor_config.json as saved today, else from the first older file."""
        candidates = (self.json("processor_config.json").section(part), *map(self.json, files))
        return next((config for config in candidates if config.values), candidates[-1])

    def shard_of(self) -> dict[str, str]:
        """The file of each tensor, if the checkpoint is sharded."""
        shards = dict(self.json(_INDEX).section("weight_map").values)
        for tensor, file in shards.items():
            if not isinstance(file, str) or Path(file).name != file:
                raise CheckpointError(f"{_INDEX} puts tensor {tensor} in {show(file)}, which is no plain file name")
        return shards

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        shards = self.shard_of()
        files = sorted(set(shards.values())) or ["model.safetensors"]
        if self._from_hub and not all((self.folder / file).exists() for file in files):
            hub.download(self.name, self.folder.name, files, progress=True)  # the folder is named after its commit
        for file in files:
            if not (self.folder / file).is_file():
                tensor = next((name for name, shard in shards.items() if shard == file), None)
                reason = f"which holds tensor {tensor}" if tensor else "and only safetensors weights are read"
                raise CheckpointError(f"{self.name} has no {file}, {reason}")
        return [self.folder / file for file in files]


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sub-configs are changed key by key; any other value is replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        nested = str(key).endswith("_config") and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return merged
