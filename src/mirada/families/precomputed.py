"""Media that a user has already processed or encoded. A family's `Precomputed` knows its names and shapes."""

import dataclasses
import math
import numbers
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

import numpy as np

from mirada.core.checks import check_request as check
from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.media import NO_PIXELS, Encoded, MediaPlan, Unit
from mirada.families.base import Layout
from mirada.media.tensors import MAX_AXES, Array, from_torch, read_tensor, tensor_from_base64

ReadItem = tuple[MediaPlan, list[Unit]]
LayoutT = TypeVar("LayoutT", bound=Layout)

_PIXELS = {
    "image": ("pixel_values",),
    "video": ("pixel_values_videos", "pixel_values"),
    "audio": ("input_features", "input_audio_features", "input_features_padded"),
}
_MASKS, LENGTHS = ("feature_attention_mask", "input_features_mask"), "audio_feature_lengths"
SOUND_NAMES = (*_MASKS, LENGTHS)
"""The keys that say how many frames of each clip's features are real."""
_FEATURES = ("precomputed_features", "precomputed_embeddings", "feature")  # SGLang's, from its oldest to its newest
# SGLang's clients send the processor's whole output, with labels.
_IGNORED = ("format", "modality", "input_ids", "attention_mask", "mm_token_type_ids")
DATA_NAMES = frozenset((*(f"{kind}_embeds" for kind in _PIXELS), *_PIXELS["video"], *_PIXELS["audio"], *_FEATURES))
"""The keys that hold pixels, features or embeddings."""

MAX_SECONDS = 10**6
LARGEST_VALUE = 65504  # float16's: what is larger could overflow inside the model
_LARGEST_NORMALISED = 32  # the processors' pixels stay within ±3, and raw ones reach 255
_MAX_CLIPS = 2**16
_CHANNELS = (1, 2, 3, 4)


