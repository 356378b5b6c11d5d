"""The reference for a model that runs through the fallback: transformers, called as its manual says.

It knows no family, and shares no code with the fallback, which is what is being checked.
"""

import base64
import inspect
import io
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from mirada.checkpoint.files import Checkpoint
from mirada.core.media import MediaPlan
from mirada.core.sampling import SamplingParams
from mirada.families.base import Layout
from mirada.families.parts.video.frames import FrameOptions
from mirada.tasks.llm import LLM
from mirada.verify.cases import Case, Sound, cases_for
from mirada.verify.reference import Reference

PLAIN_PARAMS = SamplingParams(temperature=0, min_tokens=8, max_tokens=8)
"""The answer holds no end token, at which `generate` would stop."""
_TYPES = "mm_token_type_ids"
_KEYWORDS = {"image": "images", "video": "videos", "audio": "audio"}


def language_model_of(llm: LLM) -> str:
    layout: Any = llm.engine.layout
    return "Mirada's decoder" if layout.findings.is_native else "transformers' language model"


class PlainProcessor:
    def __init__(self, checkpoint: Checkpoint, options: Mapping[str, Any] | None = None) -> None:
        """`options` are the engine's mm_processor_kwargs."""
        loader: Any = transformers.AutoProcessor
        self.processor = loader.from_pretrained(checkpoint.folder, trust_remote_code=False)
        self._options = {name: value for name, value in (options or {}).items() if name not in FrameOptions.NAMES}
        tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self._reads_files = type(tokenizer).__name__ == "MistralCommonBackend"
        if not self.processor.chat_template:  # Some processors leave the checkpoint's template to their tokenizer.
            self.processor.chat_template = getattr(tokenizer, "chat_template", None)

    def cases(self, layout: Layout, files: Sequence[tuple[str, Any]] = ()) -> dict[str, Case]:
        cases = cases_for(()) | cases_for(layout.placeholders, files, layout.sample_rate)
        cases.pop("audio in video", None)  # Each processor has a way of its own to ask for that.
        if self._reads_files or self.processor.chat_template:
            return cases
        return {name: case.without_template(layout.placeholders) for name, case in cases.items()}

    def inputs(self, case: Case, plans: Sequence[MediaPlan] = ()) -> dict[str, Any]:
        options = self._options | dict(case.options) if case.media else {}
        if clips := [part["video"] for part in case.media if part["type"] == "video"]:
            options["video_metadata"] = [clip.described() for clip in clips]
            options |= {"do_sample_frames": False, "return_metadata": True}
            options["fps"] = clips[0].metadata["fps"]  # Some processors read this in place of the metadata.
        if case.media and _TYPES in self.processor.model_input_names:
            options["return_mm_token_type_ids"] = True  # Not every processor gives them unasked.
        if case.bare is None:
            messages = [message | {"content": self._content(message["content"])} for message in case.messages]
            given = {"processor_kwargs": options} if options else {}
            inputs = self.processor.apply_chat_template(
                messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt", **given
            )
        else:
            for part in map(self._part, case.media):
                options.setdefault(_KEYWORDS[part["type"]], []).append(part[part["type"]])
            inputs = self.processor(text=case.bare, return_tensors="pt", **options)
        return {name: value for name, value in inputs.items() if name != "video_metadata"}

    def resizing_errors(self, case: Case, plans: Sequence[MediaPlan]) -> Iterator[Tensor]:
        """There are none, since the same code resizes on both sides."""
        return iter(())

    def _content(self, content: Any) -> Any:
        if not isinstance(content, str):
            return list(map(self._part, content))
        # Many a processor's template reads only lists of parts, and a text model's reads only strings.
        return [{"type": "text", "text": content}] if hasattr(self.processor, "tokenizer") else content

    def _part(self, part: dict[str, Any]) -> dict[str, Any]:
        if part["type"] == "video":
            return {"type": "video", "video": part["video"].frames}
        if part["type"] != "audio":
            return part
        if self._reads_files:
            return {"type": "audio", "base64": _as_file(part["audio"])}
        return {"type": "audio", "audio": part["audio"].samples}


class PlainReference(Reference):
    @torch.inference_mode()
    def run(self, inputs: dict[str, Any], forced: Sequence[int]) -> tuple[Tensor, None]:
        """Logits [1 + forced, vocabulary] from `generate`, which is made to choose the tokens `forced`."""
        upcoming = iter(forced)
        if _TYPES not in inspect.signature(self._model.forward).parameters:  # A processor may give them in vain.
            inputs = {name: value for name, value in inputs.items() if name != _TYPES}

        def force(_: Tensor, scores: Tensor) -> Tensor:
            only = torch.full_like(scores, -torch.inf)
            only[:, next(upcoming, 0)] = 0
            return only

        outputs = self._model.generate(
            **{name: _widened(value) for name, value in inputs.items()},
            logits_processor=transformers.LogitsProcessorList([force]),
            max_new_tokens=len(forced) + 1,
            do_sample=False,
            num_beams=1,
            output_logits=True,
            return_dict_in_generate=True,
        )
        return torch.cat(outputs.logits), None


def _widened(value: Any) -> Any:
    """Some processors give pixels in 16 bits."""
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


def _as_file(sound: Sound) -> str:
    # It comes with the only tokenizer that needs this.
    import soundfile  # type: ignore[import-not-found, import-untyped, unused-ignore]

    file = io.BytesIO()
    soundfile.write(file, sound.samples, sound.rate, format="WAV", subtype="FLOAT")
    return base64.b64encode(file.getvalue()).decode()
