"""Mirada's side of a comparison: an ordinary request, and all that is needed of it once the engine is gone."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.media import MediaPlan
from mirada.core.outputs import Logprobs
from mirada.core.prompt import Floats
from mirada.core.sampling import MAX_LOGPROBS, SamplingParams
from mirada.families.base import VideoAsImages
from mirada.prompt.inputs import Chat
from mirada.tasks.llm import LLM
from mirada.verify.cases import Case

ANSWER_LOGPROBS = 1000


@dataclass(frozen=True)
class Answer:
    case: Case
    prompt_ids: list[int]
    token_ids: list[int]
    positions: Floats
    """[axes, tokens], for every token that was computed: all but the answer's last."""
    logprobs: list[Logprobs]
    """For each token of the prompt but the first, if they were asked for, and for each of the answer."""
    plans: tuple[MediaPlan, ...]


class _WideParams(SamplingParams):
    """Reports more alternatives than a user may ask for: enough to hold nearly all of the probability."""

    def __post_init__(self) -> None:
        self.logprobs = None
        super().__post_init__()
        self.logprobs = ANSWER_LOGPROBS


def answer(
    llm: LLM, case: Case, params: SamplingParams, as_images: VideoAsImages | None = None, score_prompt: bool = True
) -> Answer:
    """`as_images` is the reference's."""
    return answer_together(llm, [case], params, as_images, score_prompt)[0]


def answer_together(
    llm: LLM,
    cases: Sequence[Case],
    params: SamplingParams,
    as_images: VideoAsImages | None = None,
    score_prompt: bool = True,
) -> list[Answer]:
    """In one batch."""
    requests = [_request(llm, case, as_images) for case in cases]
    prompts = list(map(llm.engine.prompts.build, requests))
    # The reference would take a media token in the answer for a place to fill, and a marker there for text.
    experts = llm.engine.layout.decoder.experts
    banned = dict.fromkeys([*llm.engine.prompts.media_ids, *(experts.second_pool if experts else ())], -100.0)
    changes: dict[str, Any] = {"logit_bias": banned, "prompt_logprobs": MAX_LOGPROBS if score_prompt else None}
    wide = _WideParams(**dataclasses.asdict(params) | changes)
    answers = []
    for case, prompt, output in zip(cases, prompts, llm.generate(requests, wide, use_tqdm=False), strict=True):
        [completion] = output.outputs
        entries = [*(output.prompt_logprobs or ()), *(completion.logprobs or ())]
        positions = prompt.positions.between(0, len(prompt.token_ids) + len(completion.token_ids) - 1)
        scored = [entry for entry in entries if entry is not None]
        answers.append(Answer(case, output.prompt_token_ids, completion.token_ids, positions, scored, prompt.media))
    return answers


def _request(llm: LLM, case: Case, as_images: VideoAsImages | None) -> Any:
    if llm.engine.layout.cross_attends:
        return {"prompt": case.text, "multi_modal_data": {part["type"]: part[part["type"]] for part in case.media}}
    if case.bare is not None:
        media: dict[str, list[Any]] = {}
        for part in case.media:
            media.setdefault(part["type"], []).append(part[part["type"]])
        return {"prompt": case.bare, "multi_modal_data": media, "mm_processor_kwargs": case.options}
    # The reference has one set of options for a call, so images beside such a video get those of its frames.
    own = {"image": as_images.options if as_images and "video" in case.modalities else {}}
    own["video"] = {"do_sample_frames": False}
    return Chat(messages=[_with_options(message, own) for message in case.messages], mm_processor_kwargs=case.options)


def _with_options(message: dict[str, Any], options: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    if isinstance(message["content"], str):
        return message
    return message | {"content": [{**part, **options.get(part["type"], {})} for part in message["content"]]}
