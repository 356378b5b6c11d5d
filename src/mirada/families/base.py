"""What shared code asks of a family before any weights are loaded."""

import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt

from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import RequestError
from mirada.core.media import AudioProbe, ImageProbe, MediaPlan, Placement, Samples, Size, Unit, VideoProbe
from mirada.core.prompt import Positions
from mirada.layers.config import DecoderConfig
from mirada.layers.drafts.mtp_config import MtpConfig
from mirada.media.image.item import Picture
from mirada.output.replies import ReplyFormat

BREAK = str(secrets.randbelow(9 * 10**29) + 10**29)
"""In an item's expansion, it keeps the text on its two sides from merging into one token. No user can type it."""


class PlainPlaceholder(str):
    """One that is none of the model's tokens, and so is ordinary text in a prompt that has no such item."""


class PlacedItem(NamedTuple):
    plan: MediaPlan
    placements: Sequence[Placement]


PrecomputedItem = tuple[MediaPlan, list[Unit]]
"""An item that a user has already processed or encoded."""


@dataclass(frozen=True)
class VideoAsImages:
    """The message that stands for a video where the reference takes none: each frame an image, after a label."""

    label: Callable[[float], str]
    """From the frame's time in seconds."""
    options: Mapping[str, Any]
    """The processor's."""


class Layout:
    """A family's sizes, prompt tokens and positions. The defaults describe a model that takes text only.

    A plan's repr is part of its key in the disk cache. Renaming a plan's class or field loses the stored entries.
    """

    decoder: DecoderConfig

    placeholders: ClassVar[Mapping[str, str]] = {}
    """For each modality that the model takes, the text that marks an item's place in a prompt."""
    wrapped_placeholders: ClassVar[Mapping[str, str]] = {}
    """Another spelling of a placeholder, which is replaced whole."""
    media_tokens: ClassVar[tuple[str, ...]] = ()
    """The tokens whose embeddings are replaced by encoder output."""
    markers: ClassVar[tuple[str, ...]] = ()
    """Other tokens that frame media. Typed in a message, these and all of the above are ordinary text."""
    shown_tokens: ClassVar[tuple[str, ...]] = ()
    """Special tokens that carry meaning in an answer, such as those around a box, and are never skipped."""
    replies: ClassVar[ReplyFormat] = ReplyFormat()
    """How the family writes tool calls and thinking."""
    needs_bos: ClassVar[bool] = False
    """Whether the model answers badly unless a prompt begins with exactly one BOS token."""

    most_items: ClassVar[Mapping[str, int]] = {}
    """For each modality of which the model takes only so many in a prompt."""
    output_parts = 1
    """The encoder's embeddings, and one more for each of its additions."""
    longest_span = 0
    """Where a decoder has `bidirectional_images`: the most tokens of one image or frame, under any options."""
    video_as_images: ClassVar[VideoAsImages | None] = None
    """Only `mirada verify` reads it."""

    document_prompt: ClassVar[str] = "Convert this page to Markdown. Write all of its text, and nothing else."
    """What makes the model write out a whole page, for `mirada convert`."""

    mtp: MtpConfig | None = None
    """The `MtpHead` that the family's checkpoints keep, if they do."""

    sample_rate = 16_000
    """Of the sound that the model hears."""
    cross_attends = False
    """Whether the decoder attends to a prompt's one unit from the side. Its item then takes no tokens."""

    embeds = False
    """Whether it is an `EmbeddingLayout`, which has no `decoder`."""
    speech: ClassVar[str | None] = None
    """`module:Class` of a `Speech`, if the family transcribes."""

    prompt_builder: ClassVar[str | None] = None
    """`module:Class` of a `PromptBuilder`, if the usual one cannot make the model's prompts."""
    tokenizer_files: Checkpoint | None = None
    """Its tokenizer and chat template, if those of the checkpoint are not to be read as they are."""

    why_no_media: str | None = None
    """The checkpoint's. It goes into the refusal of a picture or a sound."""

    default_options: Any = None
    """The checkpoint's processor settings, in a form of the family's own."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        raise NotImplementedError

    @property
    def context_length(self) -> int:
        return self.decoder.context

    @property
    def span_tokens(self) -> int:
        """The most tokens that see each other, and so must be in one step. It is 0 where all attention is causal."""
        return self.longest_span if not self.embeds and self.decoder.bidirectional_images else 0

    @property
    def vocabulary_size(self) -> int:
        return self.decoder.vocabulary

    def override(self, options: Any, given: Mapping[str, Any]) -> Any:
        """`options` with a user's processor options laid over them. An unknown or bad one is a `RequestError`."""
        return options

    def among(self, options: Any, modalities: Sequence[str]) -> Any:
        """`options` for a prompt whose items are of these modalities."""
        return options

    def low_detail(self, options: Any) -> Any:
        """`options` for an image part with OpenAI's `detail: "low"`."""
        return options

    def shrunk(self, plan: Any, share: float) -> Mapping[str, Any]:
        """Processor options that bring an item down to about this share of its planned tokens, or to its least."""
        return {}

    def page_size(self, size: Size) -> Size:
        """The size at which `mirada convert` shows a page that was drawn at `size`."""
        return size

    def template_part(self, modality: str) -> dict[str, str]:
        """The part of a message that makes the chat template write the modality's placeholder."""
        return {"type": modality}

    def plan_image(self, probe: ImageProbe, options: Any) -> MediaPlan:
        raise NotImplementedError

    def plan_video(self, probe: VideoProbe, options: Any) -> MediaPlan:
        """The plan's `timestamps` say which frames are decoded."""
        raise NotImplementedError

    def plan_audio(self, probe: AudioProbe, options: Any) -> MediaPlan:
        """The plan's `sound` says which samples are decoded."""
        raise NotImplementedError

    def wants_sound(self, options: Any) -> bool:
        """Whether a video's probe should describe its sound."""
        return False

    def expand(self, plan: Any) -> str:
        """The text that replaces an item's placeholder. It holds `plan.tokens` media tokens."""
        raise NotImplementedError

    def units(self, pictures: Iterable[Picture], plan: Any) -> Iterable[Unit]:
        """Resizes an image, or a video's frames, all upright RGB, and cuts them up in the order of their tokens."""
        raise NotImplementedError

    def sound_units(self, samples: Samples, plan: Any) -> Iterable[Unit]:
        """From the samples of `plan.sound`. Those of a video's sound follow those of its frames."""
        raise NotImplementedError

    def token_order(self, plan: Any) -> npt.NDArray[np.int64] | None:
        """For each row of an item's units, which of its media tokens it fills; None if they go in order."""
        return None

    def positions(self, length: int, items: Sequence[PlacedItem]) -> Positions:
        """For a prompt of `length` tokens, on as many axes as the decoder's rotary reads."""
        return Positions.consecutive(length)

    def read_precomputed(self, modality: str, given: Mapping[str, Any]) -> list[PrecomputedItem]:
        """The items in a user's dict of processed pixels, features or embeddings."""
        raise RequestError("this model takes no processed pixels or embeddings")
