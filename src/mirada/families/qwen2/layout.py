from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.text.qwen import read_qwen2


class Qwen2Layout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_qwen2(checkpoint.config)
