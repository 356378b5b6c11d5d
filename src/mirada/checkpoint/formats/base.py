"""What loading asks of a weight format. A `TensorFile` holds named tensors, and a `Quantization` says how some of
them together stand for a matrix."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint

if TYPE_CHECKING:
    from torch import Tensor

    from mirada.checkpoint.formats.codes import AnyMatrix, BlockShape
    from mirada.checkpoint.tensors import StoredTensors


class TensorFile(ABC):
    """One open file. A damaged one raises a `CheckpointError`.

    Its module imports torch only once a file is read, so that weights can be found and downloaded without it.
    """

    usual_name: ClassVar[str]
    """Files with its suffix are opened by this class."""

    @abstractmethod
    def __init__(self, path: Path) -> None: ...

    @classmethod
    def find(cls, checkpoint: Checkpoint) -> list[Path]:
        """The checkpoint's weights, downloaded if need be. The list is empty if it has none in this format."""
        [path] = checkpoint.fetch([cls.usual_name], progress=True)
        return [path] if path.is_file() else []

    @abstractmethod
    def names(self) -> list[str]: ...

    @abstractmethod
    def shape(self, name: str) -> tuple[int, ...]: ...

    @abstractmethod
    def read(self, name: str, *part: int | slice) -> Tensor:
        """`part` indexes the tensor's first axes."""


class Quantization(ABC):
    """Which matrices are quantised follows from the stored names, since the configs' lists are not reliable."""

    methods: ClassVar[tuple[str, ...]]
    """Its names, as a config's `quant_method` and as the `quantization` setting. Messages use the first."""
    kind_of_checkpoint: ClassVar[str]
    """For messages, with its article."""

    @classmethod
    @abstractmethod
    def from_config(cls, config: Config) -> Self:
        """From `quantization_config`. A variant that it cannot read is refused here, by the name of its key."""

    @property
    @abstractmethod
    def block(self) -> BlockShape:
        """The smallest piece of a matrix that can be read alone. Its columns share a scale."""

    @abstractmethod
    def stored_names(self, name: str) -> list[str]:
        """The tensors that stand for a quantised matrix of that name."""

    @abstractmethod
    def holds(self, tensors: StoredTensors, name: str, shape: tuple[int, ...]) -> bool:
        """Whether the matrix, or the stack of matrices, is stored in this way."""

    @abstractmethod
    def read(self, tensors: StoredTensors, name: str, shape: tuple[int, ...], *part: int | slice) -> AnyMatrix:
        """A `part` is the index in a stack, if there is one, and then rows and columns, which count blocks."""

    def leaves_out(self, name: str) -> bool:
        """Whether this stored tensor is calibration for something that is not rounded here, such as activations."""
        return False

    def random_matrix(self, noise: Tensor, shape: tuple[int, ...]) -> AnyMatrix | None:
        """For dummy weights, from some standard normal numbers, [n]. None leaves the matrix unquantised."""
        return None


def repeated(period: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Fills a tensor of that shape with [n] values, over and over."""
    count = math.prod(shape)
    return period.repeat(math.ceil(count / max(len(period), 1)))[:count].view(shape)
