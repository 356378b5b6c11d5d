"""A model's folder: its configs at once, its weight files when they are asked for."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mirada.checkpoint import hub
from mirada.checkpoint.config import Config
from mirada.core.checks import depth_of, show
from mirada.core.errors import CheckpointError

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_TORCH = "pytorch_model.bin"
_DEEPEST = 100
_ROPE = ("rope_scaling", "rope_parameters")
_OUTER = ("model_type", "architectures")
_WRAPPED = "thinker_config"  # where a model that also speaks keeps the part that writes text
# No more than is read: offline, a cache that lacks any match is refused, and other tools fill it with no more.
_SMALL_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*", _INDEX]


class Checkpoint:
    def __init__(
        self, name: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None, offline: bool = False
    ) -> None:
        """With `offline`, the hub is not asked about a model that is in its cache."""
        self.name = name
        local = _local_folder(name)
        self._from_hub = local is None
        cached = hub.cached(name, revision, _SMALL_FILES) if offline and self._from_hub else None
        self.folder = local or cached or hub.newest(name, revision, _SMALL_FILES)
        self.config = Config(_overridden(self.json("config.json").values, overrides or {}), "config.json: ")

    def fetch(self, files: list[str], progress: bool = False) -> list[Path]:
        """Downloads those that the hub has, if need be."""
        if self._from_hub:
            hub.complete(self.name, self.folder, files, progress)
        return [self.folder / file for file in files]

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            if (self.folder / file).is_symlink():  # taken for absent, it would give way to defaults
                raise CheckpointError(f"{file} of {self.name} is a link to a file that is missing") from None
            return None
        except (OSError, UnicodeError) as error:
            raise self.damaged(file, f"cannot be read: {error}") from None

    def json(self, file: str) -> Config:
        """Empty if there is no such file."""
        text = self.text(file)
        try:
            values = {} if text is None else json.loads(text)
        except (ValueError, RecursionError) as error:
            raise self.damaged(file, f"is not valid JSON: {error}") from None
        if not isinstance(values, dict):
            raise self.damaged(file, "is not a JSON object")
        if depth_of(values) > _DEEPEST:
            raise self.damaged(file, f"is nested more than {_DEEPEST} deep")
        return Config(values, f"{file}: ")

    def damaged(self, file: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{file} of {self.name} {problem}{hub.remedy(self.folder / file)}")

    def processor(self, part: str, *files: str) -> Config:
        """A processor's settings: from processor_config.json as saved today, else from the first older file."""
        candidates = (self.json("processor_config.json").section(part), *map(self.json, files))
        return next((config for config in candidates if config.values), candidates[-1])

    def shard_of(self) -> dict[str, str]:
        """The file of each tensor, if the checkpoint is sharded. An index beside a single file is left over."""
        if (self.folder / _SINGLE).is_file():
            return {}
        shards = dict(self.json(_INDEX).section("weight_map").values)
        for tensor, file in shards.items():
            if not (isinstance(file, str) and file.isprintable() and "/" not in file and len(file.encode()) < 256):
                raise CheckpointError(
                    f"{_INDEX} puts tensor {show(tensor)} in {show(file)}, which is no plain file name"
                )
        return shards

    def weight_files(self) -> list[Path]:
        """Downloads them if need be."""
        shards = self.shard_of()
        files = sorted(set(shards.values())) or [_SINGLE]
        if not all(path.is_file() for path in self.fetch(files, progress=True)) and shards:
            files = [_SINGLE] if self.fetch([_SINGLE], progress=True)[0].is_file() else files
        if files == [_SINGLE] and not (self.folder / _SINGLE).is_file():
            files = [_TORCH] if self.fetch([_TORCH], progress=True)[0].is_file() else files
        for file in files:
            if not (self.folder / file).is_file():
                tensor = next((name for name, shard in shards.items() if shard == file), None)
                reason = f"which holds tensor {show(tensor)}" if tensor else f"nor a {_TORCH}"
                raise CheckpointError(f"{self.name} has no {file}, {reason}")
        return [self.folder / file for file in files]


def _local_folder(name: str) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):
        if name and (folder := Path(name).expanduser()).is_dir():
            return folder
    return None


def _overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's keys reach it whether the file, or the override, is flat or has a text_config."""
    if isinstance(config.get(_WRAPPED), dict):
        outer = (*_OUTER, "quantization_config", _WRAPPED)
        inner = _overridden(config[_WRAPPED], {key: value for key, value in changes.items() if key not in outer})
        return _merge({**config, _WRAPPED: inner}, {key: changes[key] for key in outer if key in changes})
    text = changes.get("text_config", {})
    if not isinstance(text, dict):
        return _merge(config, changes)
    if isinstance(config.get("text_config"), dict):
        flat = {key: value for key, value in changes.items() if key not in _OUTER and not str(key).endswith("_config")}
        return _merge(_merge(config, {"text_config": flat}), changes)
    if "hidden_size" in config:
        return _merge(_merge(config, {key: value for key, value in changes.items() if key != "text_config"}), text)
    return _merge(config, changes)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sub-configs are changed key by key; any other value is replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        nested = str(key).endswith("_config") and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if nested else value
    return {key: value for key, value in merged.items() if key not in _ROPE} | _rope(base, changes)


def _rope(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A section in either spelling replaces both, but keeps what it omits and is no part of the scaling."""
    theta = {"rope_theta": changes["rope_theta"]} if changes.get("rope_theta") is not None else {}
    stored = {name: base[name] for name in _ROPE if isinstance(base.get(name), dict)}
    if not changes.keys() & _ROPE:
        return {name: base[name] | theta if name in stored else base[name] for name in _ROPE if name in base}
    lasting = ("rope_theta", "mrope_section", "mrope_interleaved")
    kept = {key: section[key] for section in reversed(stored.values()) for key in lasting if key in section} | theta
    given = {name: changes[name] for name in _ROPE if changes.get(name) is not None} or {"rope_parameters": {}}
    return {name: kept | new if isinstance(new, dict) else new for name, new in given.items()}
