"""A model's folder: its configs are fetched at once, and any other file when it is asked for."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mirada.checkpoint import hub
from mirada.checkpoint.config import Config
from mirada.checkpoint.overrides import overridden
from mirada.core.checks import depth_of
from mirada.core.errors import CheckpointError

SHARD_INDEX = "model.safetensors.index.json"
_DEEPEST = 100
# These are no more than is read: offline, a cache that lacks any match is refused, and other tools put no more there.
_SMALL_FILES = ["*config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.*", SHARD_INDEX]


class Checkpoint:
    why_no_media: str | None = None
    """If the model could take media, but the files for that are missing."""

    def __init__(
        self, name: str, revision: str | None = None, overrides: Mapping[str, Any] | None = None, offline: bool = False
    ) -> None:
        """With `offline`, the hub is not asked about a model that is in its cache."""
        self.name = name
        local = local_folder(name)
        self.from_hub = local is None
        cached = hub.cached(name, revision, _SMALL_FILES) if offline and self.from_hub else None
        self.folder = local or cached or hub.newest(name, revision, _SMALL_FILES)
        self.config = Config(overridden(self.json("config.json").values, overrides or {}), "config.json: ")

    def fetch(self, files: list[str], progress: bool = False) -> list[Path]:
        """Downloads those that the hub has, if need be."""
        if self.from_hub:
            hub.complete(self.name, self.folder, files, progress)
        return [self.folder / file for file in files]

    def text(self, file: str) -> str | None:
        try:
            return (self.folder / file).read_text(encoding="utf-8-sig")
        except FileNotFoundError:
            if (self.folder / file).is_symlink():  # If it were taken for absent, defaults would replace it.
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

    def processor_settings(self) -> list[Mapping[str, Any]]:
        """All that the processors' files hold."""
        return [self.json(path.name).values for path in sorted(self.folder.glob("*processor_config.json"))]

    def tokenizer_files(self, name: str | None, offline: bool) -> "Checkpoint":
        """`name` is the setting `tokenizer`."""
        return Checkpoint(name, offline=offline) if name else self


def local_folder(name: str) -> Path | None:
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(name).expanduser()
        if name and folder.is_dir():
            return folder
    return None
