"""Answers from an engine in this process."""

import asyncio
import itertools
from typing import Any, Self

from mirada.batch import asking
from mirada.batch.file_cache import FileCache
from mirada.batch.flow import MemoryBudget
from mirada.batch.models.recordings import RECORDINGS_AT_ONCE, RecordingReader
from mirada.batch.records import Item, JobError, Json, Row, Task, usage
from mirada.core.adapters import LoRARequest
from mirada.core.outputs import RequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.engine import Engine
from mirada.engine.generation import GenerateTask
from mirada.output.replies import Content, Reasoning
from mirada.prompt.inputs import Chat
from mirada.prompt.planned import PlannedPrompt
from mirada.tasks.async_request import AsyncRequest

ITEMS_BETWEEN_RESETS = 128


class LocalAnswerer:
    def __init__(self, model: str, task: Task, file_cache: FileCache | None = None, **settings: Any) -> None:
        # A job sees most files once, so this cache would only fill the memory.
        self.engine = Engine(model, **{"mm_processor_cache_gb": 0, **settings})
        self._recordings = RecordingReader(self.engine)
        self._task = task
        self._limits = self.engine.settings.limits
        self._file_cache = file_cache or FileCache(self._limits)
        self._memory = MemoryBudget()
        self._begun = itertools.count(1)
        self.max_in_flight = RECORDINGS_AT_ONCE if self.engine.layout.speech else 2 * self.engine.max_running
        self._adapter = LoRARequest(task.lora, 1, task.lora) if task.lora else None
        try:
            if adapter := self.engine.prompts.adapter_for(self._adapter):
                # The job file has its digest, so every row must have it, even if its files are written meanwhile.
                self.engine.prompts.find_adapter = lambda request: adapter
            self._generate_task = _generate_task(self.engine, task)
        except BaseException:
            self.engine.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.engine.close()

    async def answer(self, item: Item) -> Row:
        # Finished prompts would come to touch all of a CPU's KV memory. What items share is soon cached again.
        if next(self._begun) % ITEMS_BETWEEN_RESETS == 0 and not self.engine.on_gpu:
            await asyncio.to_thread(self.engine.reset_prefix_cache)
        if self.engine.layout.speech:
            return await self._transcribed(item)
        async with (
            self._file_cache.opened(item.sources) as files,
            asking.explaining(item, files, self._limits),
        ):
            output = await self._output(asking.messages_for(item, self._task, files))
        answer = output.outputs[0]
        reader = self.engine.replies.reader(output.prompt or "", ())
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
        """It waits for memory between planning the media and decoding it."""

        def plan() -> PlannedPrompt:
            chat = Chat(messages=messages, lora_request=self._adapter)
            planned = self.engine.prompts.plan_prompt(self.engine.prompts.parse(chat))
            if self._memory.is_full:
                planned.release_files()
            return planned

        planned = await asyncio.wrap_future(self.engine.run_in_pool(plan))
        async with self._memory.holding(planned.media_bytes):
            return await AsyncRequest(self.engine, self._generate_task).run(planned)

    async def _transcribed(self, item: Item) -> Row:
        options = asking.transcription_options(item, self._task) | {"lora_request": self._adapter}
        row = await self._recordings.row(item, options | {"task": "translate" if self._task.translate else None})
        row.json = asking.timed_segments(row.json["segments"])
        return row


def _generate_task(engine: Engine, task: Task) -> GenerateTask:
    """All of a job's requests share it. Raises if the model cannot do the job, or if its schema is bad."""
    asking.check_task(task, bool(engine.layout.speech))
    if engine.layout.embeds:
        raise JobError("this model embeds: give it lines for /v1/embeddings in OpenAI's batch format")
    sampling = engine.defaults.sampling | asking.sampling_for(task)
    if task.schema is not None:
        sampling["structured_outputs"] = {"json": task.schema}
    generate_task = GenerateTask(engine, SamplingParams(**sampling))
    if generate_task.compiling:
        generate_task.compiling.result()
    return generate_task
