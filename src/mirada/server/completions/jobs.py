"""Runs the prompts of one HTTP request together, as one stream."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import RequestError
from mirada.core.outputs import CompletionOutput, Logprobs, RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.core.utils.lazy import chained
from mirada.server.context import RequestContext
from mirada.server.errors import respelling
from mirada.server.service import RawPrompt, Service

MAX_PROMPTS = 256
MAX_LISTED_TOKENS = 1_000_000  # Each prompt gets its own copy of the lists in the sampling parameters.


@dataclass(frozen=True)
class PromptJob:
    id: str
    prompt: RawPrompt
    params: SamplingParams
    priority: int
    scores_only: bool
    """No answer is wanted. The engine always makes one token, which is dropped."""

    def spellings(self) -> Mapping[str, str]:
        """The client's names for the fields of `params`, where each prompt has its own."""
        return {}


def listed_prompts(field: str, given: Any, most: int = MAX_PROMPTS) -> tuple[list[dict[str, Any]], bool]:
    """Each prompt as the engine takes it, and whether they came as a batch. The engine checks the token ids."""
    valid = isinstance(given, str) or (isinstance(given, list) and given)
    check.that(valid, field, "a string, token ids, or a list of either", given)
    batched = isinstance(given, list) and isinstance(given[0], str | list)
    prompts = given if batched else [given]
    if len(prompts) > most:
        raise RequestError(f"{field} has {len(prompts)} prompts, more than the limit of {most}", field)
    for index, prompt in enumerate(prompts):
        check.that(isinstance(prompt, str | list), f"{field}[{index}]", "a string or token ids", prompt)
    return [{"prompt" if isinstance(one, str) else "prompt_token_ids": one} for one in prompts], batched


async def run_batch(
    service: Service, context: RequestContext, jobs: Sequence[PromptJob], field: str, stream: bool
) -> AsyncGenerator[dict[int, RequestOutput], None]:
    """Gives the outputs that have changed, by prompt. Without `stream`, there is one item, with all of them.

    Nothing comes before every prompt is accepted. The first failure aborts the rest. `field` holds the prompts.
    """
    _check_lists([job.params for job in jobs])
    context.reserve(sum(job.params.n for job in jobs))
    updated: dict[int, RequestOutput] = {}
    failures: list[Exception] = []
    changed = asyncio.Event()
    unfinished = set(range(len(jobs)))

    async def follow(index: int, job: PromptJob) -> None:
        try:
            with naming_prompt(field, index, len(jobs)), respelling(job.spellings()):
                outputs = service.complete(job.prompt, job.params, job.id, job.priority, stream and not job.scores_only)
                async with contextlib.aclosing(outputs):
                    async for output in outputs:
                        if output.finished or _is_scored(output):
                            updated[index] = _unanswered(output) if job.scores_only else output
                            changed.set()
                        if output.finished:
                            context.note(updated[index])
                            unfinished.remove(index)
        except Exception as error:
            failures.append(error)
            changed.set()

    tasks = [asyncio.create_task(follow(index, job)) for index, job in enumerate(jobs)]
    try:
        while unfinished or updated or failures:
            await changed.wait()
            changed.clear()
            if failures:
                raise failures[0]
            if not unfinished or (stream and all(service.requests.submitted(jobs[index].id) for index in unfinished)):
                latest = dict(sorted(updated.items()))
                updated.clear()
                yield latest
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)


def prompt_scores(output: RequestOutput) -> Sequence[Logprobs | None]:
    """Has an entry for each token of the prompt: None for the first, and for those that an abort left out."""
    scores = output.prompt_logprobs or []
    return chained(scores, [None] * (len(output.prompt_token_ids) - len(scores)))


def _check_lists(params: Sequence[SamplingParams]) -> None:
    for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
        total = sum(len(getattr(one, name) or ()) for one in params)
        check.that(total <= MAX_LISTED_TOKENS, name, f"at most {MAX_LISTED_TOKENS} tokens over all prompts", total)


@contextlib.contextmanager
def naming_prompt(field: str, index: int, count: int) -> Iterator[None]:
    """Makes a refusal name the prompt that it is about, which is number `index` of the `count` in `field`."""
    try:
        yield
    except RequestError as error:
        place = f"{field}[{index}]" if count > 1 else field
        message = f"{place}: {error}" if count > 1 else str(error)
        if error.field in (None, "prompt", "prompt_token_ids", "a prompt's token id"):
            raise RequestError(message, place) from None
        raise RequestError(message, "rid" if error.field == "request_id" else error.field) from None


def _is_scored(output: RequestOutput) -> bool:
    """One of the `n` answers may begin before the first, which scores the prompt, has read all of it."""
    return output.prompt_logprobs is None or len(output.prompt_logprobs) == len(output.prompt_token_ids)


def _unanswered(output: RequestOutput) -> RequestOutput:
    answers = [
        CompletionOutput(one.index, "", [], finish_reason="abort" if one.finish_reason == "abort" else "length")
        for one in output.outputs
    ]
    return dataclasses.replace(output, outputs=answers)
