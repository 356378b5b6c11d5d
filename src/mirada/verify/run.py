"""Verifies a checkpoint. Mirada answers every prompt and is freed before the reference is loaded."""

import contextlib
import gc
import logging
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import safetensors
import torch
import transformers

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.quantization import quantization_of
from mirada.checkpoint.weight_files import weight_files
from mirada.core.errors import CheckpointError, MiradaError, RequestError, SettingError
from mirada.core.sampling import SamplingParams
from mirada.core.utils.machine import total_memory
from mirada.families.gguf import open_checkpoint
from mirada.families.registry import FALLBACK, family_of
from mirada.tasks.llm import LLM
from mirada.verify.answer import answer
from mirada.verify.cases import Case, cases_for
from mirada.verify.comparison import TOLERANCE, Comparison, compare
from mirada.verify.embedding import EmbeddingReference, EmbeddingReport, prompt_for, subjects_of
from mirada.verify.plain import PLAIN_PARAMS, PlainProcessor, PlainReference, language_model_of
from mirada.verify.processor import Processor
from mirada.verify.reference import Reference, reference_class
from mirada.verify.report import Report

logger = logging.getLogger(__name__)

PARAMS = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)


def verify(
    model: str, files: Sequence[tuple[str, Any]] = (), tolerance: float = TOLERANCE, **settings: Any
) -> Report | EmbeddingReport:
    """`files` are modalities and contents. `settings` are the engine's."""
    checkpoint = _open(model, settings)
    family = family_of(checkpoint, settings.get("model_impl", "auto"))
    if family is FALLBACK:
        return _verify_fallback(checkpoint, files, tolerance, settings)
    layout = family.load_layout(checkpoint)
    modalities = list(layout.placeholders)
    cases = cases_for(modalities, files, layout.sample_rate)
    if layout.speech and not layout.cross_attends:
        cases = {name: case.with_text_as_context() for name, case in cases.items()}
    quantization = quantization_of(checkpoint, settings.get("quantization"))
    reference_class(checkpoint)  # What the reference lacks is said before any weights are fetched.
    with _blaming_the_reference():
        processor = Processor(checkpoint, settings.get("mm_processor_kwargs"))
    _check_memory(checkpoint)
    if layout.embeds:
        return _verify_embeddings(checkpoint, cases, settings)
    answers = {}
    with LLM(model, **settings | {"dtype": "float32"}) as llm:
        limits = llm.engine.settings.most_items
        for name, case in cases.items():
            kinds = [part["type"] for part in case.media]
            if processor.takes(case) and all(kinds.count(kind) <= limit for kind, limit in limits.items()):
                logger.info("Mirada: %s", name)
                answers[name] = answer(llm, case, PARAMS, processor.as_images)
    gc.collect()
    torch.cuda.empty_cache()

    unasked = set(modalities).difference(*(case.modalities for case in cases.values()))
    comparisons: dict[str, Comparison | None] = dict.fromkeys([*cases, *sorted(unasked)])
    with _blaming_the_reference():
        reference = Reference(checkpoint)
        for name, given in answers.items():
            logger.info("transformers: %s", name)
            comparisons[name] = compare(given, processor, reference)
    notes = list(_notes(comparisons, processor, tolerance, bool(quantization)))
    if isinstance(checkpoint, GgufCheckpoint):
        notes.append("transformers ran on the file's weights as the gguf package widens them, in Mirada's order.")
    if reference.gets_masks:
        notes.append("transformers ran with its masks for a static cache, where full layers see an image causally.")
    return Report(comparisons, tolerance, notes)


def _open(model: str, settings: Mapping[str, Any]) -> Checkpoint:
    original = settings.get("tokenizer")
    checkpoint = open_checkpoint(model, settings.get("revision"), settings.get("hf_overrides"), original)
    if isinstance(checkpoint, GgufCheckpoint) and not original:
        raise checkpoint.needs_original("has no processor for transformers")
    if original and not isinstance(checkpoint, GgufCheckpoint):
        raise SettingError("verify takes a tokenizer only for a GGUF model: both sides read a checkpoint's own")
    return checkpoint


