"""What the scheduler may hand out."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from mirada.scheduler.caches.base import CacheKind


class GroupBudget(NamedTuple):
    """The size of one cache group's pool."""

    kind: "CacheKind"
    """That of any layer in the group."""
    blocks: int


@dataclass(frozen=True, kw_only=True)
class Budgets:
    caches: tuple[GroupBudget, ...]
    """The first is the group of full attention. A model without a decoder has none: its sequences wait for their
    one unit, and end with their first chunk."""
    block_size: int
    max_model_len: int
    sequences: int
    step_tokens: int
    tokens_beside_streams: int
    """Prompt tokens in a step that a decoding sequence waits for."""
    encoder_step_tokens: int
    encoder_cache_bytes: int
    prefix_caching: bool
    drafts: int = 0
    """The most in a chunk, unless they come from a request's prediction."""
    balanced_rows: float = 5
    """Computing so many rows takes as long as reading the weights."""
    batches: int = 1
    """Steps in a pipeline at once. If there are several, a sequence sits out while its token is on the way."""
    span_tokens: int = 0
    """The most tokens in a span. A chunk goes on to the end of one, even past the budgets above."""

    @property
    def most_rows(self) -> int:
        """The most that a step can have."""
        return self.step_tokens + max(self.span_tokens - 1, 0)

    @property
    def kv_cache_tokens(self) -> int:
        """The most tokens that the cache can keep of one sequence."""
        return self.caches[0].blocks * self.block_size if self.caches else 0

    def slots_for(self, kind: "CacheKind") -> int:
        """The size of a layer's cache. A kind without a group of its own is stored in the first."""
        blocks = {group.kind.group_name: group.blocks for group in self.caches}
        return blocks.get(kind.group_name, self.caches[0].blocks) * kind.slots_per_block(self.block_size)
