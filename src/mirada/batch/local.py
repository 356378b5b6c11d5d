"""Answers from an engine in this process."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from mirada.batch import asking
from mirada.batch.flow import Memory
from mirada.batch.records import Item, JobError, Json, Row, Task, usage
from mirada.batch.shelf import Shelf, size_of
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.async_llm import AsyncLLM
from mirada.engine.mailbox import Mailbox
from mirada.families.replies import Content, Reasoning
from mirada.media.sources import content_of
from mirada.media.urls import is_web_url
from mirada.prompt.draft import Draft
from mirada.prompt.inputs import Chat

FORGET_EVERY = 128  # items
RECORDINGS_AT_ONCE = 16
FILE_TO_SAMPLES = 16  # about how much larger a compressed recording is once it is decoded

T = TypeVar("T")


class LocalAnswerer(AsyncLLM):
    def __init__(self, model: str, task: Task, shelf: Shelf | None = None, **settings: Any) -> None:
        # A job sees most files once, so this cache would only fill the memory.
        super().__init__(model, **{"mm_processor_cache_gb": 0, **settings})
        self._task, self._memory, self._begun = task, Memory(), itertools.count(1)
        self._shelf = shelf or Shelf(self.settings.limits)
        self.width = RECORDINGS_AT_ONCE if self._layout.speech else 2 * self._most_running
        try:
            asking.check_task(task, bool(self._layout.speech))
            if self._layout.embeds:
                raise JobError("this model embeds: give it lines for /v1/embeddings in OpenAI's batch format")
            sampling = self._defaults.sampling | asking.sampling_for(task)
            if task.schema is not None:
                sampling["structured_outputs"] = {"json": task.schema}
            self._params = self._checked(SamplingParams(**sampling), 0)
            compiling = self._compile(self._params)
            self._grammar = compiling.result() if compiling else None
        except BaseException:
            self.close()
            raise

    async def answer(self, item: Item) -> Row:
        # Finished prompts would come to touch all of a CPU's KV memory. What items share is soon cached again.
        if next(self._begun) % FORGET_EVERY == 0 and not self._on_gpu:
            await self.reset_prefix_cache()
        if self._layout.speech:
            return await self._transcribed(item)
        async with (
            self._shelf.lending(item.sources) as files,
            asking.explaining(item, files, self.settings.limits),
        ):
            output = await self._output(asking.messages_for(item, self._task, files))
        answer, reader = output.outputs[0], self._replies.reader(output.prompt or "", ())
        pieces = [*reader.feed(answer.text), *reader.finish()]
        return Row(
            text="".join(piece.text for piece in pieces if isinstance(piece, Content)),
            reasoning="".join(piece.text for piece in pieces if isinstance(piece, Reasoning)) or None,
            finish_reason=answer.finish_reason,
            error=asking.failure(answer.finish_reason, answer.stop_reason),
            warnings=asking.warnings_for(item, output.media),
            usage=usage(len(output.prompt_token_ids), len(answer.token_ids)),
            timings=output.timings,
        )

    async def _output(self, messages: list[Json]) -> RequestOutput:
        """As `chat`, but it waits for memory between planning the media and decoding it."""

        def plan() -> Draft:
            draft = self._prompts.draft(self._prompts.parse(Chat(messages=messages)))
            if self._memory.is_full:
                draft.shed()
            return draft

        draft = await self._pooled(plan)
        async with self._memory.holding(draft.media_bytes):
            prompt, mailbox = await self._pooled(draft.finish), Mailbox()
            self._loop.submit([self._request(prompt, draft.timings, self._params, self._grammar, mailbox.put, 0)])
            return await mailbox.take()

    async def _transcribed(self, item: Item) -> Row:
        source, options = asking.recording_of(item), asking.transcription_options(item, self._task)
        content = await self._pooled(lambda: content_of(source, self.settings.limits), is_web_url(source))
        async with self._memory.holding(FILE_TO_SAMPLES * size_of(content)):
            [result] = [result async for result in self.transcribe(content, stream=False, **options)]
        used = usage(result.num_prompt_tokens, result.num_output_tokens) | {"seconds": result.duration}
        return Row(text=result.text, finish_reason="stop", warnings=result.warnings, usage=used, timings=result.timings)

    async def _pooled(self, work: Callable[[], T], downloads: bool = False) -> T:
        return await asyncio.wrap_future(self._in_pool(work, downloads))
