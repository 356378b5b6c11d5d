"""A base for quantisations whose matrices are not all stored alike."""

from abc import abstractmethod

from mirada.checkpoint.formats.base import Quantization
from mirada.checkpoint.formats.codes import AnyMatrix, cut, span_of
from mirada.checkpoint.tensors import StoredTensors


class WholeMatrices(Quantization):
    """A part is cut from the whole matrix, since no one size of block can be read alone from all of them."""

    @abstractmethod
    def read_whole(self, tensors: StoredTensors, name: str, outputs: int, inputs: int) -> AnyMatrix: ...

    def read(self, tensors: StoredTensors, name: str, shape: tuple[int, ...], *part: int | slice) -> AnyMatrix:
        outputs, inputs = shape
        matrix = self.read_whole(tensors, name, outputs, inputs)
        if not part:
            return matrix
        rows, columns = part
        assert isinstance(rows, slice) and isinstance(columns, slice)
        return cut(matrix, span_of(rows, self.block[0], outputs), span_of(columns, self.block[1], inputs))
