"""Qwen2-VL with RMS norms, a gated MLP and windows in its tower, and with time positions that follow the clock."""

import dataclasses

import numpy as np

from mirada.checkpoint.config import Config
from mirada.core.media import Size
from mirada.families.frames import MOST_FPS, Frames
from mirada.families.qwen2_vl.config import read_decoder, read_patches, read_tower
from mirada.families.qwen2_vl.layout import Qwen2VlLayout
from mirada.layers.config import ACTIVATIONS, MlpConfig


class Qwen25VlLayout(Qwen2VlLayout):
    def read_config(self, config: Config, processor: Config) -> None:
        self.decoder = read_decoder(config)
        vision = config.section("vision_config")
        activation = vision.choice("hidden_act", ACTIVATIONS, "silu")
        mlp = MlpConfig(hidden=vision.count("intermediate_size", 3420), activation=activation, bias=True)
        tower = read_tower(vision, read_patches(vision, processor, 14), vision.count("hidden_size", 3584), 32, mlp)
        window = vision.count("window_size", 112) // tower.patch.merge // tower.patch.size
        vision.require(window > 0, "window_size", "at least one token wide")
        full = frozenset(vision.integers("fullatt_block_indexes", [7, 15, 23, 31]))
        self.vision = dataclasses.replace(tower, centred=False, window=window, full_layers=full)
        self._tokens_per_second = vision.number("tokens_per_second", 4)
        vision.require(0 < self._tokens_per_second <= MOST_FPS, "tokens_per_second", f"above 0 and at most {MOST_FPS}")

    def box_scale(self, size: Size) -> Size:
        return size

    def temporal_factor(self, frames: Frames) -> float:
        # In float32, as in the reference. Any coarser rounding would move whole groups of frames.
        return float(np.float32(self._tokens_per_second) * np.float32(self.vision.patch.frames / frames.rate))
