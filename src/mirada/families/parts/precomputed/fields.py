"""A user's dict of processed pixels, features or embeddings, whose values are checked as they are read."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.families.parts.precomputed.arrays import as_arrays, joined_as_float32, split_by
from mirada.media.tensors import Array

_INPUTS = {
    "image": ("pixel_values",),
    "video": ("pixel_values_videos", "pixel_values"),
    "audio": ("input_features", "input_audio_features", "input_features_padded"),
}
_SGLANG_EMBEDDINGS = ("precomputed_features", "precomputed_embeddings", "feature")  # The oldest name comes first.
# SGLang's clients send the processor's whole output, with labels.
_IGNORED = ("format", "modality", "input_ids", "attention_mask", "mm_token_type_ids")
_MASKS = ("feature_attention_mask", "input_features_mask")
_LENGTHS = "audio_feature_lengths"

SOUND_NAMES = (*_MASKS, _LENGTHS)
"""The keys that say how many frames of each clip's features are real."""
DATA_NAMES = frozenset(
    ("image_embeds", "video_embeds", "audio_embeds", *_INPUTS["video"], *_INPUTS["audio"], *_SGLANG_EMBEDDINGS)
)
"""The keys that hold pixels, features or embeddings."""
TIMESTAMPS = "timestamps"

_MOST_SECONDS = 10**6
_MOST_CLIPS = 2**16
_MOST_VALUES = 2**20
_LARGEST_INTEGER = 2**20


