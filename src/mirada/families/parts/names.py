"""Where a checkpoint keeps its halves. Published checkpoints and their fine-tunes come in each of these spellings."""

DECODER_NAMES = ("model.language_model", "language_model", "model")
TOWER_NAMES = ("model.visual", "visual")
