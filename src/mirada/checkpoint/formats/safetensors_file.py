"""safetensors: one file, or shards with an index."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import safetensors

from mirada.checkpoint.files import SHARD_INDEX, Checkpoint
from mirada.checkpoint.formats.base import TensorFile
from mirada.checkpoint.hub import remedy
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

MAPPED_BYTES = 16 << 20  # Mapped pages count as this process's memory, so a mapping is dropped after so many.
_LONGEST_HEADER = 100 << 20


class SafetensorsFile(TensorFile):
    usual_name = "model.safetensors"

    def __init__(self, path: Path) -> None:
        try:
            self._file = safetensors.safe_open(path, "pt", backend="pread")
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"{path.name} is damaged: {_damage_of(path) or error}{remedy(path)}") from None
        self._path = path
        self._mapping: Any = None
        self._bytes_mapped = 0

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> list[Path]:
        shards = shard_of(checkpoint)
        if not shards:
            return super().find(checkpoint)
        paths = checkpoint.fetch(sorted(set(shards.values())), progress=True)
        missing = [path.name for path in paths if not path.is_file()]
        if not missing:
            return paths
        # On the hub too, an index may be left over beside a single file.
        single = super().find(checkpoint)
        if single:
            return single
        tensor = next(name for name, file in shards.items() if file == missing[0])
        raise CheckpointError(f"{checkpoint.name} has no {missing[0]}, which holds tensor {show(tensor)}")

    def names(self) -> list[str]:
        return list(self._file.keys())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(name).get_shape())

    def read(self, name: str, *part: int | slice) -> Tensor:
        try:
            return self._read_part(name, part) if part else cast("Tensor", self._file.get_tensor(name))
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(f"tensor {name} cannot be read: {error}") from None

    def _read_part(self, name: str, part: tuple[int | slice, ...]) -> Tensor:
        import torch

        # Without a mapping, the library would read all of the tensor to give a part.
        if self._mapping is None:
            self._mapping = safetensors.safe_open(self._path, "pt")
        tensor: Tensor = self._mapping.get_slice(name)[part].clone(memory_format=torch.contiguous_format)
        self._bytes_mapped += tensor.nbytes
        if self._bytes_mapped > MAPPED_BYTES:
            self._mapping = None
            self._bytes_mapped = 0
        return tensor


def shard_of(checkpoint: Checkpoint) -> dict[str, str]:
    """The file of each tensor, if the checkpoint is sharded. An index beside a single file is left over."""
    if (checkpoint.folder / SafetensorsFile.usual_name).is_file():
        return {}
    shards = dict(checkpoint.json(SHARD_INDEX).section("weight_map").values)
    for tensor, file in shards.items():
        if not _is_plain_name(file):
            problem = f"{SHARD_INDEX} puts tensor {show(tensor)} in {show(file)}"
            raise CheckpointError(f"{problem}, which is no plain file name")
    return shards


def _is_plain_name(file: object) -> bool:
    if not isinstance(file, str) or file in ("", ".", ".."):
        return False
    return file.isprintable() and "/" not in file and len(file.encode()) < 256


def _damage_of(path: Path) -> str | None:
    """safetensors says only that a file is incomplete, or that its header is too large."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
        path.open("rb") as file,
    ):
        start = file.read(8)
        if start == b"version ":
            return "it is a Git LFS pointer, so run git lfs pull"
        header_size = min(int.from_bytes(start, "little"), _LONGEST_HEADER)
        header = json.loads(file.read(header_size))
        data_size = path.stat().st_size - len(start) - header_size
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        _, first_cut = min((end, name) for end, name in ends if end > data_size)
        return f"it is cut off at tensor {first_cut}"
    return None
