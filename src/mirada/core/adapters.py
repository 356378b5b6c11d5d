"""LoRA adapters: how a request names one, what a model lets one change, and one that is ready to run."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from mirada.core.checks import check_request as check

if TYPE_CHECKING:  # Importing numpy would slow `mirada --help`.
    import numpy as np
    import numpy.typing as npt

NO_SLOT = -1
"""The slot of a row that has no adapter."""


@dataclass(frozen=True)
class LoRARequest:
    """An adapter is known by what its files hold. The name serves in messages, and the id is only checked."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]
    """A folder or a hub name, with the files that PEFT saves."""

    def __post_init__(self) -> None:
        check.that(isinstance(self.lora_name, str), "lora_name", "a string", self.lora_name)
        check.integer("lora_int_id", self.lora_int_id, 1)
        is_path = isinstance(self.lora_path, str | os.PathLike) and self.lora_path != ""
        check.that(is_path, "lora_path", "a folder or a hub name", self.lora_path)


class AdapterTarget(NamedTuple):
    """A module that an adapter may change. It goes by the name of its weight."""

    kind: Literal["linear", "transposed", "norm", "embedding", "head"]
    """A linear map is `transposed` if its weight is stored as [inputs, outputs]."""
    in_encoder: bool
    shape: tuple[int, ...]
    """Of the whole weight, as it is stored."""
    has_bias: bool = False
    tied_to: str | None = None
    """Where the embedding is the head too, the name that this weight is stored under."""


class ModuleUpdate(NamedTuple):
    """What an adapter does to one module: y = module(x) * gains + offsets + up @ down @ x. Any field may be absent."""

    down: npt.NDArray[np.float32] | None = None
    """[rank, inputs]"""
    up: npt.NDArray[np.float32] | None = None
    """[outputs, rank], with the adapter's scale and the gains in it."""
    gains: npt.NDArray[np.float32] | None = None
    offsets: npt.NDArray[np.float32] | None = None
    """Both are [outputs], and they come together."""
    weight: npt.NDArray[np.float32] | None = None
    bias: npt.NDArray[np.float32] | None = None
    """If there is a `weight`, these two take the place of the module's own."""
    tokens: npt.NDArray[np.int64] | None = None
    token_rows: npt.NDArray[np.float32] | None = None
    """[tokens, width]: these take the place of some rows of the embedding or the head."""


def digest_of(updates: Mapping[str, ModuleUpdate]) -> bytes:
    """It is empty if there are no updates."""
    digest = hashlib.sha256()
    for name in sorted(updates):
        for field, array in updates[name]._asdict().items():
            if array is not None:
                digest.update(repr((name, field, array.shape)).encode())
                digest.update(array.tobytes())
    return digest.digest() if updates else b""


@dataclass(frozen=True, eq=False)
class AdapterHalf:
    """The updates to the encoder, or those to the decoder."""

    key: bytes
    updates: Mapping[str, ModuleUpdate]
    """By the name of their target."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """A half that it leaves as it is, is None."""

    encoder: AdapterHalf | None
    decoder: AdapterHalf | None
    kv_key: bytes
    """Of the updates that the KV of a text depends on. It is empty if there are none."""
