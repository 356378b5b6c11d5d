from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.qwen3.config import read_decoder, read_moe_decoder


class Qwen3Layout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_decoder(checkpoint.config)


class Qwen3MoeLayout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_moe_decoder(checkpoint.config)
