"""Qwen3-VL in GGUF, dense or with experts."""

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.parts.gguf import towers
from mirada.families.parts.gguf.qwen import QwenConversion
from mirada.families.parts.vision.qwen_config import DeepStackConfig


class Qwen3VlConversion(QwenConversion):
    model_types = ("qwen3_vl", "qwen3_vl_moe")
    projector_types = ("qwen3vl_merger",)
    image_token = towers.QWEN_IMAGE

    @property
    def needs_projector(self) -> bool:
        return True

    def fits(self, projector: GgufFile) -> bool:
        return len(towers.deepstack_layers(projector)) == self.sizes.integers("n_deepstack_layers", [0])[0]

    def text_config(self) -> JsonObject:
        return self.qwen3_config()

    def config(self, projector: GgufFile) -> JsonObject:
        names = ("Qwen3VLMoe", "qwen3_vl_moe") if self.has_experts else ("Qwen3VL", "qwen3_vl")
        return self.with_tower(*names, towers.qwen3_tower_config(projector))

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        return towers.qwen3_processors(projector)

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        towers.name_qwen3_tower(table, projector, DeepStackConfig.read(config.section("vision_config")).layers)
