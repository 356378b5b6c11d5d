from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.families.parts.gguf.qwen import QwenConversion


class Qwen3Conversion(QwenConversion):
    model_types = ("qwen3", "qwen3_moe")

    def text_config(self) -> JsonObject:
        return self.qwen3_config()