class Fields:
    """A user's dict, whose values are checked as they are read."""

    def __init__(self, given: Mapping[str, Any], modality: str, known: Sequence[str]) -> None:
        self._given = {name: value for name, value in given.items() if value is not None}
        pixels, embeddings = _PIXELS.get(modality, ()), f"{modality}_embeds"
        check.names("key", self._given, (*pixels, embeddings, *known, *_FEATURES, *_IGNORED))
        found = [name for name in (embeddings, *_FEATURES) if name in self]
        self.encoded = bool(found)
        if not found or found[0] == embeddings:
            found += [name for name in pixels if name in self]
        if len(found) != 1:
            wanted, has = " or ".join((*pixels[:1], embeddings)), " and ".join(found) or "neither"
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
        """The pixels or embeddings, as our own float32 [count, *shape]. Axes before `shape` are joined."""
        name, arrays = self.data_name, self._arrays(self.data_name, "f", "floating-point numbers")
        for array in arrays:
            wanted = f"of shape [..., {', '.join(map(str, shape))}]"
            check.that(array.shape[-len(shape) :] == shape, name, wanted, list(array.shape))
        values = _finite(name, [array.reshape(-1, *shape) for array in arrays])
        if count is not None and len(values) != count:
            raise RequestError(f"{name} has {len(values)} rows of {list(shape)}, but must have {count}", name)
        return values

    def matrices(self, width: int, width_first: bool = False) -> list[Array]:
        """The features or embeddings of each clip, padding included, as our own float32 [rows, width]."""
        name = self.data_name
        matrices: list[Array] = []
        for array in self._arrays(name, "f", "floating-point numbers"):
            wanted = f"of shape [clips, {f'{width}, rows' if width_first else f'rows, {width}'}], or one such clip"
            check.that(array.ndim in (2, 3) and array.shape[-1 - width_first] == width, name, wanted, list(array.shape))
            check.that(
                len(matrices) + math.prod(array.shape[:-2]) <= _MAX_CLIPS, name, "fewer clips", list(array.shape)
            )
            matrices += [_finite(name, [m.T if width_first else m]) for m in array.reshape(-1, *array.shape[-2:])]
        return matrices

    def frame_counts(self) -> list[int] | None:
        """How many frames of each clip are real, if a mask or the lengths say so."""
        if LENGTHS in self:
            return self.integers(LENGTHS, 1)
        if not (name := next(filter(self.__contains__, _MASKS), None)):
            return None
        counts = []
        for array in self._arrays(name, "biuf", "a mask"):
            real = np.atleast_2d(array).reshape(-1, np.atleast_1d(array).shape[-1]) != 0
            valid = real[:, 0].all() and (real[:, :-1] >= real[:, 1:]).all()
            check.that(valid, name, "ones and then zeros for each clip, with at least a one", array)
            counts += real.sum(axis=1).tolist()
        return counts

    def features(self, bands: int, bands_first: bool) -> list[Array]:
        """[real frames, bands] for each clip. The clips come padded in a batch, or joined end to end."""
        matrices, counts = self.matrices(bands, bands_first), self.frame_counts()
        if counts is None:
            return matrices
        if len(matrices) == 1 and sum(counts) == len(matrices[0]):
            return list(runs(matrices[0], counts))
        have = [len(matrix) for matrix in matrices]
        fit = len(counts) == len(have) and all(count <= most for count, most in zip(counts, have, strict=True))
        check.that(fit, "the mask or lengths", f"within the frames of each clip, {show(have)}", counts)
        return [matrix[:count] for matrix, count in zip(matrices, counts, strict=True)]

    def integers(self, name: str, least: int, count: int | None = None) -> list[int]:
        return self._flat(name, self._arrays(name, "iu", "integers"), least, 2**20, count)

    def seconds(self, name: str, count: int | None = None) -> list[float]:
        return self._flat(name, self._arrays(name, "iuf", "numbers"), 0, MAX_SECONDS, count)

    def grids(self, modality: str, merge: int) -> list[list[int]]:
        """Frames, rows and columns, in patches."""
        name = f"{modality}_grid_thw"
        self.require(name, "the positions of the tokens follow from it")
        sides = self.integers(name, 1)
        check.that(len(sides) % 3 == 0, name, "three counts for each item", sides)
        grids = list(runs(sides, [3] * (len(sides) // 3)))
        for grid in grids:
            check.that(grid[1] % merge == grid[2] % merge == 0, name, f"rows and columns in multiples of {merge}", grid)
            check.that(modality == "video" or grid[0] == 1, name, "one frame deep", grid)
        return grids

    def all_set(self, name: str) -> bool:
        return all(array.all() for array in self._arrays(name, "biuf", "a mask"))

    def _flat(self, name: str, arrays: list[Array], least: int, most: int, count: int | None) -> list[Any]:
        size = sum(array.size for array in arrays)
        if size > 2**20 or count not in (None, size):
            raise RequestError(f"{name} has {size} values, but must have {count or 'far fewer'}", name)
        values = [value for array in arrays for value in array.ravel().tolist()]
        check.that(all(least <= value <= most for value in values), name, f"from {least} to {most}", values)
        return values

    def _arrays(self, name: str, kinds: str, wanted: str) -> list[Array]:
        try:
            arrays = _as_arrays(self._given[name])
        except RequestError as error:
            raise RequestError(f"{name}: {error}", name) from None
        for array in arrays:
            check.that(array.size, name, "at least one value", list(array.shape))
            check.that(array.dtype.kind in kinds, name, wanted, array.dtype.name)
        return arrays


class Precomputed(Generic[LayoutT]):
    def __init__(self, layout: LayoutT) -> None:
        self.layout = layout

    def names(self, modality: str) -> Sequence[str]:
        """The keys that may stand beside the pixels or embeddings. For audio, `SOUND_NAMES`."""
        raise NotImplementedError

    def read(self, modality: str, fields: Fields) -> list[ReadItem]:
        raise NotImplementedError

    def embeddings(self, fields: Fields, tokens: int | None) -> Array:
        """[tokens, parts * width]"""
        return fields.data(tokens, self.layout.output_parts * self.layout.decoder.width)

    def tiles(self, fields: Fields, side: int, tokens: int) -> list[Unit]:
        """From pixels [tiles, 3, side, side], or embeddings with that many tokens for each."""
        if not fields.encoded:
            return [Unit(tile.transpose(1, 2, 0)[None].copy(), tokens) for tile in fields.data(None, 3, side, side)]
        return self.encoded_tiles(self.embeddings(fields, None), tokens, fields.data_name)

    def encoded_tiles(self, rows: Array, tokens: int, name: str) -> list[Unit]:
        check.that(len(rows) % tokens == 0, name, f"a multiple of {tokens} tokens long", len(rows))
        return self.encoded_units(rows, len(rows) // tokens)

    def encoded_units(self, embeddings: Array, count: int) -> list[Unit]:
        """Cuts [tokens, parts * width] into equal units."""
        units = []
        for rows in np.split(embeddings, count):
            # Copies, so that a cached unit does not keep the whole item alive.
            first, *additions = (part.copy() for part in np.split(rows, self.layout.output_parts, axis=1))
            units.append(Unit(NO_PIXELS, len(rows), encoded=Encoded(first, tuple(additions))))
        return units


def is_precomputed(layout: Layout, data: Any) -> bool:
    """A float array is embeddings if it is as wide as they are, or if no picture has its shape."""
    if isinstance(data, Mapping):
        return True
    if layout.embeds:
        return False
    shape, width = tuple(getattr(data, "shape", ())), layout.decoder.width
    if len(shape) not in (2, 3) or "float" not in str(getattr(data, "dtype", "")):
        return False
    no_picture = len(shape) == 3 and shape[0] not in _CHANNELS and shape[2] not in _CHANNELS
    return no_picture or shape[-1] in (width, layout.output_parts * width)


def read_precomputed(layout: Layout, modality: str, data: Any) -> list[ReadItem]:
    """One entry for each item that `data` describes. Anything but a dict is embeddings."""
    if layout.precomputed is None:
        raise RequestError("this model takes no processed pixels or embeddings")
    reader: Precomputed[Any] = pkgutil.resolve_name(layout.precomputed)(layout)
    dicts = [data] if isinstance(data, Mapping) else ({f"{modality}_embeds": rows} for rows in _bare_items(data))
    items = [item for given in dicts for item in reader.read(modality, Fields(given, modality, reader.names(modality)))]
    return [(_warned_if_raw(plan, units), units) for plan, units in items]


def _warned_if_raw(plan: MediaPlan, units: Sequence[Unit]) -> MediaPlan:
    if plan.type == "audio" or (largest := max(unit.data.max(initial=0) for unit in units)) <= _LARGEST_NORMALISED:
        return plan
    warning = f"the pixel values reach {largest:g}, so they seem not to be normalised as the model's processor does it"
    return dataclasses.replace(plan, warnings=(*plan.warnings, warning))


def runs(values: Any, lengths: Sequence[int]) -> Iterator[Any]:
    """`values`, cut into consecutive slices."""
    start = 0
    for length in lengths:
        yield values[start : start + length]
        start += length


def _finite(name: str, arrays: list[Array]) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        values = np.ascontiguousarray(np.concatenate(arrays, dtype=np.float32))
    if values.size and not max(values.max(), -values.min()) <= LARGEST_VALUE:  # nor is NaN
        raise RequestError(f"{name} has values that are not finite, or beyond ±{LARGEST_VALUE}", name)
    return values


def _bare_items(data: Any) -> Iterator[Array]:
    for array in _as_arrays(data):
        wanted = "of shape [tokens, width] or [items, tokens, width]"
        check.that(array.ndim in (2, 3) and math.prod(array.shape), "embeddings", wanted, list(array.shape))
        yield from array if array.ndim == 3 else [array]


def _as_arrays(value: Any, depth: int = 0) -> list[Array]:
    """One array, or several for a list whose members differ in shape."""
    if isinstance(value, str):
        return [tensor_from_base64(value)]
    if isinstance(value, bytes):
        return [read_tensor(value)]
    if isinstance(value, np.ndarray | np.generic | numbers.Real):
        return [np.asarray(value)]
    if hasattr(value, "detach"):
        return [from_torch(value)]
    if not isinstance(value, list | tuple) or depth >= MAX_AXES:
        raise RequestError(f"an array, a tensor, a list of numbers or base64 is needed, not a {type(value).__name__}")
    if all(isinstance(member, int | float) for member in value):
        return [np.asarray(value)]
    arrays = [array for member in value for array in _as_arrays(member, depth + 1)]
    alike = len(arrays) == len(value) and len({(array.shape, array.dtype) for array in arrays}) == 1
    return [np.stack(arrays)] if alike else arrays
