"""The residual stream: the state that each token carries from layer to layer, and from stage to stage."""

from torch import Tensor

from mirada.ops.interface import Batch


class ResidualStream:
    """In most models the state is just the token's embedding. A family that keeps more has a subclass.

    It computes with `Ops` and views alone, so that it can be replayed.
    """

    def __init__(self, width: int) -> None:
        self.width = width

    def from_embeddings(self, embedded: Tensor, token_ids: Tensor) -> Tensor:
        """[rows, the model's width], [rows] -> [rows, width]. Media then overwrites the first columns of its rows."""
        return embedded

    def before_layers(self, x: Tensor, batch: Batch) -> None:
        """Changes [rows, width] in place, once media is in its rows."""

    def after_layers(self, x: Tensor) -> Tensor:
        """[rows, width] -> [rows, the model's width], for the final norm. x stays as it is."""
        return x
