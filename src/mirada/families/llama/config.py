"""Reads a Llama config. Most other families' decoders are read as changes to this."""

from mirada.checkpoint.config import Config
from mirada.families.limits import MOST_CHANNELS, MOST_LAYERS, bounded
from mirada.families.llama.rope import read_rotary, rope_section
from mirada.layers.config import ACTIVATIONS, DecoderConfig, MlpConfig

DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "hidden_act": "silu",
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "attention_bias": False,
    "mlp_bias": False,
}


def read_decoder(config: Config) -> DecoderConfig:
    config = config.over(DEFAULTS)
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_dim = config.count("num_key_value_heads", heads), config.get("head_dim", width // heads)
    fits = "head_dim" in config or 0 < head_dim <= MOST_CHANNELS
    config.require(fits, "hidden_size", f"from 1 to {MOST_CHANNELS} times num_attention_heads, {heads}")
    head_dim = bounded(config, "head_dim", MOST_CHANNELS, head_dim)
    config.require(heads % kv_heads == 0, "num_key_value_heads", f"a divisor of the {heads} attention heads")
    config.require(head_dim % 2 == 0, "head_dim", "even")
    for section in (config, rope_section(config)):
        section.require(section.get("partial_rotary_factor", 1) == 1, "partial_rotary_factor", "1 in this family")
    rotary, context = read_rotary(config, head_dim)
    return DecoderConfig(
        vocabulary=config.count("vocab_size"),
        context=context,
        layers=bounded(config, "num_hidden_layers", MOST_LAYERS),
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        qkv_bias=config.flag("attention_bias"),
        output_bias=config.flag("attention_bias"),
        mlp=MlpConfig(
            hidden=config.count("intermediate_size"),
            activation=config.choice("hidden_act", ACTIVATIONS),
            bias=config.flag("mlp_bias"),
        ),
        eps=config.positive("rms_norm_eps"),
        rotary=rotary,
        tied=config.flag("tie_word_embeddings"),
    )
