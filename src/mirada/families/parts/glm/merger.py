"""Makes tokens of the patches that leave a GLM's tower."""

import torch.nn.functional as F
from torch import Tensor

from mirada.families.parts.glm.layout import GlmVisionLayout
from mirada.layers.basic import Linear, Mlp, Norm
from mirada.layers.loader import Loader


class GatedMerger:
    """A convolution over each square of patches, and then a gated MLP."""

    def __init__(self, visual: Loader, layout: GlmVisionLayout) -> None:
        config = layout.vision
        width = layout.decoder.width
        merge = config.patch.merge
        self._patches_in_a_square = merge**2
        self._norm = Norm(visual.at("post_layernorm"), config.width, config.eps)
        self._convolve = Linear.load(visual, "downsample", width, config.width, merge, merge, bias=True)
        self._project = Linear.load(visual, "merger.proj", width, width, bias=False)
        self._inner_norm = Norm(visual.at("merger.post_projection_norm"), width, 1e-5, centred=True)
        self._mlp = Mlp(visual.at("merger"), layout.merger, width)

    def __call__(self, x: Tensor) -> Tensor:
        """[patches, the tower's width] -> [tokens, the decoder's width]"""
        squares = self._norm(x).unflatten(0, (-1, self._patches_in_a_square)).transpose(1, 2).flatten(1)
        tokens = self._project(self._convolve(squares))
        return self._mlp(F.gelu(self._inner_norm(tokens)))
