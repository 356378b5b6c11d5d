"""The blocking interface: a list of prompts in, a list of answers out."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import MiradaError, RequestError
from mirada.core.outputs import RequestOutput
from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.core.timings import Timings
from mirada.engine.engine import Engine
from mirada.engine.feed import HELD_MEDIA_BYTES, Feed
from mirada.engine.request import Listener, Request
from mirada.prompt.draft import Draft
from mirada.prompt.inputs import Chat, as_request, is_conversation

PromptInput = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(Engine):
    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Answers in the order of the prompts. A lower priority goes first. A bad prompt raises before any runs."""
        listed = list(prompts) if isinstance(prompts, list | tuple) else [prompts]
        return self._answer(listed, sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation in OpenAI's form or a list of them."""
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        chats = [
            Chat(
                messages=conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                media_io_kwargs=media_io_kwargs,
            )
            for conversation in (messages if several else [messages])
        ]
        return self._answer(chats, sampling_params, priority, use_tqdm)

    def plan(self, prompts: Any, **chat_options: Any) -> Any:
        """What a prompt, or a conversation with the options of `chat`, would cost. A list gives a list of plans."""
        if is_conversation(prompts) or not isinstance(prompts, list | tuple):
            return self._prompts.draft(as_request(prompts, chat_options)).report()
        plans = []
        for index, prompt in enumerate(prompts):
            with _naming(index, len(prompts)):
                plans.append(self._prompts.draft(as_request(prompt, chat_options)).report())
        return plans

    def reset_prefix_cache(self) -> bool:
        return self._reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        """Forgets the media seen so far, and its uuids. What is in `cache_dir` stays."""
        self._reset_mm_cache()

    def _answer(self, inputs: Sequence[Any], params: Params, priority: Any, progress: bool) -> list[RequestOutput]:
        self._loop.check_health()
        all_params = _for_each("sampling_params", params, len(inputs))
        priorities = _for_each("priority", 0 if priority is None else priority, len(inputs))
        # Every prompt is planned once to check it. Those that would not fit in memory are planned again in their turn.
        drafts: dict[int, Draft] = {}
        sizes, held = [], 0
        for index, given in enumerate(inputs):
            with _naming(index, len(inputs)):
                all_params[index] = self._checked(all_params[index], priorities[index])
                draft = self._prompts.draft(given)
                if len(inputs) > 1:
                    draft.check()
            sizes.append(draft.media_bytes)
            if held + sizes[-1] <= HELD_MEDIA_BYTES or not (drafts and sizes[-1]):
                drafts[index], held = draft, held + sizes[-1]

        def prepare(index: int) -> tuple[Prompt, Timings]:
            with _naming(index, len(inputs)):
                draft = drafts.pop(index, None) or self._prompts.draft(inputs[index])
                return draft.finish(), draft.timings

        def start(index: int, prepared: tuple[Prompt, Timings], listener: Listener) -> Request:
            return self._request(*prepared, all_params[index], listener, priorities[index])

        order = sorted(range(len(inputs)), key=priorities.__getitem__)
        feed = Feed(self._loop, self._in_pool, sizes, 2 * self._budgets.sequences, prepare, start)
        outputs: dict[int, RequestOutput] = {}
        with _progress(len(inputs), progress) as advance, contextlib.closing(feed.outcomes(order)) as outcomes:
            for index, outcome in outcomes:
                if isinstance(outcome, MiradaError):
                    with _naming(index, len(inputs)):
                        raise outcome
                outputs[index] = outcome
                advance()
        return [outputs[index] for index in range(len(inputs))]


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    check.that(len(values) == count, f"the length of {name}", f"{count}, as for the prompts", len(values))
    return values


@contextlib.contextmanager
def _naming(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"prompt {index}: " * (count > 1) + str(error), error.field) from None


@contextlib.contextmanager
def _progress(total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    if not (wanted and total > 1 and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("Answering", total=total)
        yield lambda: bar.advance(task)
