from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.qwen2.config import read_decoder


class Qwen2Layout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_decoder(checkpoint.config)
