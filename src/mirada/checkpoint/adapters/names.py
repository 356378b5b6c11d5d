"""The names of an adapter's tensors, and the model's tensors that they are meant for.

An adapter has the names that transformers gave the modules when it was trained. A checkpoint may be older or newer.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

# The versions of transformers put the same modules into different ones of these.
_WRAPPERS = {"model", "language_model", "thinker", "vision_model", "vision_tower", "multimodal_embedder"}
_RENAMED = {
    ".vision_embedder.": ".embed_vision.",
    ".mlp_AR.": ".mm_projector.",
    "_linear.0.": "_linear.fc1.",
    "_linear.2.": "_linear.fc2.",
    "_linear.3.": "_linear.ln.",
}
"""Old and new names in Gemma 4, Keye and ERNIE."""
_LAYER = re.compile(r"(?<=\.layers\.)\d+(?=\.)")
_ENDINGS = {
    "lora_A.weight": "down",
    "lora_B.weight": "up",
    "lora_B.bias": "up_bias",
    "lora_embedding_A": "table_down",
    "lora_embedding_B": "table_up",
    "lora_magnitude_vector": "magnitudes",
    "lora_magnitude_vector.weight": "magnitudes",
    "token_adapter.trainable_tokens_delta": "token_rows",
    "token_adapter.base_layer.weight": "shared_weight",
    "base_layer.weight": "shared_weight",
    "base_layer.bias": "bias",
    "weight": "weight",
    "bias": "bias",
}
"""What each tensor is to its module. A `shared_weight` is the module's own, which tied modules have too, while a
`weight` may be that of a copy, made for modules_to_save."""


class TensorName(NamedTuple):
    module: str
    """As the adapter names it."""
    weight: str
    """The name of that module's weight."""
    piece: str
    """One of the values of `_ENDINGS`."""


def parse_name(name: str) -> TensorName:
    name = name.removeprefix("base_model.model.")
    for ending, piece in _ENDINGS.items():
        if name.endswith(f".{ending}"):
            module = name.removesuffix(f".{ending}")
            return TensorName(module, f"{module}.weight", piece)
    return TensorName(name, name, "weight")


def in_any_layer(name: str) -> str:
    """The same for a module and its like in the other layers."""
    return _LAYER.sub("*", f".{name}")


class NameIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self._by_core: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_core[_core(name)].append(name)

    def find(self, name: str) -> str | None:
        """The one of its names that is this one, in any spelling."""
        alike = self._by_core.get(_core(name), [])
        if name in alike:
            return name
        return alike[0] if len(alike) == 1 else None


def _core(name: str) -> str:
    name = f".{name}"
    for old, new in _RENAMED.items():
        name = name.replace(old, new)
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)
