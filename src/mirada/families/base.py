"""What shared code asks of a family before any weights are loaded."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from mirada.checkpoint.files import Checkpoint
from mirada.core.media import ImageProbe, MediaPlan, Placement, Unit
from mirada.core.prompt import Positions
from mirada.layers.config import DecoderConfig
from mirada.media.image import Picture


class PlacedItem(NamedTuple):
    plan: MediaPlan
    placements: Sequence[Placement]


class Layout:
    """A family's sizes, prompt tokens and positions. The defaults describe a model that takes text only."""

    decoder: DecoderConfig

    placeholders: ClassVar[Mapping[str, str]] = {}
    """For each modality that the model takes, the text that marks an item's place in a prompt."""
    media_tokens: ClassVar[tuple[str, ...]] = ()
    """The tokens whose embeddings are replaced by encoder output."""
    markers: ClassVar[tuple[str, ...]] = ()
    """Other tokens that frame media. Typed in a message, these and the two kinds above are ordinary text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    def options(self, given: Mapping[str, Any]) -> Any:
        """The checkpoint's processor settings with `mm_processor_kwargs` laid over them, checked."""
        raise NotImplementedError

    def plan_image(self, probe: ImageProbe, options: Any) -> MediaPlan:
        raise NotImplementedError

    def expand(self, plan: Any) -> str:
        """The text that replaces an item's placeholder. It holds `plan.tokens` media tokens."""
        raise NotImplementedError

    def image_units(self, picture: Picture, plan: Any) -> list[Unit]:
        """Resizes an upright RGB picture and cuts it up, in the order of its tokens."""
        raise NotImplementedError

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        """For a prompt of `length` tokens, on as many axes as the decoder's rotary reads."""
        return Positions.consecutive(length)
