from mirada.checkpoint.files import Checkpoint
from mirada.families.base import Layout
from mirada.families.parts.text.llama import read_llama

_DEFAULTS = {"intermediate_size": 14336, "num_key_value_heads": 8, "max_position_embeddings": 131_072}
_WINDOW = 4096


class MistralLayout(Layout):
    """Llama without any bias, and with one sliding window for all layers."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        config = checkpoint.config
        config.require("layer_types" not in config, "layer_types", "absent in this family")
        # Here null is not the same as absent: it stands for no window.
        window = 0 if config.values.get("sliding_window", _WINDOW) is None else config.count("sliding_window", _WINDOW)
        unbiased = config.over(_DEFAULTS).replace({"attention_bias": False, "mlp_bias": False})
        self.decoder = read_llama(unbiased).with_attention(window=window)
