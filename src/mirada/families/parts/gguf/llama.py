"""Llama's decoder in GGUF, which is SmolVLM's too."""

import math
from typing import ClassVar

import numpy as np

from mirada.checkpoint.formats.gguf.conversion import Conversion, JsonObject
from mirada.checkpoint.formats.gguf.sources import SourceTable, transposed_order
from mirada.families.parts.gguf.decoder import CHATML_ENDS, decoder_config, name_decoder

ROPE_FACTORS = "rope_freqs.weight"
_LLAMA3_ROPE = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}


class LlamaConversion(Conversion):
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    end_tokens = (*CHATML_ENDS, "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<end_of_utterance>")

    def text_config(self) -> JsonObject:
        self.sizes.require(not self.has_experts, "expert_count", "0 in this family")
        config = decoder_config(self.model, "LlamaForCausalLM", "llama")
        turned = self.sizes.count("rope.dimension_count", config["head_dim"])
        self.sizes.require(turned == config["head_dim"], "rope.dimension_count", "that of a whole head")
        config["mlp_bias"] = "blk.0.ffn_down.bias" in self.model.tensors
        if ROPE_FACTORS in self.model.tensors:
            rope = self._llama3_rope(config.pop("rope_parameters")["rope_theta"], config["head_dim"])
            if rope:
                config["rope_parameters"] = rope
        return config

    def lacking(self) -> str | None:
        return None if "rope_parameters" in self.text_config() else "how its rotary is scaled"

    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        config = self.text_config()
        table.stored.pop(ROPE_FACTORS, None)
        name_decoder(table, config, "model.text_model" if sees else "model")
        # llama.cpp turns neighbouring channels together, where the original pairs a head's two halves.
        size = config["head_dim"]
        within_head = transposed_order(2, size // 2)
        for projection, heads in (("q_proj", "num_attention_heads"), ("k_proj", "num_key_value_heads")):
            names = (f"self_attn.{projection}.weight", f"self_attn.{projection}.bias")
            table.reorder(names, np.add.outer(np.arange(config[heads]) * size, within_head).ravel())

    def _llama3_rope(self, theta: float, head_dim: int) -> JsonObject | None:
        """The file has only a divisor for each frequency. None unless the published band of blending gives these."""
        stored = self.model.floats(ROPE_FACTORS)
        factor = float(stored.max())
        if 2 * len(stored) != head_dim or not factor >= 1:
            return None
        low, high, context = _LLAMA3_ROPE.values()
        turns = context * theta ** -(np.arange(0, head_dim, 2) / head_dim) / (2 * math.pi)
        kept = np.clip((turns - low) / (high - low), 0, 1)
        if not np.allclose(stored * (kept + (1 - kept) / factor), 1, atol=1e-4):
            return None
        return {"rope_type": "llama3", "rope_theta": theta, "factor": factor, **_LLAMA3_ROPE}
