from mirada.checkpoint.formats.gguf.conversion import JsonObject
from mirada.families.parts.gguf.qwen import QwenConversion


class Qwen2Conversion(QwenConversion):
    model_types = ("qwen2",)

    def text_config(self) -> JsonObject:
        return self.qwen2_config()
