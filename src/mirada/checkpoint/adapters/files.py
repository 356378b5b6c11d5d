"""The two files of an adapter. Finding them loads no torch."""

import functools
import hashlib
import json
import os
from collections.abc import Hashable
from pathlib import Path

from mirada.checkpoint import hub
from mirada.checkpoint.adapters.peft_config import CONFIG_FILE, PeftConfig
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class AdapterFiles:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        """`path` is a folder or a hub name."""
        folder = _folder(os.fspath(path))
        self._config = folder / CONFIG_FILE
        if not self._config.is_file():
            raise CheckpointError(f"the folder {show(folder.name)} has no {CONFIG_FILE}")
        weights = [folder / name for name in WEIGHT_FILES if (folder / name).is_file()]
        if not weights:
            raise CheckpointError(f"the folder {show(folder.name)} has no {' or '.join(WEIGHT_FILES)}")
        self.weights = weights[0]

    def config(self) -> PeftConfig:
        try:
            values = json.loads(self._config.read_bytes())
        except (OSError, ValueError, RecursionError) as error:
            raise CheckpointError(f"{CONFIG_FILE} cannot be read as JSON: {error}") from None
        if not isinstance(values, dict):
            raise CheckpointError(f"{CONFIG_FILE} is not a JSON object")
        return PeftConfig(values)

    def stamp(self) -> Hashable:
        """It changes when either file is written."""
        statuses = (self._config.stat(), self.weights.stat())
        return tuple((one.st_dev, one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) for one in statuses)

    def digest(self) -> str:
        """Of both files' bytes. A batch job's file stores it, so the formula must stay."""
        digest = hashlib.sha256()
        for path in (self._config, self.weights):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()


def settings_for(path: str) -> dict[str, object]:
    """What an engine needs to run this adapter."""
    return {"enable_lora": True, "max_lora_rank": AdapterFiles(path).config().highest_rank}


def _folder(path: str) -> Path:
    local = os.path.expanduser(path)  # noqa: PTH111 (unlike pathlib's, these two functions never raise)
    if os.path.isdir(local):  # noqa: PTH112
        return Path(local)
    if path.count("/") != 1 or path.startswith(("/", ".", "~")) or path.endswith(("/", CONFIG_FILE, *WEIGHT_FILES)):
        raise CheckpointError(f"{show(path)} is not a folder; name the one that has {CONFIG_FILE}")
    return _downloaded(path)


@functools.lru_cache(maxsize=4096)
def _downloaded(name: str) -> Path:
    """The hub is asked about a name once, and not for each request."""
    return hub.newest(name, None, [CONFIG_FILE, *WEIGHT_FILES])
