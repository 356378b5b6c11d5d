"""Finds and opens the files that hold a checkpoint's weights. Finding them loads no torch."""

from pathlib import Path

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.base import TensorFile
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.formats.safetensors_file import SafetensorsFile
from mirada.checkpoint.formats.torch_file import TorchFile
from mirada.core.errors import CheckpointError

FILE_FORMATS: tuple[type[TensorFile], ...] = (SafetensorsFile, TorchFile)
"""The first that a checkpoint has is used."""


def weight_files(checkpoint: Checkpoint) -> list[Path]:
    """Downloads them if need be."""
    if isinstance(checkpoint, GgufCheckpoint):
        return checkpoint.weight_paths
    for file_format in FILE_FORMATS:
        paths = file_format.find(checkpoint)
        if paths:
            return paths
    usual_names = ", nor a ".join(file_format.usual_name for file_format in FILE_FORMATS)
    raise CheckpointError(f"{checkpoint.name} has no {usual_names}")


def open_file(path: Path) -> TensorFile:
    """A shard index may give a file any name, so one with an unknown suffix is taken for the first format."""
    by_suffix = {Path(file_format.usual_name).suffix: file_format for file_format in FILE_FORMATS}
    return by_suffix.get(path.suffix, FILE_FORMATS[0])(path)
