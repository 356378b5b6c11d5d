"""GLM-OCR sees as GLM-4.6V does. It does not think, and tags in its answer are those of the page."""

from mirada.checkpoint.files import Checkpoint
from mirada.families.glm_ocr.config import draft_head, read_decoder, read_vision
from mirada.families.parts.glm.layout import GlmVisionLayout
from mirada.families.parts.text.mrope import text_section
from mirada.families.parts.vision.pixels import image_processor
from mirada.layers.drafts.mtp_config import MtpConfig
from mirada.output.replies import ReplyFormat
from mirada.output.replies.tagged_calls import TaggedCalls
from mirada.output.replies.tags import GLM_TAGS


class GlmOcrLayout(GlmVisionLayout):
    replies = ReplyFormat(TaggedCalls(GLM_TAGS))
    document_prompt = "Text Recognition:"
    mtp: MtpConfig

    def __init__(self, checkpoint: Checkpoint) -> None:
        decoder = read_decoder(text_section(checkpoint.config))
        vision = read_vision(checkpoint.config.section("vision_config"), image_processor(checkpoint))
        super().__init__(checkpoint, decoder, vision, merger_width=3 * decoder.width)
        self.mtp = draft_head(decoder)
