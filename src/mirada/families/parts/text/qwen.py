"""Reads the configs of Qwen's decoders, on which the families of other makers are built too."""

from mirada.checkpoint.config import Config
from mirada.families.parts.text.llama import read_llama
from mirada.families.parts.text.mrope import on_three_axes, sectioned, text_section
from mirada.layers.config import DecoderConfig, ExpertsConfig

_QWEN2_DEFAULTS = {
    "vocab_size": 151936,
    "intermediate_size": 22016,
    "max_position_embeddings": 32768,
    "max_window_layers": 28,
}
_QWEN3_MOE_DEFAULTS = {
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "moe_intermediate_size": 768,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "norm_topk_prob": False,
}
QWEN2_VL_DEFAULTS = {
    "vocab_size": 152064,
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e6,
    "max_window_layers": 80,
}
QWEN2_VL_SECTIONS = [16, 24, 24]
QWEN3_VL_SECTIONS = [24, 20, 20]


def read_qwen2(config: Config) -> DecoderConfig:
    """Llama with a bias on queries, keys and values, and perhaps a sliding window."""
    config = config.over(_QWEN2_DEFAULTS)
    decoder = read_llama(config)
    window = _read_window(config)
    windowed = _windowed_layers(config, len(decoder.layers), window)
    return decoder.with_attention(qkv_bias=True, output_bias=False).with_attention(windowed, window=window)


def read_qwen2_vl(config: Config) -> DecoderConfig:
    """Qwen2 with positions on three axes. `config` is that of the whole model."""
    text = text_section(config).over(QWEN2_VL_DEFAULTS)
    return on_three_axes(read_qwen2(text), text, sectioned, QWEN2_VL_SECTIONS)


def read_qwen3(config: Config) -> DecoderConfig:
    """Qwen2 without its biases, and with a norm on each head of the queries and keys."""
    return _read_with_qk_norm(config.over({"head_dim": 128}))


def read_qwen3_moe(config: Config) -> DecoderConfig:
    config = config.over(_QWEN3_MOE_DEFAULTS)
    decoder = _read_with_qk_norm(config)
    count = config.count("num_local_experts" if "num_local_experts" in config else "num_experts")
    per_token = config.count("num_experts_per_tok")
    config.require(per_token <= count, "num_experts_per_tok", f"at most the {count} experts")
    step = config.count("decoder_sparse_step", 1)
    dense_layers = config.integers("mlp_only_layers", [])
    sparse_layers = set(range(step - 1, len(decoder.layers), step)).difference(dense_layers)
    experts = ExpertsConfig(
        count=count,
        per_token=per_token,
        hidden=config.count("moe_intermediate_size"),
        activation=decoder.mlp.activation,
        renormalise=config.flag("norm_topk_prob"),
    )
    # Here a window is on every layer, whatever max_window_layers and layer_types say.
    return decoder.with_attention(window=_read_window(config)).with_layers(sparse_layers, feed_forward=experts)


def _read_with_qk_norm(config: Config) -> DecoderConfig:
    bias = config.flag("attention_bias", False)
    return read_qwen2(config).with_attention(qkv_bias=bias, output_bias=bias, qk_norm=True)


def _read_window(config: Config) -> int:
    return config.count("sliding_window", 4096) if config.flag("use_sliding_window", False) else 0


def _windowed_layers(config: Config, layers: int, window: int) -> frozenset[int]:
    kinds = config.get("layer_types")
    if kinds is None:
        if not window:
            return frozenset()
        first = min(config.integers("max_window_layers"), default=0)
        return frozenset(range(first, layers))
    known = ["full_attention", "sliding_attention"] if window else ["full_attention"]
    valid = isinstance(kinds, list) and len(kinds) == layers and all(kind in known for kind in kinds)
    config.require(valid, "layer_types", f"{' or '.join(known)} for each layer")
    return frozenset(index for index, kind in enumerate(kinds) if kind == "sliding_attention")
