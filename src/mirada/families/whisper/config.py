"""Reads Whisper's config: a tower for sound, and a decoder that attends to it from the side."""

from mirada.checkpoint.config import Config
from mirada.families.limits import MOST_SAMPLE_RATE, MOST_WINDOW, bounded
from mirada.layers.config import ACTIVATIONS, DecoderConfig, MlpConfig, RotaryConfig, TowerConfig

EPS = 1e-5


def read_decoder(config: Config) -> DecoderConfig:
    width, heads = _width_and_heads(config, "decoder")
    return DecoderConfig(
        vocabulary=config.count("vocab_size", 51865),
        context=config.count("max_target_positions", 448),
        layers=config.count("decoder_layers", 4),
        width=width,
        heads=heads,
        kv_heads=heads,
        head_dim=width // heads,
        qkv_bias=True,
        output_bias=True,
        mlp=_mlp(config, "decoder"),
        eps=EPS,
        rotary=RotaryConfig(frequencies=(), axes=()),
        tied=config.flag("tie_word_embeddings", True),
    )


def read_tower(config: Config) -> TowerConfig:
    width, heads = _width_and_heads(config, "encoder")
    return TowerConfig(
        layers=config.count("encoder_layers", 4),
        width=width,
        heads=heads,
        mlp=_mlp(config, "encoder"),
        mlp_prefix=None,
        eps=EPS,
        norms=("self_attn_layer_norm", "final_layer_norm"),
        qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        output="self_attn.out_proj",
        unbiased=("self_attn.k_proj",),
    )


def read_spectrum(extractor: Config, bands: int) -> tuple[int, int, int]:
    """The rate of its samples, and in samples the length of a frame and the hop to the next."""
    alike = extractor.count("feature_size", bands) == bands
    extractor.require(alike, "feature_size", f"the model's num_mel_bins, {bands}")
    for key in ("dither", "padding_value"):
        extractor.require(not extractor.number(key, 0), key, "0")
    extractor.require(extractor.get("padding_side", "right") == "right", "padding_side", "right")
    rate = bounded(extractor, "sampling_rate", MOST_SAMPLE_RATE, 16_000)
    return rate, bounded(extractor, "n_fft", MOST_WINDOW, 400), bounded(extractor, "hop_length", MOST_WINDOW, 160)


def _width_and_heads(config: Config, part: str) -> tuple[int, int]:
    width, heads = config.count("d_model", 384), config.count(f"{part}_attention_heads", 6)
    config.require(width % heads == 0, f"{part}_attention_heads", f"a divisor of the width, {width}")
    return width, heads


def _mlp(config: Config, part: str) -> MlpConfig:
    activation = config.choice("activation_function", ACTIVATIONS, "gelu")
    hidden = config.count(f"{part}_ffn_dim", 1536)
    return MlpConfig(hidden=hidden, activation=activation, bias=True, up="fc1", down="fc2", gate=None)
