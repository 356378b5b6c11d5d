"""The supported families. Their code is named by string, so that only the one in use is imported."""

import importlib.metadata
import logging
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError, MiradaError, SettingError
from mirada.core.utils.extras import require_extra
from mirada.families.base import Layout

logger = logging.getLogger(__name__)

ENTRY_POINTS = "mirada.families"


@dataclass(frozen=True)
class Family:
    architecture: str
    """As in the `architectures` of config.json."""
    layout: str
    """`module:Class` of a `Layout`, made from the checkpoint, or a function that chooses one."""
    model: str
    """`module:Class` of a `Model`, made from a `Loader` and that layout."""
    aliases: tuple[str, ...] = ()
    """Other names that configs give it, or the `model_type` of those that name no architecture."""

    def load_layout(self, checkpoint: Checkpoint) -> Layout:
        if self is FALLBACK and isinstance(checkpoint, GgufCheckpoint):
            raise SettingError(f"{checkpoint.name} is a GGUF model, which only native code runs, not transformers")
        layout: Layout = pkgutil.resolve_name(self.layout)(checkpoint)
        layout.why_no_media = checkpoint.why_no_media
        return layout

    def model_class(self) -> Any:
        return pkgutil.resolve_name(self.model)


def _built_in(architecture: str, layout: str, model: str, *aliases: str) -> Family:
    return Family(architecture, f"mirada.families.{layout}", f"mirada.families.{model}", aliases)


BUILT_IN = (
    _built_in("LlamaForCausalLM", "llama.layout:LlamaLayout", "parts.text.model:TextModel"),
    _built_in("MistralForCausalLM", "mistral.layout:MistralLayout", "parts.text.model:TextModel"),
    _built_in("Idefics3ForConditionalGeneration", "smolvlm.layout:SmolVlmLayout", "smolvlm.model:SmolVlm"),
    _built_in("SmolVLMForConditionalGeneration", "smolvlm.layout:SmolVlm2Layout", "smolvlm.model:SmolVlm"),
    _built_in("Qwen2ForCausalLM", "qwen2.layout:Qwen2Layout", "parts.text.model:TextModel"),
    _built_in("Qwen3ForCausalLM", "qwen3.layout:Qwen3Layout", "parts.text.model:TextModel"),
    _built_in("Qwen3MoeForCausalLM", "qwen3.layout:Qwen3MoeLayout", "parts.text.model:TextModel"),
    _built_in("Qwen2VLForConditionalGeneration", "qwen2_vl.layout:Qwen2VlLayout", "qwen2_vl.model:Qwen2Vl"),
    _built_in("Qwen2_5_VLForConditionalGeneration", "qwen2_5_vl.layout:Qwen25VlLayout", "qwen2_5_vl.model:Qwen25Vl"),
    _built_in("Qwen3VLForConditionalGeneration", "qwen3_vl.layout:Qwen3VlLayout", "qwen3_vl.model:Qwen3Vl"),
    _built_in("Qwen3VLMoeForConditionalGeneration", "qwen3_vl.layout:load_moe_layout", "qwen3_vl.model:Qwen3Vl"),
    _built_in("Qwen3_5ForConditionalGeneration", "qwen3_5.layout:Qwen35Layout", "qwen3_5.model:Qwen35"),
    _built_in("Qwen3_5MoeForConditionalGeneration", "qwen3_5.layout:load_moe_layout", "qwen3_5.model:Qwen35"),
    _built_in("Qwen3_5ForCausalLM", "qwen3_5.layout:Qwen35TextLayout", "qwen3_5.model:Qwen35Text"),
    _built_in("Qwen3_5MoeForCausalLM", "qwen3_5.layout:load_moe_text_layout", "qwen3_5.model:Qwen35Text"),
    _built_in(
        "Qwen2_5OmniForConditionalGeneration",
        "qwen2_5_omni.layout:Qwen25OmniLayout",
        "qwen2_5_omni.model:Qwen25Omni",
        "Qwen2_5OmniThinkerForConditionalGeneration",
        "Qwen2_5OmniModel",
    ),
    _built_in(
        "Qwen3OmniMoeForConditionalGeneration",
        "qwen3_omni.layout:Qwen3OmniLayout",
        "qwen3_omni.model:Qwen3Omni",
        "Qwen3OmniMoeThinkerForConditionalGeneration",
    ),
    _built_in(
        "Ernie4_5_VLMoeForConditionalGeneration",
        "ernie.layout:load_layout",
        "ernie.model:Ernie",
        "Ernie4_5_VL_MoeForConditionalGeneration",
    ),
    _built_in(
        "Glm4vForConditionalGeneration",
        "glm4v.layout:Glm4vLayout",
        "glm4v.model:Glm4v",
        "Glm46VForConditionalGeneration",
    ),
    _built_in("Glm4vMoeForConditionalGeneration", "glm4v.layout:load_moe_layout", "glm4v.model:Glm4v"),
    _built_in("GlmOcrForConditionalGeneration", "glm_ocr.layout:GlmOcrLayout", "glm_ocr.model:GlmOcr"),
    _built_in(
        "PaddleOCRVLForConditionalGeneration", "paddleocr_vl.layout:PaddleOcrVlLayout", "paddleocr_vl.model:PaddleOcrVl"
    ),
    _built_in("KeyeVL1_5ForConditionalGeneration", "keye.layout:KeyeLayout", "keye.model:Keye"),
    _built_in("NVILALiteForConditionalGeneration", "vila.layout:VilaLayout", "vila.model:Vila"),
    _built_in("Gemma3ForConditionalGeneration", "gemma3.layout:Gemma3Layout", "gemma3.model:Gemma3"),
    _built_in("Gemma4ForConditionalGeneration", "gemma4.layout:load_layout", "gemma4.model:Gemma4"),
    _built_in("Gemma4UnifiedForConditionalGeneration", "gemma4.layout:load_unified_layout", "gemma4.model:Gemma4"),
    _built_in("Gemma3ForCausalLM", "gemma3.text:Gemma3TextLayout", "parts.text.model:TextModel"),
    _built_in("Gemma4ForCausalLM", "gemma4.text:Gemma4TextLayout", "gemma4.decoder:Gemma4Text"),
    _built_in("Gemma4UnifiedForCausalLM", "gemma4.text:Gemma4TextLayout", "gemma4.decoder:Gemma4Text"),
    _built_in("Gemma3nForCausalLM", "gemma3n.layout:Gemma3nTextLayout", "gemma3n.model:Gemma3nText"),
    _built_in("Gemma3nForConditionalGeneration", "gemma3n.layout:Gemma3nLayout", "gemma3n.model:Gemma3n"),
    _built_in("WhisperForConditionalGeneration", "whisper.layout:WhisperLayout", "whisper.model:Whisper"),
    _built_in("Qwen3ASRForConditionalGeneration", "qwen3_asr.layout:Qwen3AsrLayout", "qwen3_asr.model:Qwen3Asr"),
    _built_in("CLIPModel", "clip.layout:ClipLayout", "clip.model:Clip", "clip"),
    _built_in("SiglipModel", "clip.layout:SiglipLayout", "clip.model:Siglip", "siglip", "Siglip2Model", "siglip2"),
)


