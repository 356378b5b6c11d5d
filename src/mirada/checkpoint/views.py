"""Two other ways to read an encoder's tensors: not at all, and with a hash of them."""

import hashlib

import torch
from torch import Tensor

from mirada.checkpoint.formats.codes import AnyMatrix, Coded, Fp8
from mirada.checkpoint.weights import Weights


class _View(Weights):
    def __init__(self, weights: Weights) -> None:
        self._weights = weights
        self.names = weights.names

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._weights.shape(name)

    def skip(self, name: str) -> None:
        self._weights.skip(name)


class Skipped(_View):
    """Accounts for each tensor without reading it."""

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        self.skip(name)
        return torch.empty(shape, device="meta")


class Fingerprinted(_View):
    """Hashes all that is read, since neither a name nor a file's date says which weights these are."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights)
        self.digest = hashlib.sha256()

    def read(self, name: str, shape: tuple[int, ...]) -> Tensor:
        tensor = self._weights.read(name, shape)
        self._hash(name, shape, tensor)
        return tensor

    def read_matrix(self, name: str, shape: tuple[int, ...]) -> AnyMatrix:
        matrix = self._weights.read_matrix(name, shape)
        if isinstance(matrix, Fp8):
            self._hash(name, shape, matrix.codes, matrix.scales)
        elif isinstance(matrix, Coded):
            self._hash(name, shape, matrix.values)
        else:
            self._hash(name, shape, matrix)
        return matrix

    def _hash(self, name: str, shape: tuple[int, ...], *tensors: Tensor) -> None:
        for tensor in tensors:
            self.digest.update(repr((name, shape, str(tensor.dtype))).encode())
            self.digest.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
