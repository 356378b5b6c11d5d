from mirada.checkpoint.files import Checkpoint
from mirada.families.parts.vision.qwen3_layout import Qwen3VisionLayout
from mirada.families.parts.vision.qwen_config import DeepStackConfig
from mirada.families.qwen3_vl.config import read_decoder


class Qwen3VlLayout(Qwen3VisionLayout):
    def __init__(self, checkpoint: Checkpoint, experts: bool = False) -> None:
        deepstack = DeepStackConfig.read(checkpoint.config.section("vision_config"))
        super().__init__(checkpoint, read_decoder(checkpoint.config, experts), deepstack)


def load_moe_layout(checkpoint: Checkpoint) -> Qwen3VlLayout:
    return Qwen3VlLayout(checkpoint, experts=True)
