"""Gemma 3 in GGUF."""

import dataclasses

import numpy as np

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import Conversion, JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.gemma3.layout import IMAGE, START
from mirada.families.parts.gguf.decoder import name_decoder
from mirada.families.parts.gguf.gemma import GEMMA_LAYER_NAMES, STATED_KEYS, gemma_config
from mirada.families.parts.gguf.towers import name_siglip, normalisation, siglip_config

_LAYERS_OF_27B = 62
_PROJECTOR = "model.multi_modal_projector."


class Gemma3Conversion(Conversion):
    model_types = ("gemma3", "gemma3_text")
    projector_types = ("gemma3",)
    image_token = START
    end_tokens = ("<eos>", "<end_of_turn>")
    stated_keys = STATED_KEYS

    def added_tokens(self) -> list[str]:
        """Many files end just before this one, since llama.cpp has no use for it."""
        return [IMAGE] if START in self.token_ids and IMAGE not in self.token_ids else []

    def text_config(self) -> JsonObject:
        config = gemma_config(self.model, "Gemma3ForCausalLM", "gemma3_text")
        config["vocab_size"] = max(config["vocab_size"], self.token_ids.get(IMAGE, 0) + 1)
        # No file states it, and only the 27B has another than its heads' size.
        is_largest = config["num_hidden_layers"] == _LAYERS_OF_27B
        scalar = config["hidden_size"] // config["num_attention_heads"] if is_largest else config["head_dim"]
        pattern = 6 if "sliding_window" in config else 1
        return config | {"query_pre_attn_scalar": scalar, "sliding_window_pattern": pattern}

    def config(self, projector: GgufFile) -> JsonObject:
        text = self.text_config()
        vision = siglip_config(projector)
        pooled = projector.metadata.count("clip.vision.projector.scale_factor", 4)
        return {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "model_type": "gemma3",
            "text_config": text,
            "vision_config": vision,
            "mm_tokens_per_image": (vision["image_size"] // vision["patch_size"] // pooled) ** 2,
            "tie_word_embeddings": text["tie_word_embeddings"],
        }

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        return {"preprocessor_config.json": normalisation(projector)}

    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        config = self.text_config()
        name_decoder(table, config, "model.language_model" if sees else "model", GEMMA_LAYER_NAMES)
        for name in table.ending_in("norm.weight"):
            table.restore(name, lambda gains: gains - 1)
        # A token without a row gets that of the padding, which is never an answer either.
        rows = np.arange(config["vocab_size"])
        for name in table.ending_in("embed_tokens.weight", "lm_head.weight"):
            source = table.sources[name]
            if source.height < len(rows):
                padded = np.where(rows < source.height, rows, 0)
                table.sources[name] = dataclasses.replace(source, shape=(len(rows), *source.shape[1:]), rows=padded)

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        name_siglip(table, projector, "model.vision_tower.")
        names = {"mm.input_projection.weight": "mm_input_projection_weight", "mm.soft_emb_norm": "mm_soft_emb_norm"}
        table.rename(names, _PROJECTOR)
        table.restore(f"{_PROJECTOR}mm_soft_emb_norm.weight", lambda gains: gains - 1)
