"""The decoders of Qwen2 and Qwen3 in GGUF, which are those of their vision models too."""

from mirada.checkpoint.formats.gguf.conversion import Conversion, JsonObject
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.parts.gguf.decoder import CHATML_ENDS, decoder_config, experts_config, name_decoder


class QwenConversion(Conversion):
    end_tokens = CHATML_ENDS

    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        name_decoder(table, self.text_config(), "model.language_model" if sees else "model")

    def qwen2_config(self) -> JsonObject:
        return decoder_config(self.model, "Qwen2ForCausalLM", "qwen2")

    def qwen3_config(self) -> JsonObject:
        if not self.has_experts:
            return decoder_config(self.model, "Qwen3ForCausalLM", "qwen3")
        config = decoder_config(self.model, "Qwen3MoeForCausalLM", "qwen3_moe") | experts_config(self.model)
        layers = range(min(config["num_hidden_layers"], len(self.model.tensors)))
        return config | {"mlp_only_layers": [n for n in layers if f"blk.{n}.ffn_down.weight" in self.model.tensors]}

    def with_tower(self, name: str, model_type: str, vision: JsonObject) -> JsonObject:
        """The config of the whole model. `name` begins that of its class."""
        text = self.text_config()
        return {
            "architectures": [f"{name}ForConditionalGeneration"],
            "model_type": model_type,
            "text_config": text,
            "vision_config": vision,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }
