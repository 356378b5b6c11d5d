"""What the scheduler may hand out."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Budgets:
    blocks: int
    """0 for a model that has no decoder. Its sequences wait for their one unit, and end with their first chunk."""
    block_size: int
    sequences: int
    step_tokens: int
    tokens_beside_streams: int
    """Prompt tokens in a step that a decoding sequence waits for."""
    encoder_step_tokens: int
    encoder_cache_bytes: int
    prefix_caching: bool
    window: int = 0
    """The tokens that sliding layers see, if those have `window_blocks` of their own."""
    window_blocks: int = 0
    drafts: int = 0
    """The most in a chunk."""
    context_blocks: int = 0
    """How many of `blocks` each sequence takes for cross-attention."""
    batches: int = 1
    """Steps in a pipeline at once. If there are several, a sequence sits out while its token is on the way."""

    @property
    def longest(self) -> int:
        """The most tokens that one sequence can keep."""
        return (self.blocks - self.context_blocks) * self.block_size
