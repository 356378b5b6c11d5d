"""Reads an EAGLE3 head's config, plain or in the format of the speculators library, and holds it against its model."""

from mirada.checkpoint.config import Config
from mirada.core.checks import show
from mirada.core.errors import CheckpointError
from mirada.families.parts.text.llama import read_llama
from mirada.families.parts.text.mrope import interleaved, on_three_axes, sectioned
from mirada.families.parts.text.rope import rope_section
from mirada.layers.config import DecoderConfig
from mirada.layers.drafts.eagle_config import HeadConfig

_TAPS = "eagle_aux_hidden_state_layer_ids"


def read_head(config: Config, target: DecoderConfig) -> HeadConfig:
    from_speculators = "transformer_layer_config" in config
    own = config.section("eagle_config")
    _check_variant(config, from_speculators)
    layer = _read_layer(config.section("transformer_layer_config") if from_speculators else config)
    _check_size("inputs with a width of", config.count("target_hidden_size", layer.width), target.width)
    _check_size("a vocabulary of", layer.vocabulary, target.vocabulary)
    # A head with one axis can follow a model with three, but not the reverse.
    if layer.position_axes > target.position_axes:
        _check_size("positions with this many axes:", layer.position_axes, target.position_axes)
    return HeadConfig(
        layer=layer,
        vocabulary=config.count("draft_vocab_size", layer.vocabulary),
        taps=_taps(config, len(target.layers)),
        target_width=target.width,
        norm_before_fc=own.flag("norm_before_fc", config.flag("norm_before_fc", False)),
        norm_each_tap=own.flag("fc_norm", config.flag("fc_norm", False)),
        norm_before_residual=config.flag("norm_before_residual", from_speculators),
        norm_output=own.flag("norm_output", config.flag("norm_output", False)),
    )


def _check_variant(config: Config, from_speculators: bool) -> None:
    kind = config.get("speculators_model_type" if from_speculators else "architectures")
    named_eagle3 = "eagle3" in str(kind).lower()
    # Many plain heads call themselves Llama, and only their smaller vocabulary tells them apart.
    if not named_eagle3 and (from_speculators or "draft_vocab_size" not in config):
        raise CheckpointError(f"the draft model is {show(kind)}, not an EAGLE3 head")
    own = config.section("eagle_config")
    for section in (config, own):
        section.require(not section.get("parallel_drafting"), "parallel_drafting", "false, as it is not supported")
    own.require(own.flag("use_aux_hidden_state", True), "use_aux_hidden_state", "true")


def _read_layer(text: Config) -> DecoderConfig:
    text.require(text.count("num_hidden_layers", 1) == 1, "num_hidden_layers", "1 in a head")
    layer = read_llama(text)
    rope = rope_section(text)
    if "mrope_section" not in rope:
        return layer
    order = interleaved if rope.flag("mrope_interleaved", False) else sectioned
    return on_three_axes(layer, text, order, default=[])


def _check_size(what: str, of_head: int, of_model: int) -> None:
    if of_head != of_model:
        raise CheckpointError(f"the head has {what} {of_head}, but the model's is {of_model}")


def _taps(config: Config, layers: int) -> tuple[int, ...]:
    """At the top of a config, ids name the layers whose inputs are read. In `eagle_config`, those whose outputs are."""
    outputs = config.section("eagle_config").integers(_TAPS, [])
    inputs = config.integers(_TAPS, []) or [layer + 1 for layer in outputs]
    # They are sorted, since the decoder hands them out in the order of its layers.
    taps = tuple(sorted(inputs)) or (2, layers // 2, layers - 3)
    if min(taps) < 0 or max(taps) > layers:
        raise CheckpointError(f"the head reads the inputs of layers {list(taps)}, but the model has {layers} layers")
    return taps
