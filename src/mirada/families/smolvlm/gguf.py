"""SmolVLM in GGUF. Only its vocabulary and its mmproj tell it from a Llama."""

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.parts.gguf.llama import LlamaConversion
from mirada.families.parts.gguf.towers import name_siglip, normalisation, siglip_config
from mirada.families.smolvlm.layout import FENCE


class SmolVlmConversion(LlamaConversion):
    model_types = ("llama", "mistral", "idefics3", "smolvlm")
    projector_types = ("idefics3",)
    image_token = FENCE

    @property
    def needs_projector(self) -> bool:
        return FENCE in self.token_ids

    def config(self, projector: GgufFile) -> JsonObject:
        text = self.text_config()
        # SmolVLM2 has the same tensors, but another prompt for videos.
        names = (self.model.name, str(self.model.metadata.get("general.name")))
        is_second = any("smolvlm2" in name.lower() for name in names)
        return {
            "architectures": [f"{'SmolVLM' if is_second else 'Idefics3'}ForConditionalGeneration"],
            "model_type": "smolvlm" if is_second else "idefics3",
            "text_config": text,
            "vision_config": siglip_config(projector),
            "scale_factor": projector.metadata.count("clip.vision.projector.scale_factor"),
            "tie_word_embeddings": text["tie_word_embeddings"],
        }

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        vision = projector.section("clip.vision")
        edge = vision.count("preproc_image_size", 4 * vision.count("image_size"))
        return {"preprocessor_config.json": normalisation(projector) | {"size": {"longest_edge": edge}}}

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        name_siglip(table, projector, "model.vision_model.")
        table.rename({"mm.model.fc": "model.connector.modality_projection.proj"})
