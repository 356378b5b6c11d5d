"""GLM-4.1V, 4.5V and 4.6V, dense or with experts."""

from mirada.checkpoint.files import Checkpoint
from mirada.families.glm4v.config import VISION_DEFAULTS, read_dense_decoder, read_moe_decoder, read_vision
from mirada.families.parts.glm.layout import GlmVisionLayout
from mirada.families.parts.text.mrope import text_section
from mirada.families.parts.vision.pixels import image_processor
from mirada.output.replies import ReplyFormat
from mirada.output.replies.tagged_calls import TaggedCalls
from mirada.output.replies.tags import GLM_TAGS


class Glm4vLayout(GlmVisionLayout):
    shown_tokens = ("<|begin_of_box|>", "<|end_of_box|>")
    replies = ReplyFormat(TaggedCalls(GLM_TAGS), thinks_unasked=True, answer=("<answer>", "</answer>"))

    def __init__(self, checkpoint: Checkpoint, experts: bool = False) -> None:
        text = text_section(checkpoint.config)
        decoder = read_moe_decoder(text) if experts else read_dense_decoder(text)
        vision = checkpoint.config.section("vision_config").over(VISION_DEFAULTS)
        tower = read_vision(vision, image_processor(checkpoint))
        super().__init__(checkpoint, decoder, tower, vision.count("intermediate_size"))
        self.has_draft_layer = bool(text.get("num_nextn_predict_layers"))
        self.table_size = (vision.count("image_size") // tower.patch.size) ** 2


def load_moe_layout(checkpoint: Checkpoint) -> Glm4vLayout:
    return Glm4vLayout(checkpoint, experts=True)
