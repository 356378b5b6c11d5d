"""Gemma 4 in GGUF, in all its sizes."""

import math

import numpy as np

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import Conversion, JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.projector import projector_type
from mirada.checkpoint.formats.gguf.sources import SourceTable, transposed_order
from mirada.families.gemma4.layout import AUDIO, IMAGE, VIDEO
from mirada.families.parts.gemma.config import FULL
from mirada.families.parts.gguf.decoder import of_layer
from mirada.families.parts.gguf.gemma import STATED_KEYS, gemma_config, layer_types, name_with_per_layer_embeddings
from mirada.families.parts.gguf.towers import normalisation

_WITH_TOWERS = "gemma4v"
_UNIFIED = "gemma4uv"
_ROPE_FACTORS = "rope_freqs.weight"

_OWN_LAYER_NAMES = {
    "layer_output_scale.weight": "layer_scalar",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
}
_EMBEDDER_NAMES = {
    "mm.input_projection": "embed_vision.embedding_projection",
    "mm.a.input_projection": "embed_audio.embedding_projection",
}
_PICTURE_NAMES = {
    "v.patch_embd": "patch_embedder.input_proj",
    "v.position_embd.weight": "patch_embedder.position_embedding_table",
    "v.std_bias": "std_bias",
    "v.std_scale": "std_scale",
}
_PICTURE_NORMS = {
    "ln1": "input_layernorm",
    "attn_post_norm": "post_attention_layernorm",
    "ln2": "pre_feedforward_layernorm",
    "ffn_post_norm": "post_feedforward_layernorm",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
}
_QKV = {f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"}
_PICTURE_LINEARS = _QKV | {
    "attn_out": "self_attn.o_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
_RAW_PICTURE_NAMES = {
    "v.patch_norm.1": "patch_ln1",
    "v.patch_embd": "patch_dense",
    "v.patch_norm.2": "patch_ln2",
    "v.position_embd.weight": "pos_embedding",
    "v.patch_norm.3": "pos_norm",
}
_SOUND_NAMES = {
    "a.conv1d.{}": "subsample_conv_projection.layer{}.conv",
    "a.conv1d.{}.norm": "subsample_conv_projection.layer{}.norm",
    "a.input_projection": "subsample_conv_projection.input_proj_linear",
    "a.pre_encode.out": "output_proj",
}
_SOUND_LAYER_NAMES = {
    "ffn_norm": "feed_forward1.pre_layer_norm",
    "ffn_post_norm": "feed_forward1.post_layer_norm",
    "ffn_norm_1": "feed_forward2.pre_layer_norm",
    "ffn_post_norm_1": "feed_forward2.post_layer_norm",
    "attn_pre_norm": "norm_pre_attn",
    "attn_post_norm": "norm_post_attn",
    "attn_k_rel": "self_attn.relative_k_proj",
    "per_dim_scale.weight": "self_attn.per_dim_scale",
    "conv_norm": "lconv1d.pre_layer_norm",
    "conv_dw": "lconv1d.depthwise_conv1d",
    "norm_conv": "lconv1d.conv_norm",
    "ln2": "norm_out",
}
_SOUND_LINEARS = _QKV | {
    "attn_out": "self_attn.post",
    "ffn_up": "feed_forward1.ffw_layer_1",
    "ffn_down": "feed_forward1.ffw_layer_2",
    "ffn_up_1": "feed_forward2.ffw_layer_1",
    "ffn_down_1": "feed_forward2.ffw_layer_2",
    "conv_pw1": "lconv1d.linear_start",
    "conv_pw2": "lconv1d.linear_end",
}


class Gemma4Conversion(Conversion):
    model_types = ("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text")
    projector_types = (_WITH_TOWERS, _UNIFIED)
    image_token = IMAGE
    end_tokens = ("<eos>", "<turn|>", "<|tool_response>")
    stated_keys = STATED_KEYS

    def text_config(self) -> JsonObject:
        sizes = self.sizes
        tensors = self.model.tensors
        config = gemma_config(self.model, "Gemma4ForCausalLM", "gemma4_text")
        kinds = layer_types(sizes)
        full = kinds.index(FULL)
        # The file stills the slower pairs of channels by dividing their frequencies by a huge number.
        turning = float(np.mean(self.model.floats(_ROPE_FACTORS) == 1))
        config["rope_parameters"][FULL] |= {"rope_type": "proportional", "partial_rotary_factor": turning}
        per_layer_width = sizes.get("embedding_length_per_layer_input", 0)
        config |= {
            "layer_types": kinds,
            "global_head_dim": config["head_dim"],
            "head_dim": sizes.count("attention.key_length_swa"),
            "num_global_key_value_heads": of_layer(sizes, "attention.head_count_kv", full),
            "attention_k_eq_v": not any(f"blk.{full}.attn_{part}.weight" in tensors for part in ("v", "qkv")),
            "num_kv_shared_layers": sizes.get("attention.shared_kv_layers", 0),
            "use_double_wide_mlp": len(set(sizes.integers("feed_forward_length"))) > 1,
            "hidden_size_per_layer_input": per_layer_width,
            # No file states it. Of the published sizes, only those with per-layer embeddings see images causally.
            "use_bidirectional_attention": None if per_layer_width else "vision",
            "pad_token_id": self.model.metadata.get("tokenizer.ggml.padding_token_id", 0),
        }
        if per_layer_width:
            config["vocab_size_per_layer_input"] = self.model.shape("per_layer_token_embd.weight")[0]
        if self.has_experts:
            config |= {
                "enable_moe_block": True,
                "num_experts": sizes.count("expert_count"),
                "top_k_experts": sizes.count("expert_used_count"),
                "moe_intermediate_size": sizes.count("expert_feed_forward_length"),
            }
        return config

    def config(self, projector: GgufFile) -> JsonObject:
        text = self.text_config()
        has_towers = projector_type(projector) == _WITH_TOWERS
        media = {"image_token_id": IMAGE, "video_token_id": VIDEO, "audio_token_id": AUDIO}
        config = {
            "architectures": [f"Gemma4{'' if has_towers else 'Unified'}ForConditionalGeneration"],
            "model_type": "gemma4" if has_towers else "gemma4_unified",
            "text_config": text,
            "vision_config": _picture_tower_config(projector) if has_towers else _raw_picture_config(projector),
            "tie_word_embeddings": text["tie_word_embeddings"],
            **{key: self.token_ids.get(token) for key, token in media.items()},
        }
        if projector.metadata.flag("clip.has_audio_encoder", False):
            samples = projector.metadata.count("clip.audio.embedding_length")
            config["audio_config"] = _sound_tower_config(projector) if has_towers else {"audio_embed_dim": samples}
        return config

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        pixels = normalisation(projector) | {"patch_size": projector.metadata.count("clip.vision.patch_size")}
        return {"processor_config.json": {"image_processor": pixels, "video_processor": pixels}}

    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        config = self.text_config()
        body = "model.language_model" if sees else "model"
        table.take(_ROPE_FACTORS)
        queries = config["num_attention_heads"] * config["global_head_dim"]
        keys = config["num_global_key_value_heads"] * config["global_head_dim"]
        for index in [index for index, kind in enumerate(config["layer_types"]) if kind == FULL]:
            table.split("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys}, within=f"blk.{index}.")
        name_with_per_layer_embeddings(table, config, body, _OWN_LAYER_NAMES)

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        table.rename(_EMBEDDER_NAMES, "model.")
        if projector_type(projector) == _UNIFIED:
            _name_raw_pictures(table, projector)
            return
        _name_picture_tower(table, projector)
        _name_sound_tower(table)
        for name in table.ending_in("put_min", "put_max"):
            table.restore(name, shape=())


def _picture_tower_config(projector: GgufFile) -> JsonObject:
    vision = projector.section("clip.vision")
    width = vision.count("embedding_length")
    heads = vision.count("attention.head_count")
    return {
        "hidden_size": width,
        "intermediate_size": vision.count("feed_forward_length"),
        "num_hidden_layers": vision.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "head_dim": width // heads,
        "patch_size": vision.count("patch_size"),
        "position_embedding_size": projector.shape("v.position_embd.weight", axes=3)[1],
        "use_clipped_linears": "v.blk.0.attn_q.input_min" in projector.tensors,
        "standardize": "v.std_bias" in projector.tensors,
    }


def _raw_picture_config(projector: GgufFile) -> JsonObject:
    _, positions, width = projector.shape("v.position_embd.weight", axes=3)
    patch = projector.metadata.count("clip.vision.patch_size")
    return {"mm_embed_dim": width, "output_proj_dims": width, "mm_posemb_size": positions, "patch_size": patch}


def _sound_tower_config(projector: GgufFile) -> JsonObject:
    audio = projector.section("clip.audio")
    return {
        "hidden_size": audio.count("embedding_length"),
        "num_hidden_layers": audio.count("block_count"),
        "num_attention_heads": audio.count("attention.head_count"),
        "subsampling_conv_channels": [projector.shape(f"a.conv1d.{index}.weight")[0] for index in (0, 1)],
        "conv_kernel_size": projector.shape("a.blk.0.conv_dw.weight")[-1],
        "output_proj_dims": projector.shape("a.pre_encode.out.weight")[0],
        "use_clipped_linears": "a.blk.0.attn_q.input_min" in projector.tensors,
    }


def _with_bounds(linears: dict[str, str]) -> dict[str, str]:
    """A tower's linear map has its weight one level down, beside the bounds that it clamps to."""
    return linears | {f"{old}.weight": f"{new}.linear.weight" for old, new in linears.items()}


def _name_picture_tower(table: SourceTable, projector: GgufFile) -> None:
    under = "model.vision_tower."
    table.rename(_PICTURE_NAMES, under)
    table.rename_layers(_PICTURE_NORMS | _with_bounds(_PICTURE_LINEARS), f"{under}encoder.layers.", "v.blk.")
    # The file has a convolution, where the original has a matrix that takes a patch pixel by pixel.
    width, *patch = projector.shape("v.patch_embd.weight", axes=4)
    name = f"{under}patch_embedder.input_proj.weight"
    table.restore(name, lambda kernels: kernels.transpose(0, 2, 3, 1), (width, math.prod(patch)))


def _name_raw_pictures(table: SourceTable, projector: GgufFile) -> None:
    under = "model.vision_embedder."
    table.rename(_RAW_PICTURE_NAMES, under)
    _, positions, width = projector.shape("v.position_embd.weight", axes=3)
    table.restore(f"{under}pos_embedding", lambda tables: tables.swapaxes(0, 1), (positions, 2, width))
    # The file takes a patch colour by colour, and the original pixel by pixel.
    order = transposed_order(projector.shape("v.patch_embd.weight")[-1] // 3, 3)
    table.reorder(("patch_ln1.weight", "patch_ln1.bias"), order)
    table.reorder(("patch_dense.weight",), order, axis=1)


def _name_sound_tower(table: SourceTable) -> None:
    under = "model.audio_tower."
    table.rename(_SOUND_NAMES, under)
    table.rename_layers(_SOUND_LAYER_NAMES | _with_bounds(_SOUND_LINEARS), f"{under}layers.", "a.blk.")
    for name in table.ending_in("depthwise_conv1d.weight"):
        channels, *_, taps = table.sources[name].shape
        table.restore(name, shape=(channels, 1, taps))
    for name in table.ending_in("per_dim_scale"):
        table.restore(name, lambda gains: gains + np.log(-np.expm1(-gains)))  # This undoes a softplus.
