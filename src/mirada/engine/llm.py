"""The blocking interface: a list of prompts in, a list of answers out."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.outputs import EmbeddingRequestOutput, RequestOutput
from mirada.core.prompt import Prompt
from mirada.core.sampling import SamplingParams
from mirada.engine.embedding import EMBED, as_embedding, embedding_layout, truncation
from mirada.engine.feed import Feed, naming
from mirada.engine.grammar import Grammar
from mirada.engine.request import Listener, Request
from mirada.engine.transcription.records import Transcription
from mirada.engine.transcription.tasks import wait_for
from mirada.engine.transcription.transcriber import Transcriber
from mirada.prompt.embedding import ToEmbed
from mirada.prompt.inputs import Chat, Parsed, as_request, is_conversation

PromptInput = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


class LLM(Transcriber):
    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """Answers in the order of the prompts. A lower priority goes first. A bad prompt raises before any runs."""
        _refuse_adapters(lora_request)
        listed = list(prompts) if isinstance(prompts, list | tuple) else [prompts]
        return self._answer(listed, sampling_params, priority, use_tqdm)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        lora_request: None = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation in OpenAI's form or a list of them."""
        _refuse_adapters(lora_request)
        several = isinstance(messages, list | tuple) and messages and isinstance(messages[0], list | tuple)
        chats = [
            Chat(
                messages=conversation,
                tools=tools,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                chat_template=chat_template,
                chat_template_kwargs=chat_template_kwargs,
                mm_processor_kwargs=mm_processor_kwargs,
                media_io_kwargs=media_io_kwargs,
                cache_salt=cache_salt,
            )
            for conversation in (messages if several else [messages])
        ]
        return self._answer(chats, sampling_params, priority, use_tqdm)

    def embed(
        self,
        prompts: PromptInput | Sequence[int] | Sequence[PromptInput | Sequence[int]],
        *,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, which is one text or one image. A bad prompt raises before any runs."""
        layout = embedding_layout(self._layout, self._checkpoint.name)
        most = truncation(layout, truncate_prompt_tokens, tokenization_kwargs)
        several = isinstance(prompts, list | tuple) and not (prompts and is_int(prompts[0]))
        inputs = [ToEmbed(prompt, most) for prompt in (prompts if several else [prompts])]
        return list(map(as_embedding, self._answer(inputs, EMBED, priority, use_tqdm)))

    def transcribe(self, audio: Any, **options: Any) -> Transcription:
        """`audio` is a path, URL, bytes or (samples, rate), of any length. See `TranscriptionOptions`."""

        async def whole() -> Transcription:
            [result] = [result async for result in self._transcribe(audio, options, streamed=False)]
            return result

        return wait_for(whole())

    def plan(self, prompts: Any, **chat_options: Any) -> Any:
        """What a prompt, or a conversation with the options of `chat`, would cost. A list gives a list of plans."""
        if is_conversation(prompts) or not isinstance(prompts, list | tuple):
            return self._prompts.plan(as_request(prompts, chat_options))
        plans = []
        for index, prompt in enumerate(prompts):
            with naming(index, len(prompts)):
                plans.append(self._prompts.plan(as_request(prompt, chat_options)))
        return plans

    def reset_prefix_cache(self) -> bool:
        return self._reset_prefix_cache()

    def reset_mm_cache(self) -> None:
        """Forgets the media seen so far, and its uuids. What is in `cache_dir` stays."""
        self._reset_mm_cache()

    def start_expert_distribution_record(self) -> None:
        """Counts the tokens that choose each expert. Meanwhile no step is replayed, which is slower."""
        self._count_experts(True)

    def stop_expert_distribution_record(self) -> None:
        self._count_experts(False)

    def dump_expert_distribution_record(self) -> dict[str, Any]:
        """The counts since the last dump, as JSON values. Saved, they serve as `eplb_config.initial_record`."""
        return self._dump_experts()

    def _answer(self, inputs: Sequence[Any], params: Params, priority: Any, progress: bool) -> list[RequestOutput]:
        self._loop.check_health()
        all_params = _for_each("sampling_params", params, len(inputs))
        priorities = _for_each("priority", 0 if priority is None else priority, len(inputs))
        parsed: list[Parsed] = []
        grammars: list[Grammar | None] = []
        sent: dict[Any, Any] = {}
        for index, given in enumerate(inputs):
            with naming(index, len(inputs)):
                all_params[index] = self._checked(all_params[index], priorities[index])
                parsed.append(self._prompts.parse(given, sent))
                compiling = self._compile(all_params[index])
                grammars.append(compiling.result() if compiling else None)

        def start(index: int, prompt: Prompt, listener: Listener) -> Request:
            timings = parsed[index].timings
            return self._request(prompt, timings, all_params[index], grammars[index], listener, priorities[index])

        feed = Feed(self._loop, self._in_pool, self._prompts, parsed, most_open=2 * self._most_running)
        outputs: dict[int, RequestOutput] = {}
        with _progress(len(inputs), progress) as advance, contextlib.closing(feed):
            feed.check_all()
            for index, output in feed.outputs(sorted(range(len(inputs)), key=priorities.__getitem__), start):
                outputs[index] = output
                advance()
        return [outputs[index] for index in range(len(inputs))]


def _refuse_adapters(lora_request: object) -> None:
    """Scripts that are written for many models pass it even when there is none."""
    check.that(lora_request is None, "lora_request", "None, since there is no LoRA here", lora_request)


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    check.that(len(values) == count, f"the length of {name}", f"{count}, as for the prompts", len(values))
    return values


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
