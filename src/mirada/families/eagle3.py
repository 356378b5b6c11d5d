"""Reads an EAGLE3 head's config, plain or in the format of the speculators library, and holds it against its model."""

from mirada.checkpoint.config import Config
from mirada.core.checks import show
from mirada.core.errors import CheckpointError
from mirada.families.grid import interleaved, sectioned
from mirada.families.llama import config as llama
from mirada.families.llama.rope import rope_section
from mirada.families.qwen2_vl.config import on_three_axes
from mirada.layers.config import DecoderConfig
from mirada.layers.eagle_config import HeadConfig

_TAPS = "eagle_aux_hidden_state_layer_ids"


def read_head(config: Config, target: DecoderConfig) -> HeadConfig:
    wrapped, own = "transformer_layer_config" in config, config.section("eagle_config")
    text = config.section("transformer_layer_config") if wrapped else config
    kind = config.get("speculators_model_type" if wrapped else "architectures")
    if "eagle3" not in str(kind).lower() and (wrapped or "draft_vocab_size" not in config):
        raise CheckpointError(f"the draft model is {show(kind)}, not an EAGLE3 head")
    for section in (config, own):
        section.require(not section.get("parallel_drafting"), "parallel_drafting", "false, as it is not supported")
    own.require(own.flag("use_aux_hidden_state", True), "use_aux_hidden_state", "true")
    text.require(text.count("num_hidden_layers", 1) == 1, "num_hidden_layers", "1 in a head")
    layer, rope = llama.read_decoder(text), rope_section(text)
    if "mrope_section" in rope:
        layer = on_three_axes(layer, text, interleaved if rope.flag("mrope_interleaved", False) else sectioned, [])
    sizes = {
        "inputs with a width of": (config.count("target_hidden_size", layer.width), target.width),
        "a vocabulary of": (layer.vocabulary, target.vocabulary),
        "positions with this many axes:": (max(layer.position_axes, target.position_axes), target.position_axes),
    }
    for what, (heads, models) in sizes.items():
        if heads != models:
            raise CheckpointError(f"the head has {what} {heads}, but the model's is {models}")
    return HeadConfig(
        layer=layer,
        vocabulary=config.count("draft_vocab_size", layer.vocabulary),
        taps=_taps(config, target.layers),
        target_width=target.width,
        norm_before_fc=own.flag("norm_before_fc", config.flag("norm_before_fc", False)),
        norm_each_tap=own.flag("fc_norm", config.flag("fc_norm", False)),
        norm_before_residual=config.flag("norm_before_residual", wrapped),
        norm_output=own.flag("norm_output", config.flag("norm_output", False)),
    )


def _taps(config: Config, layers: int) -> tuple[int, ...]:
    """At the top of a config, ids name the layers whose inputs are read. In `eagle_config`, those whose outputs are."""
    outputs = config.section("eagle_config").integers(_TAPS, [])
    named = sorted(config.integers(_TAPS, []) or [layer + 1 for layer in outputs])  # as the decoder passes them
    taps = tuple(named) or (2, layers // 2, layers - 3)
    if min(taps) < 0 or max(taps) > layers:
        raise CheckpointError(f"the head reads the inputs of layers {list(taps)}, but the model has {layers} layers")
    return taps
