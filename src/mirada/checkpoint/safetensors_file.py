"""One safetensors file."""

import contextlib
import json
from pathlib import Path
from typing import Any, cast

import safetensors
import torch
from torch import Tensor

MAPPED_BYTES = 16 << 20  # mapped pages count as this process's memory, so a mapping is dropped after so many


class SafetensorsFile:
    def __init__(self, path: Path) -> None:
        self._path, self._file = path, safetensors.safe_open(path, "pt", backend="pread")
        self._mapped: Any = None
        self._taken = 0

    def keys(self) -> list[str]:
        return list(self._file.keys())

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._file.get_slice(name).get_shape())

    def read(self, name: str, *part: int | slice) -> Tensor:
        if not part:
            return cast(Tensor, self._file.get_tensor(name))
        # Unmapped, the library would read all of the tensor to give a part.
        self._mapped = self._mapped or safetensors.safe_open(self._path, "pt")
        tensor: Tensor = self._mapped.get_slice(name)[part].clone(memory_format=torch.contiguous_format)
        self._taken += tensor.nbytes
        if self._taken > MAPPED_BYTES:
            self._mapped, self._taken = None, 0
        return tensor


def damage_of(path: Path) -> str | None:
    """safetensors says only that a file is incomplete, or that its header is too large."""
    with (
        contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError),
        path.open("rb") as file,
    ):
        if (start := file.read(8)) == b"version ":
            return "it is a Git LFS pointer, so run git lfs pull"
        header_size = min(int.from_bytes(start, "little"), 100 << 20)
        header, size = json.loads(file.read(header_size)), path.stat().st_size - 8 - header_size
        ends = [(entry["data_offsets"][1], name) for name, entry in header.items() if name != "__metadata__"]
        return f"it is cut off at tensor {min(end for end in ends if end[0] > size)[1]}"
    return None
