"""Opens a checkpoint's weights, whichever files hold them."""

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.base import Quantization
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.weight_files import weight_files
from mirada.checkpoint.weights import StoredWeights


def open_weights(checkpoint: Checkpoint, quantization: Quantization | None) -> StoredWeights:
    if isinstance(checkpoint, GgufCheckpoint):
        from mirada.checkpoint.formats.gguf.weights import GgufWeights  # Other formats are spared the gguf package.

        return GgufWeights(checkpoint)
    return StoredWeights.open(weight_files(checkpoint), quantization)
