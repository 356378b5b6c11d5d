"""Where a checkpoint keeps its head for multi-token prediction, and how it is wired. It needs no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MtpConfig:
    prefixes: tuple[str, ...]
    """The name that its tensors are under, in each of its spellings. The other names are within it."""
    embedding_norm: str
    state_norm: str
    projection: str
    """From the normed embedding and the normed state, side by side."""
    layer: str | None
    """None where the layer's tensors lie beside the others."""
    final_norm: str
    copies: tuple[str, ...] = ()
    """Stored copies of the decoder's embedding and output head, which are left unread."""
    blanks_first_embedding: bool = False
    """Whether the row at position 0 gets zeros in place of the next token's embedding."""
    hands_on_normed_state: bool = True
    """Whether a further draft starts from the state after the final norm, or from the one before it."""
