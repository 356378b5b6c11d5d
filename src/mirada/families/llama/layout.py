from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.llama.config import read_decoder


class LlamaLayout(Layout):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.decoder = read_decoder(checkpoint.config)