class Fields:
    data_name: str
    """The key that holds the pixels, features or embeddings."""
    encoded: bool
    """Whether those are embeddings."""

    def __init__(self, given: Mapping[str, Any], modality: str, known: Sequence[str]) -> None:
        """`known` are the keys that the family lets stand beside the data."""
        self._given = {name: value for name, value in given.items() if value is not None}
        inputs = _INPUTS.get(modality, ())
        embeddings = f"{modality}_embeds"
        check.names("key", self._given, (*inputs, embeddings, *known, *_SGLANG_EMBEDDINGS, *_IGNORED))
        found = [name for name in (embeddings, *_SGLANG_EMBEDDINGS) if name in self]
        self.encoded = bool(found)
        # Pixels may stand beside SGLang's embeddings, and are then not read.
        if not found or found[0] == embeddings:
            found += [name for name in inputs if name in self]
        if len(found) != 1:
            wanted = " or ".join((*inputs[:1], embeddings))
            has = " and ".join(found) or "neither"
            raise RequestError(f"a processed {modality} needs either {wanted}, but has {has}")
        self.data_name = found[0]
        # A feature extractor alone gives the frames' mask this name. Beside token ids, it is their mask.
        if modality == "audio" and "attention_mask" in self and "input_ids" not in self and not self.encoded:
            self._given.setdefault(_MASKS[-1], self._given["attention_mask"])

    def __contains__(self, name: str) -> bool:
        return name in self._given

    def require(self, name: str, reason: str) -> None:
        if name not in self:
            raise RequestError(f"{self.data_name} needs {name}: {reason}", name)

    def data(self, count: int | None, *shape: int) -> Array:
        """The pixels or embeddings, as float32 [count, *shape]. Axes before `shape` are joined."""
        name = self.data_name
        arrays = self._arrays(name, "f", "floating-point numbers")
        wanted = f"of shape [..., {', '.join(map(str, shape))}]"
        for array in arrays:
            check.that(array.shape[-len(shape) :] == shape, name, wanted, list(array.shape))
        values = joined_as_float32(name, [array.reshape(-1, *shape) for array in arrays])
        if count is not None and len(values) != count:
            raise RequestError(f"{name} has {len(values)} rows of {list(shape)}, but must have {count}", name)
        return values

    def matrices(self, width: int, width_first: bool = False) -> list[Array]:
        """The features or embeddings of each clip, padding included, as float32 [rows, width]."""
        name = self.data_name
        width_axis = -2 if width_first else -1
        axes = f"{width}, rows" if width_first else f"rows, {width}"
        matrices: list[Array] = []
        for array in self._arrays(name, "f", "floating-point numbers"):
            shape = list(array.shape)
            fits = array.ndim in (2, 3) and shape[width_axis] == width
            check.that(fits, name, f"of shape [clips, {axes}], or one such clip", shape)
            check.that(len(matrices) + math.prod(shape[:-2]) <= _MOST_CLIPS, name, "fewer clips", shape)
            for matrix in array.reshape(-1, *shape[-2:]):
                matrices.append(joined_as_float32(name, [matrix.T if width_first else matrix]))
        return matrices

    def frame_counts(self) -> list[int] | None:
        """How many frames of each clip are real, if a mask or the lengths say so."""
        if _LENGTHS in self:
            return self.integers(_LENGTHS, 1)
        name = next((name for name in _MASKS if name in self), None)
        if name is None:
            return None
        counts = []
        for array in self._arrays(name, "biuf", "a mask"):
            mask = np.atleast_2d(array)
            real = mask.reshape(-1, mask.shape[-1]) != 0
            valid = real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all()
            check.that(valid, name, "ones and then zeros for each clip, with at least a one", array)
            counts += real.sum(axis=1).tolist()
        return counts

    def features(self, bands: int, bands_first: bool) -> list[Array]:
        """[real frames, bands] for each clip. The clips come padded in a batch, or joined end to end."""
        matrices = self.matrices(bands, bands_first)
        counts = self.frame_counts()
        if counts is None:
            return matrices
        if len(matrices) == 1 and sum(counts) == len(matrices[0]):
            return list(split_by(matrices[0], counts))
        lengths = [len(matrix) for matrix in matrices]
        fit = len(counts) == len(lengths) and all(count <= most for count, most in zip(counts, lengths, strict=True))
        check.that(fit, "the mask or lengths", f"within the frames of each clip, {show(lengths)}", counts)
        return [matrix[:count] for matrix, count in zip(matrices, counts, strict=True)]

    def integers(self, name: str, least: int, count: int | None = None) -> list[int]:
        return self._flat(name, self._arrays(name, "iu", "integers"), least, _LARGEST_INTEGER, count)

    def seconds(self, name: str, count: int | None = None) -> list[float]:
        return self._flat(name, self._arrays(name, "iuf", "numbers"), 0, _MOST_SECONDS, count)

    def grids(self, modality: str, merge: int) -> list[list[int]]:
        """Each item's frames, rows and columns, in patches."""
        name = f"{modality}_grid_thw"
        self.require(name, "the positions of the tokens follow from it")
        sides = self.integers(name, 1)
        check.that(len(sides) % 3 == 0, name, "three counts for each item", sides)
        grids = [sides[start : start + 3] for start in range(0, len(sides), 3)]
        for grid in grids:
            frames, rows, columns = grid
            whole_tokens = rows % merge == 0 and columns % merge == 0
            check.that(whole_tokens, name, f"rows and columns in multiples of {merge}", grid)
            check.that(modality == "video" or frames == 1, name, "one frame deep", grid)
        return grids

    def all_set(self, name: str) -> bool:
        return all(array.all() for array in self._arrays(name, "biuf", "a mask"))

    def _flat(self, name: str, arrays: list[Array], least: int, most: int, count: int | None) -> list[Any]:
        size = sum(array.size for array in arrays)
        if size > _MOST_VALUES or count not in (None, size):
            raise RequestError(f"{name} has {size} values, but must have {count or 'far fewer'}", name)
        values = [value for array in arrays for value in array.ravel().tolist()]
        check.that(all(least <= value <= most for value in values), name, f"from {least} to {most}", values)
        return values

    def _arrays(self, name: str, kinds: str, wanted: str) -> list[Array]:
        """`kinds` are NumPy's letters for the types that will do, and `wanted` says the same in words."""
        try:
            arrays = as_arrays(self._given[name])
        except RequestError as error:
            raise RequestError(f"{name}: {error}", name) from None
        for array in arrays:
            check.that(array.size, name, "at least one value", list(array.shape))
            check.that(array.dtype.kind in kinds, name, wanted, array.dtype.name)
        return arrays


def checked_timestamps(times: list[float]) -> tuple[float, ...]:
    """Those of one video."""
    check.that(times == sorted(times), TIMESTAMPS, "in rising order", times)
    return tuple(float(time) for time in times)
