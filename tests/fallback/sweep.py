"""Runs a tiny checkpoint of one of transformers' classes through the fallback, and holds it against `generate`."""

import dataclasses
from dataclasses import dataclass, field

import torch
from PIL import ImageOps

from mirada import LLM
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError, RequestError
from mirada.verify.answer import answer, answer_together
from mirada.verify.cases import Case, Sound, VideoClip
from mirada.verify.comparison import TOLERANCE, compare
from mirada.verify.plain import PLAIN_PARAMS, PlainProcessor, PlainReference

SETTINGS = {"model_impl": "transformers", "device": "cpu", "threads": 1, "kv_cache_memory_bytes": 1 << 26}
LEAST_EFFECT = 20 * TOLERANCE
"""Other media must move a logprob by so much, or the comparison could pass without the media."""
ROUNDING = 0.1
"""The median error of a logprob that the default precision may have."""


@dataclass
class Outcome:
    unbuilt: str = ""
    """Why there is no checkpoint."""
    refusal: str = ""
    """Why the model does not load."""
    is_native: bool = False
    """Whether Mirada's decoder computed the text."""
    matched: list[str] = field(default_factory=list)
    refused: dict[str, str] = field(default_factory=dict)
    unchecked: dict[str, str] = field(default_factory=dict)
    """The prompts that Mirada answers and transformers does not, each with its error."""
    rough: list[str] = field(default_factory=list)
    """Those that match in float32, but are far off at the default precision. The manual names them."""
    faults: list[str] = field(default_factory=list)


class _RememberingReference(PlainReference):
    """Mirada gives most answers several times, and the reference need follow each only once."""

    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        self._known = {}

    def run(self, inputs, forced):
        if not forced:
            return super().run(inputs, forced)
        key = repr((inputs["input_ids"].tolist(), forced))  # Each case has a text of its own.
        if key not in self._known:
            self._known[key] = super().run(inputs, forced)
        return self._known[key]


class _RoundedReference(PlainReference):
    def __init__(self, checkpoint):
        super().__init__(checkpoint)
        for parameter in self._model.parameters():
            parameter.data = parameter.data.bfloat16().float()


def sweep(folder) -> Outcome:
    try:
        llm = LLM(folder, dtype="float32", **SETTINGS)
    except CheckpointError as error:
        return Outcome(refusal=str(error).replace(f"{folder} ", ""))
    outcome = Outcome(is_native=llm.engine.layout.findings.is_native)
    checkpoint = Checkpoint(str(folder))
    processor = PlainProcessor(checkpoint)
    reference = _RememberingReference(checkpoint)

    def faults_of(label, given):
        return [
            f"{label}, {what}: {fault}" for what, fault in compare(given, processor, reference).mismatches().items()
        ]

    with llm:
        cases = processor.cases(llm.engine.layout)
        for name, case in cases.items():
            try:
                alone = answer(llm, case, PLAIN_PARAMS, score_prompt=False)
            except RequestError as error:
                outcome.refused[name] = str(error)
                continue
            try:
                faults = faults_of(name, alone)
            except Exception as error:
                outcome.unchecked[name] = f"{type(error).__name__}: {error}"
                continue
            if len(case.media) == 1 and _effect_of_media(case, processor, reference) < LEAST_EFFECT:
                faults.append(f"{name}: other media gives the same logprobs")
            outcome.faults += faults
            if not faults:
                outcome.matched.append(name)
        if not outcome.matched:
            outcome.faults.append("it loads, but no prompt matches")
            return outcome
        matched = [cases[name] for name in outcome.matched]
        llm.reset_prefix_cache()
        llm.reset_mm_cache()
        for label in ("in a batch", "from the caches"):
            for name, given in zip(
                outcome.matched, answer_together(llm, matched, PLAIN_PARAMS, None, False), strict=True
            ):
                outcome.faults += faults_of(f"{name} {label}", given)

    with LLM(folder, **SETTINGS) as llm:
        for name, given in zip(outcome.matched, answer_together(llm, matched, PLAIN_PARAMS, None, False), strict=True):
            exact = compare(given, processor, reference).scores
            error = _median_difference(exact.ours, exact.theirs)
            if error <= ROUNDING:
                continue
            # Some random models amplify any rounding. They may be as far off as transformers is on 16-bit weights.
            rounded = compare(given, processor, _RoundedReference(checkpoint)).scores
            if not error <= _median_difference(rounded.theirs, exact.theirs):
                outcome.rough.append(name)
    return outcome


def _median_difference(first, second):
    return (torch.cat(first) - torch.cat(second)).abs().nanmedian()


def _effect_of_media(case: Case, processor, reference) -> float:
    [message] = case.messages
    other = dataclasses.replace(case, messages=[message | {"content": list(map(_changed, message["content"]))}])
    first, second = (reference.run(processor.inputs(one), [])[0].log_softmax(dim=1) for one in (case, other))
    return (first - second).nan_to_num(0).abs().max().item()


def _changed(part):
    """Other media of the same size."""
    kind = part["type"]
    if kind == "image":
        return part | {kind: ImageOps.invert(part[kind])}
    if kind == "video":
        return part | {kind: VideoClip(255 - part[kind].frames, part[kind].metadata)}
    if kind == "audio":
        samples, rate = part[kind]
        return part | {kind: Sound(samples[::-1] ** 3, rate)}
    return part
