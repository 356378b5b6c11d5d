"""The comparison for an embedding model: token ids, and the cosine of the two vectors."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import transformers
from torch import Tensor

from mirada.checkpoint.files import Checkpoint
from mirada.core.outputs import EmbeddingRequestOutput
from mirada.families.embedding import EmbeddingLayout
from mirada.families.registry import family_of
from mirada.media.image.item import Picture
from mirada.verify.cases import Case
from mirada.verify.processor import Processor
from mirada.verify.report import table

LEAST_COSINE = 0.9999
SENTENCE = "It's a Photo of  2 cats, señor: 中文!"

Subject = str | Picture


def subjects_of(cases: Mapping[str, Case]) -> dict[str, Subject]:
    first, second = (part["image"] for part in cases["two images"].media)
    return {"text": SENTENCE, "image": first, "second image": second}


def prompt_for(subject: Subject) -> Any:
    return subject if isinstance(subject, str) else {"prompt": "", "multi_modal_data": {"image": subject}}


@dataclass(frozen=True)
class EmbeddingComparison:
    tokens: int
    same_ids: bool | None
    """It is None for an image."""
    cosine: float

    @property
    def fault(self) -> str | None:
        if self.same_ids is False:
            return "ids: they differ"
        return None if self.cosine >= LEAST_COSINE else f"embedding: the cosine is {self.cosine:.6f}"


class EmbeddingReference:
    """The reference's embedding model, in float32 on the CPU."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        family = family_of(checkpoint)
        layout = family.load_layout(checkpoint)
        model_class = getattr(transformers, family.architecture)
        self._processor = Processor(checkpoint).processor
        config = model_class.config_class.from_dict(dict(checkpoint.config.values))
        self._model = model_class.from_pretrained(checkpoint.folder, config=config, dtype=torch.float32)
        self._length = layout.context_length if isinstance(layout, EmbeddingLayout) and layout.pads else None

    @torch.inference_mode()
    def vector(self, subject: Subject | list[int]) -> Tensor:
        """The embedding [dimensions], scaled to length 1."""
        if isinstance(subject, Picture):
            output = self._model.get_image_features(**self._processor.image_processor(subject, return_tensors="pt"))
        else:
            tokenizer = self._processor.tokenizer
            ids = self._ids(subject) if isinstance(subject, str) else subject
            # The padding is not masked, as in training.
            padding = [tokenizer.pad_token_id] * ((self._length or 0) - len(ids))
            output = self._model.get_text_features(input_ids=torch.tensor([ids + padding]))
        return torch.nn.functional.normalize(output.pooler_output)[0]

    def compare(self, subject: Subject, output: EmbeddingRequestOutput) -> EmbeddingComparison:
        ids = output.prompt_token_ids
        same = self._ids(subject) == ids if isinstance(subject, str) else None
        cosine = self.vector(subject).double() @ torch.tensor(output.outputs.embedding, dtype=torch.float64)
        return EmbeddingComparison(len(ids), same, float(cosine))

    def _ids(self, text: str) -> Any:
        """SigLIP 2's tokenizer class leaves it to the caller to do as its config says."""
        tokenizer = self._processor.tokenizer
        return tokenizer(text.lower() if tokenizer.init_kwargs.get("do_lower_case") else text)["input_ids"]


@dataclass(frozen=True)
class EmbeddingReport:
    comparisons: dict[str, EmbeddingComparison]

    @property
    def mismatches(self) -> list[str]:
        return [f"{name}, {one.fault}" for name, one in self.comparisons.items() if one.fault]

    def __str__(self) -> str:
        ids = {None: "-", True: "equal", False: "differ"}
        rows = [
            (name, str(one.tokens), ids[one.same_ids], f"{one.cosine:.6f}", "MISMATCH" if one.fault else "ok")
            for name, one in self.comparisons.items()
        ]
        note = f"cosine: with transformers {transformers.__version__}, both in float32; at least {LEAST_COSINE} passes."
        return table([("prompt", "tokens", "ids", "cosine", "result"), *rows], self.mismatches, [note])