def _verify_fallback(
    checkpoint: Checkpoint, files: Sequence[tuple[str, Any]], tolerance: float, settings: dict[str, Any]
) -> Report:
    """Nothing says which prompts such a model takes, so either side may turn one down."""
    _check_memory(checkpoint)
    answers = {}
    notes = []
    with LLM(checkpoint.name, **settings | {"dtype": "float32"}) as llm:
        with _blaming_the_reference():
            processor = PlainProcessor(checkpoint, settings.get("mm_processor_kwargs"))
        cases = processor.cases(llm.engine.layout, files)
        notes.append(f"The text was computed by {language_model_of(llm)}.")
        for name, case in cases.items():
            logger.info("Mirada: %s", name)
            try:
                answers[name] = answer(llm, case, PLAIN_PARAMS, score_prompt=False)
            except RequestError as error:
                notes.append(f"Not compared: {name}, which Mirada refuses: {error}")
    del llm
    gc.collect()
    torch.cuda.empty_cache()

    comparisons: dict[str, Comparison | None] = dict.fromkeys(cases)
    with _blaming_the_reference():
        reference = PlainReference(checkpoint)
    for name, given in answers.items():
        logger.info("transformers: %s", name)
        try:
            with _blaming_the_reference():
                comparisons[name] = compare(given, processor, reference)
        except CheckpointError as error:
            notes.append(f"Not compared: {name}, for which {error}")
    if not any(comparisons.values()):
        raise CheckpointError(f"no prompt could be compared. {notes[-1]}")
    scored = f"{PLAIN_PARAMS.max_tokens} decoded tokens"
    return Report(comparisons, tolerance, [_about_logprobs(scored, tolerance), *notes])


def _verify_embeddings(checkpoint: Checkpoint, cases: Mapping[str, Case], settings: dict[str, Any]) -> EmbeddingReport:
    subjects = subjects_of(cases)
    with LLM(checkpoint.name, **settings | {"dtype": "float32"}) as llm:
        outputs = llm.embed(list(map(prompt_for, subjects.values())), use_tqdm=False)
    gc.collect()
    with _blaming_the_reference():
        reference = EmbeddingReference(checkpoint)
        return EmbeddingReport(dict(zip(subjects, map(reference.compare, subjects.values(), outputs), strict=True)))


def _notes(
    done: Mapping[str, Comparison | None], processor: Processor, tolerance: float, quantised: bool
) -> Iterator[str]:
    yield _about_logprobs(f"the prompt and {PARAMS.max_tokens} decoded tokens", tolerance)
    if quantised:
        yield "Both sides ran on the dequantised weights."
    if video := done.get("video"):
        if processor.as_images:
            yield "video: transformers takes none here, so it got timed images. An image beside them had their options."
        elif video.scores and video.resizing_error is None and "resizing" not in video.faults:
            yield "Not compared: the size of video frames, since transformers lacks one of the options for videos."
        else:
            yield "resizing: the largest difference of Pillow's frames from torchvision's. Both models saw Pillow's."
        yield "Not compared: how files are decoded, and which frames are picked. Both sides got the same frames."
    if done.get("audio"):
        yield "Not compared: how sound is decoded and resampled. Each side made its own features of the same samples."


def _about_logprobs(scored: str, tolerance: float) -> str:
    return (
        f"logprobs: the largest difference from transformers {transformers.__version__}, both in float32, "
        f"over {scored}; at most {tolerance:g} passes."
    )


def _check_memory(checkpoint: Checkpoint) -> None:
    """Without this check the system would end the process without a word, and only after Mirada's half."""
    needed = 0
    if isinstance(checkpoint, GgufCheckpoint):
        needed = 4 * sum(math.prod(source.shape) for source in checkpoint.sources().values())
    for path in weight_files(checkpoint):
        with contextlib.suppress(safetensors.SafetensorError, OSError):  # The engine will say what is damaged.
            file = safetensors.safe_open(path, "pt", backend="pread")
            for name in file.keys():  # noqa: SIM118 (not a dict)
                values_per_element = 8 if name.endswith(".qweight") else 1
                needed += 4 * values_per_element * math.prod(file.get_slice(name).get_shape())
    if needed > total_memory():
        raise CheckpointError(
            f"the reference needs {needed / 2**30:.1f} GiB for {checkpoint.name} in float32, "
            f"but this machine has {total_memory() / 2**30:.1f} GiB"
        )


@contextlib.contextmanager
def _blaming_the_reference() -> Iterator[None]:
    try:
        yield
    except MiradaError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
        raise CheckpointError(f"transformers {transformers.__version__} cannot run this model: {cause}") from error
