"""Qwen3.5 in GGUF, dense or with experts, with its draft head."""

import numpy as np

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable, transposed_order
from mirada.families.parts.gguf import towers
from mirada.families.parts.gguf.decoder import LAYER_NAMES, decoder_config, experts_config, name_decoder
from mirada.families.parts.gguf.qwen import QwenConversion
from mirada.families.qwen3_5.config import MTP

_DRAFT = f"{MTP.prefixes[0]}."
_DRAFT_NAMES = {
    "nextn.eh_proj": MTP.projection,
    "nextn.enorm": MTP.embedding_norm,
    "nextn.hnorm": MTP.state_norm,
    "nextn.shared_head_norm": MTP.final_norm,
}
_LAYER_NAMES = LAYER_NAMES | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
}


class Qwen35Conversion(QwenConversion):
    model_types = ("qwen3_5", "qwen3_5_moe", "qwen3_5_text", "qwen3_5_moe_text")
    projector_types = ("qwen3vl_merger",)
    image_token = towers.QWEN_IMAGE

    def fits(self, projector: GgufFile) -> bool:
        return not towers.deepstack_layers(projector)

    def text_config(self) -> JsonObject:
        sizes = self.sizes
        name, model_type = self._names()
        config = decoder_config(self.model, f"{name}ForCausalLM", f"{model_type}_text")
        if self.has_experts:
            config |= experts_config(self.model)
            config["shared_expert_intermediate_size"] = sizes.count("expert_shared_feed_forward_length")
        # The draft head is stored as further layers.
        draft_layers = sizes.integers("nextn_predict_layers", [0])[0]
        layers = min(config["num_hidden_layers"] - draft_layers, len(self.model.tensors))
        is_recurrent = [f"blk.{index}.ssm_out.weight" in self.model.tensors for index in range(layers)]
        config["rope_parameters"]["partial_rotary_factor"] = sizes.count("rope.dimension_count") / config["head_dim"]
        value_heads = sizes.count("ssm.time_step_rank")
        return config | {
            "num_hidden_layers": layers,
            "layer_types": ["linear_attention" if recurrent else "full_attention" for recurrent in is_recurrent],
            "linear_num_key_heads": sizes.count("ssm.group_count"),
            "linear_num_value_heads": value_heads,
            "linear_key_head_dim": sizes.count("ssm.state_size"),
            "linear_value_head_dim": sizes.count("ssm.inner_size") // value_heads,
            "linear_conv_kernel_dim": sizes.count("ssm.conv_kernel"),
        }

    def config(self, projector: GgufFile) -> JsonObject:
        return self.with_tower(*self._names(), towers.qwen3_tower_config(projector))

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        return towers.qwen3_processors(projector)

    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        config = self.text_config()
        body = "model.language_model" if sees else "model"
        layers = config["num_hidden_layers"]
        self._split_joined(table, config)
        table.rename(_DRAFT_NAMES, _DRAFT, f"blk.{layers}.")
        name_decoder(table, config, body, _LAYER_NAMES)
        draft_layer = f"{body}.layers.{layers}."
        for name in [name for name in table.sources if name.startswith(draft_layer)]:
            table.sources[name.replace(draft_layer, f"{_DRAFT}{MTP.layer}.")] = table.sources.pop(name)

        _restore_delta_net(table, config)
        for name in table.ending_in("norm.weight", "norm_embedding.weight", "norm_hidden.weight"):
            if not name.endswith("linear_attn.norm.weight"):
                table.restore(name, lambda gains: gains - 1)
        for name in table.ending_in("shared_expert_gate.weight"):
            table.restore(name, shape=(1, config["hidden_size"]))

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        towers.name_qwen3_tower(table, projector, ())

    def _names(self) -> tuple[str, str]:
        return ("Qwen3_5Moe", "qwen3_5_moe") if self.has_experts else ("Qwen3_5", "qwen3_5")

    def _split_joined(self, table: SourceTable, config: JsonObject) -> None:
        """The converter may join projections that have the same input."""
        heads = config["linear_num_value_heads"]
        values = heads * config["linear_value_head_dim"]
        channels = 2 * config["linear_num_key_heads"] * config["linear_key_head_dim"] + values
        queries = 2 * config["num_attention_heads"] * config["head_dim"]  # Each head has its gate beside it.
        keys = config["num_key_value_heads"] * config["head_dim"]
        for name in table.stored_with(".attn_output.weight"):
            layer = name.removesuffix("attn_output.weight")
            table.split("attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": keys}, within=layer)
        table.split("attn_qkv_gate", {"attn_qkv": channels, "attn_gate": values})
        table.split("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads})


def _restore_delta_net(table: SourceTable, config: JsonObject) -> None:
    """The original keeps together the value heads of one key head. In the file, the key heads take turns."""
    key_heads = config["linear_num_key_heads"]
    each = config["linear_num_value_heads"] // key_heads
    if each > 1:
        values = transposed_order(key_heads, each, config["linear_value_head_dim"])
        first_value = 2 * key_heads * config["linear_key_head_dim"]
        channels = np.concatenate([np.arange(first_value), first_value + values])
        table.reorder(("in_proj_qkv.weight", "conv1d.weight"), channels)
        table.reorder(("in_proj_z.weight",), values)
        table.reorder(("out_proj.weight",), values, axis=1)
        table.reorder(("in_proj_a.weight", "in_proj_b.weight", "A_log", "dt_bias"), transposed_order(key_heads, each))
    for name in table.ending_in("conv1d.weight"):
        table.restore(name, shape=(table.sources[name].shape[0], 1, config["linear_conv_kernel_dim"]))
    for name in table.ending_in("A_log"):
        table.restore(name, lambda decays: np.log(-decays))
