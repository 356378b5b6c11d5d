"""Takes the encoders' output out of a call of the language model, and puts it into a later one."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from mirada.core.errors import CheckpointError
from mirada.fallback.processor import Tensors
from mirada.fallback.stepping import Call, without_media


class MediaRows:
    """Media is a row of the embeddings for each of its tokens. Some models pass further rows for each, to be added in
    their inner layers, with a mask of those tokens. These become the additions of `Encoded`.

    In each method, `is_media` is [the prompt's tokens] bool, and a part is [media tokens, width].
    """

    def __init__(self, call: Call, is_media: Tensor) -> None:
        """`call` is an example."""
        embeddings = call.get("inputs_embeds")
        if embeddings is None or embeddings.shape[:2] != (1, len(is_media)) or not is_media.any():
            raise CheckpointError("its media does not reach the language model as embeddings of the prompt's tokens")
        shape = (int(is_media.sum()), embeddings.shape[2])

        def is_about_media(tensor: Tensor) -> bool:
            if tensor.dtype == torch.bool:
                return torch.equal(tensor.flatten().cpu(), is_media)
            return tensor.shape == shape

        self._further = {
            name: value
            for name, value in call.items()
            if tensors_in(value) and all(map(is_about_media, tensors_in(value)))
        }

    def take(self, call: Call, is_media: Tensor) -> list[Tensor]:
        further = tensors_in([call[name] for name in self._further])
        return [call["inputs_embeds"][0, is_media], *(part for part in further if part.dtype != torch.bool)]

    def put(self, parts: Sequence[Tensor], call: Call, is_media: Tensor) -> None:
        embeddings, *additions = parts
        call["inputs_embeds"][0, is_media] = embeddings

        def in_place_of(example: Tensor) -> Tensor:
            if example.dtype != torch.bool:
                return additions.pop(0)
            return is_media.to(example.device).view([1 if size == 1 else -1 for size in example.shape])

        call.update(tree_map_only(Tensor, in_place_of, self._further))


def padded_in(together: Tensors, alone: Tensors) -> set[str]:
    """The names of an item's pixels or features that have another shape when it is processed with others."""

    def shapes(tensors: Tensors, name: str) -> set[torch.Size]:
        return {tensor.shape[1:] for tensor in tensors_in(tensors.get(name))}

    media = alone.keys() - without_media(alone).keys()
    return {name for name in media if not shapes(alone, name) <= shapes(together, name)}


def tensors_in(values: Any) -> list[Tensor]:
    """However deep they lie in lists and dicts."""
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