FALLBACK = Family("transformers", "mirada.fallback.layout:FallbackLayout", "mirada.fallback.model:FallbackModel")
"""It stands for any architecture that transformers has."""


def families() -> dict[str, Family]:
    """By architecture. Another package adds one with an entry point that names a `Family`."""
    found = list(BUILT_IN)
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            family = entry.load()
            if not isinstance(family, Family):
                raise TypeError(f"{entry.value} is not a Family")
            found.append(family)
        except Exception as error:  # One broken package must not take the other families with it.
            logger.warning("The family %s cannot be loaded: %s: %s", entry.name, type(error).__name__, error)
    return {family.architecture: family for family in found}


def family_of(checkpoint: Checkpoint, model_impl: str = "auto") -> Family:
    """`model_impl` is the setting of that name."""
    if not checkpoint.config.values:
        raise CheckpointError(f"{checkpoint.name} has no config.json; {_supported()}")
    if model_impl == "transformers":
        require_extra("transformers", "model_impl=transformers", SettingError)
        return FALLBACK
    native = native_family(architectures_of(checkpoint))
    if native:
        return native
    if model_impl != "auto":
        raise unsupported(checkpoint, f"model_impl={model_impl} rules out transformers")
    try:
        require_extra("transformers", "running it through transformers")
    except MiradaError as error:
        raise unsupported(checkpoint, str(error)) from None
    return FALLBACK


def architectures_of(checkpoint: Checkpoint) -> list[str]:
    """Those that its config names, or else its `model_type`."""
    named = checkpoint.config.get("architectures")
    candidates = named if isinstance(named, list) else [checkpoint.config.get("model_type")]
    return [name for name in candidates if isinstance(name, str)]


def native_family(architectures: Iterable[str]) -> Family | None:
    """That of the first of these which has one."""
    by_architecture = families()
    by_alias = {alias: family for family in by_architecture.values() for alias in family.aliases}
    known = by_alias | by_architecture
    return next((known[name] for name in architectures if name in known), None)


def unsupported(checkpoint: Checkpoint, why_no_fallback: str) -> CheckpointError:
    named = show(checkpoint.config.get("architectures"))
    problem = f"{checkpoint.name} has the unsupported architecture {named}"
    return CheckpointError(f"{problem}, and {why_no_fallback}; {_supported()}")


def _supported() -> str:
    return "supported: " + ", ".join(sorted(families()))
