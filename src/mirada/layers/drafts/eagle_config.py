"""The shape of an EAGLE3 draft head."""

from dataclasses import dataclass

from mirada.layers.config import DecoderConfig


@dataclass(frozen=True, kw_only=True)
class HeadConfig:
    layer: DecoderConfig
    vocabulary: int
    """Its own, which may be a part of the decoder's."""
    taps: tuple[int, ...]
    """The decoder's layers whose inputs it reads."""
    target_width: int
    """If that is not its own width, it has an embedding of its own."""
    norm_before_fc: bool
    norm_each_tap: bool
    norm_before_residual: bool
    norm_output: bool
    """Whether the next draft starts from the normed state."""

    @property
    def tapped_width(self) -> int:
        return len(self.taps) * self.target_width
