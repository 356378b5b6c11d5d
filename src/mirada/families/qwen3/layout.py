from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.text.qwen import read_qwen3, read_qwen3_moe


class Qwen3Layout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_qwen3(checkpoint.config)


class Qwen3MoeLayout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_qwen3_moe(checkpoint.config)
