"""Qwen3.5 sees as Qwen3-VL does, but its tower adds nothing to the decoder's inner layers."""

from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.text.mrope import interleaved, on_three_axes, text_section
from mirada.families.parts.vision.qwen3_layout import Qwen3VisionLayout
from mirada.families.parts.vision.qwen_config import DeepStackConfig
from mirada.families.qwen3_5.config import MTP, SECTIONS, read_decoder
from mirada.output.replies.format import QWEN3_5_REPLIES


class Qwen35Layout(Qwen3VisionLayout):
    replies = QWEN3_5_REPLIES
    mtp = MTP

    def __init__(self, checkpoint: Checkpoint, experts: bool = False) -> None:
        text = text_section(checkpoint.config)
        decoder = on_three_axes(read_decoder(text, experts), text, interleaved, SECTIONS)
        vision = checkpoint.config.section("vision_config").replace({"deepstack_visual_indexes": []})
        super().__init__(checkpoint, decoder, DeepStackConfig.read(vision))


class Qwen35TextLayout(Layout):
    """A token of text has the same position on all three axes, so one is enough."""

    replies = QWEN3_5_REPLIES
    mtp = MTP

    def __init__(self, checkpoint: Checkpoint, experts: bool = False) -> None:
        self.decoder = read_decoder(text_section(checkpoint.config), experts)


def load_moe_layout(checkpoint: Checkpoint) -> Qwen35Layout:
    return Qwen35Layout(checkpoint, experts=True)


def load_moe_text_layout(checkpoint: Checkpoint) -> Qwen35TextLayout:
    return Qwen35TextLayout(checkpoint, experts=True)
