"""The blocking interface: a list of prompts in, a list of answers out."""

import contextlib
import queue
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.errors import MiradaError, RequestError
from mirada.core.outputs import RequestOutput
from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.engine.engine import Engine
from mirada.engine.request import Request
from mirada.prompt.builder import Chat

PromptInput = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None

HELD_MEDIA_BYTES = 512 << 20  # processed media that one call keeps waiting, and again that it keeps running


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

    def reset_prefix_cache(self) -> bool:
        return self._reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        """Forgets the encoder's output for media seen so far."""
        self._reset_mm_cache()

    def _answer(self, inputs: Sequence[Any], params: Params, priority: Any, progress: bool) -> list[RequestOutput]:
        self._loop.check_health()
        all_params = _for_each("sampling_params", params, len(inputs))
        priorities = _for_each("priority", 0 if priority is None else priority, len(inputs))
        # Every prompt is built once to check it. Those that would not fit in memory are built again in their turn.
        built: dict[int, Prompt] = {}
        held = 0
        for index, given in enumerate(inputs):
            with _naming(index, len(inputs)):
                all_params[index] = self._checked(all_params[index], priorities[index])
                prompt = self._prompts.build(given)
            if held + prompt.media_bytes <= HELD_MEDIA_BYTES or not built:
                built[index], held = prompt, held + prompt.media_bytes

        ended: queue.SimpleQueue[tuple[int, RequestOutput | MiradaError]] = queue.SimpleQueue()

        def request_for(index: int) -> Request:
            with _naming(index, len(inputs)):
                prompt = built.pop(index, None) or self._prompts.build(inputs[index])
            return self._request(prompt, all_params[index], lambda last: ended.put((index, last)), priorities[index])

        upcoming = sorted(range(len(inputs)), key=lambda index: (priorities[index], index), reverse=True)
        running: dict[int, Request] = {}
        outputs: dict[int, RequestOutput] = {}
        try:
            with _progress(len(inputs), progress) as advance:
                while upcoming or running:
                    self._top_up(running, upcoming, request_for)
                    index, outcome = ended.get()
                    if isinstance(outcome, MiradaError):
                        with _naming(index, len(inputs)):
                            raise outcome
                    del running[index]
                    outputs[index] = outcome
                    advance()
        finally:
            for request in running.values():
                self._loop.abort(request)
        return [outputs[index] for index in range(len(inputs))]

    def _top_up(self, running: dict[int, Request], upcoming: list[int], request_for: Callable[[int], Request]) -> None:
        held, fresh = sum(request.prompt.media_bytes for request in running.values()), []
        while upcoming and len(running) < 2 * self._budgets.sequences and (held < HELD_MEDIA_BYTES or not running):
            index = upcoming.pop()
            running[index] = request_for(index)
            fresh.append(running[index])
            held += running[index].prompt.media_bytes
        self._loop.submit(fresh)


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
