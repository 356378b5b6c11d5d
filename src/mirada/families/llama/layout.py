from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.text.llama import read_llama


class LlamaLayout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_llama(checkpoint.config)
