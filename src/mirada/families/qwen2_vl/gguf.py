"""Qwen2-VL and Qwen2.5-VL in GGUF. Their decoders are alike, so only the mmproj tells them apart."""

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.projector import projector_type
from mirada.checkpoint.formats.gguf.sources import SourceTable
from mirada.families.parts.gguf.qwen import QwenConversion
from mirada.families.parts.gguf.towers import QWEN_IMAGE, mlp_width, name_qwen_tower, normalisation, qwen_tower_config

_FIRST = "qwen2vl_merger"
_SECOND = "qwen2.5vl_merger"
# These are the published models', and no mmproj states them.
_PIXELS = {"min_pixels": 4 * 28**2, "max_pixels": 16384 * 28**2}
_WINDOW_AND_CLOCK = {"window_size": 112, "tokens_per_second": 2}


class Qwen2VlConversion(QwenConversion):
    model_types = ("qwen2_vl", "qwen2_5_vl")
    projector_types = (_FIRST, _SECOND)
    image_token = QWEN_IMAGE

    @property
    def needs_projector(self) -> bool:
        return True

    def text_config(self) -> JsonObject:
        return self.qwen2_config()

    def config(self, projector: GgufFile) -> JsonObject:
        vision = projector.section("clip.vision")
        tower = qwen_tower_config(projector)
        width = vision.count("embedding_length")
        outputs = vision.count("projection_dim")
        if projector_type(projector) == _FIRST:
            tower |= {"embed_dim": width, "hidden_size": outputs, "mlp_ratio": mlp_width(projector) / width}
            return self.with_tower("Qwen2VL", "qwen2_vl", tower)
        period = vision.count("n_wa_pattern")
        layers = min(tower["depth"], len(projector.tensors))
        tower |= {
            "hidden_size": width,
            "intermediate_size": mlp_width(projector),
            "out_hidden_size": outputs,
            "fullatt_block_indexes": list(range(period - 1, layers, period)),
        }
        return self.with_tower("Qwen2_5_VL", "qwen2_5_vl", tower | _WINDOW_AND_CLOCK)

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        return {"preprocessor_config.json": normalisation(projector) | _PIXELS}

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        if projector_type(projector) == _FIRST:
            mlp = {"ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}
        else:
            mlp = {f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")}
        name_qwen_tower(table, projector, mlp, ("ln_q", "mlp.0", "mlp.2"))
