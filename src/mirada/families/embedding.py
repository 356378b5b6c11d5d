"""What shared code asks of a family that has no decoder, and makes one vector of a text or of an item."""

from dataclasses import dataclass

from mirada.families.base import Layout


@dataclass(frozen=True)
class TextMarks:
    """The tokenizer's ids, where it has them."""

    end: int | None
    padding: int | None


class EmbeddingLayout(Layout):
    """A prompt is one unit. Its tokens say what it costs, and its output is one row."""

    embeds = True
    dimensions: int
    pads = False
    """Whether every text is padded to the context."""

    def text_ids(self, ids: list[int], marks: TextMarks) -> list[int]:
        """What the encoder reads of a text that fits the context."""
        raise NotImplementedError
