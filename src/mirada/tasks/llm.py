"""The blocking interface: a list of prompts in, a list of answers out."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from mirada.core.adapters import LoRARequest
from mirada.core.checks import check_request as check
from mirada.core.checks import is_int
from mirada.core.outputs import EmbeddingRequestOutput, RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.embedding import EmbedTask
from mirada.engine.generation import GenerateTask
from mirada.engine.request import EngineTask, OutputT
from mirada.prompt.embedding import ToEmbed
from mirada.prompt.inputs import Chat, as_request, is_conversation, with_adapter
from mirada.tasks.base import BaseLLM
from mirada.tasks.coroutines import run_blocking
from mirada.tasks.documents.records import DocumentFormat
from mirada.tasks.feed import Feed, FeedEntry, naming_prompt
from mirada.tasks.transcription.records import Transcription

PromptInput = str | Mapping[str, Any]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None


class LLM(BaseLLM):
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """`model` is a hub name or a folder. The settings are those of `mirada.core.config.settings.Settings`."""
        super().__init__(model, **settings)
        self._request_ids = itertools.count()

    def generate(
        self,
        prompts: PromptInput | Sequence[PromptInput],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """Answers in the order of the prompts. A lower priority goes first. A bad prompt raises before any runs."""
        listed = list(prompts) if isinstance(prompts, list | tuple) else [prompts]
        return self._generate(_with_adapters(listed, lora_request), sampling_params, priority, use_tqdm)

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
        lora_request: Adapters = None,
    ) -> list[RequestOutput]:
        """As `generate`, for one conversation in OpenAI's form or a list of them."""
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
        return self._generate(_with_adapters(chats, lora_request), sampling_params, priority, use_tqdm)

    def embed(
        self,
        prompts: PromptInput | Sequence[int] | Sequence[PromptInput | Sequence[int]],
        *,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
        lora_request: Adapters = None,
    ) -> list[EmbeddingRequestOutput]:
        """A vector for each prompt, which is one text or one image. A bad prompt raises before any runs."""
        task = EmbedTask(self.engine.layout, self.engine.checkpoint.name)
        truncation = task.truncation(truncate_prompt_tokens, tokenization_kwargs)
        several = isinstance(prompts, list | tuple) and not (prompts and is_int(prompts[0]))
        listed: list[Any] = list(prompts) if several else [prompts]
        adapters = _for_each("lora_request", lora_request, len(listed))
        inputs = [ToEmbed(prompt, truncation, adapter) for prompt, adapter in zip(listed, adapters, strict=True)]
        return self._run(inputs, lambda index: task, priority, use_tqdm)

    def transcribe(self, audio: Any, **options: Any) -> Transcription:
        """`audio` is a path, URL, bytes or (samples, rate), of any length. See `TranscriptionOptions`."""
        return run_blocking(self._transcriber.transcribe(audio, options))

    def convert(
        self,
        documents: Any,
        *,
        format: DocumentFormat = "markdown",
        pages: str | int | Sequence[int | str] | None = None,
        dpi: int | None = None,
        prompt: str | None = None,
        max_tokens: int | None = None,
        use_tqdm: bool = True,
    ) -> Any:
        """The `ConvertedDocument` of a PDF or a scan, which is a path, URL, bytes or picture.

        A list or a folder gives a list.
        A file that does not open raises before any page runs. A page that fails is logged, and has an `error`.
        """
        from mirada.tasks.documents.converter import ConversionOptions
        from mirada.tasks.documents.whole import DocumentBatch, is_folder

        is_list = isinstance(documents, list | tuple)
        several = is_list or is_folder(documents, self.engine.settings.limits)
        options = ConversionOptions(prompt=prompt, dpi=dpi, max_tokens=max_tokens)
        batch = DocumentBatch(self.engine, documents if is_list else [documents], format, pages, options)
        with _progress_bar(batch.page_count, use_tqdm) as advance:
            conversions = run_blocking(batch.run(advance))
        return conversions if several else conversions[0]

    def plan(self, prompts: Any, **chat_options: Any) -> Any:
        """What a prompt, or a conversation with the options of `chat`, would cost. A list gives a list of plans."""
        if is_conversation(prompts) or not isinstance(prompts, list | tuple):
            return self.engine.prompts.plan(as_request(prompts, chat_options))
        plans = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                plans.append(self.engine.prompts.plan(as_request(prompt, chat_options)))
        return plans

    def reset_prefix_cache(self) -> bool:
        self.engine.reset_prefix_cache()
        return True

    def reset_mm_cache(self) -> None:
        """Forgets the media seen so far, and its uuids. What is in `cache_dir` stays."""
        self.engine.reset_mm_cache()

    def start_expert_distribution_record(self) -> None:
        """Counts the tokens that choose each expert. Meanwhile no step is replayed, which is slower."""
        self.engine.count_experts(True)

    def stop_expert_distribution_record(self) -> None:
        self.engine.count_experts(False)

    def dump_expert_distribution_record(self) -> dict[str, Any]:
        """The counts since the last dump, as JSON values. Saved, they serve as `eplb_config.initial_record`."""
        return self.engine.dump_expert_record()

    def _generate(
        self, prompts: Sequence[Any], params: Params, priority: Any, show_progress: bool
    ) -> list[RequestOutput]:
        all_params = _for_each("sampling_params", params, len(prompts))
        # Prompts that share their parameters share a task, so the parameters are checked only once.
        tasks: dict[int, GenerateTask] = {}

        def task_for(index: int) -> GenerateTask:
            own = all_params[index]
            if id(own) not in tasks:
                tasks[id(own)] = GenerateTask(self.engine, own)
            return tasks[id(own)]

        return self._run(prompts, task_for, priority, show_progress)

    def _run(
        self,
        prompts: Sequence[Any],
        task_for: Callable[[int], EngineTask[OutputT]],
        priority: Any,
        show_progress: bool,
    ) -> list[OutputT]:
        """`task_for` takes a prompt's index."""
        self.engine.check_health()
        priorities = _for_each("priority", 0 if priority is None else priority, len(prompts))
        # A later prompt may name, by its uuid alone, media that an earlier prompt of this call has sent.
        sent_media: dict[Any, Any] = {}
        entries = []
        for index, prompt in enumerate(prompts):
            with naming_prompt(index, len(prompts)):
                check.integer("priority", priorities[index])
                task = task_for(index)
                parsed = self.engine.prompts.parse(prompt, sent_media)
                if task.compiling:
                    task.compiling.result()
                entries.append(FeedEntry(parsed, task, priorities[index]))

        feed = Feed(self.engine, entries, self._request_ids)
        outputs: dict[int, OutputT] = {}
        with _progress_bar(len(prompts), show_progress) as advance, contextlib.closing(feed):
            feed.check_all()
            for index, output in feed.outputs():
                outputs[index] = output
                advance()
        return [outputs[index] for index in range(len(prompts))]


def _with_adapters(prompts: Sequence[Any], adapters: Adapters) -> list[Any]:
    each = _for_each("lora_request", adapters, len(prompts))
    return [with_adapter(prompt, adapter) for prompt, adapter in zip(prompts, each, strict=True)]


def _for_each(name: str, value: Any, count: int) -> list[Any]:
    """An argument may have one value for all the prompts, or a list with one for each."""
    values = list(value) if isinstance(value, list | tuple) else [value] * count
    check.that(len(values) == count, f"the length of {name}", f"{count}, as for the prompts", len(values))
    return values


@contextlib.contextmanager
def _progress_bar(total: int, wanted: bool) -> Iterator[Callable[[], None]]:
    """Gives the function that advances the bar by one."""
    if not (wanted and total > 1 and sys.stderr.isatty()):
        yield lambda: None
        return
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, refresh_per_second=2) as bar:
        task = bar.add_task("Answering", total=total)
        yield lambda: bar.advance(task)
