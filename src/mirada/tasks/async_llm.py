"""The asyncio interface: answers stream, and can be aborted."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from typing import Any

from mirada.core.adapters import LoRARequest
from mirada.core.outputs import EmbeddingRequestOutput
from mirada.core.sampling import SamplingParams
from mirada.engine.embedding import EmbedTask
from mirada.prompt.embedding import ToEmbed
from mirada.prompt.inputs import Chat, as_request, with_adapter
from mirada.tasks.async_engine import AsyncEngine, OutputStream
from mirada.tasks.base import BaseLLM
from mirada.tasks.transcription.transcriber import TranscriptionStream


class AsyncLLM(BaseLLM):
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """`model` is a hub name or a folder. The settings are those of `mirada.core.config.settings.Settings`."""
        super().__init__(model, **settings)
        self._requests = AsyncEngine(self.engine)

    def generate(
        self,
        prompt: str | Mapping[str, Any],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        stream: bool = True,
        lora_request: LoRARequest | None = None,
    ) -> OutputStream:
        """Each output holds the whole answer so far; with `stream=False`, only the finished one is given.
        Closing the stream, or cancelling its reader, aborts the request."""
        prompt = with_adapter(prompt, lora_request)
        return self._requests.generate(prompt, sampling_params, request_id, priority=priority, stream=stream)

    def chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        priority: int = 0,
        stream: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        mm_processor_kwargs: Mapping[str, Any] | None = None,
        media_io_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        lora_request: LoRARequest | None = None,
    ) -> OutputStream:
        chat = Chat(
            messages=messages,
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
            mm_processor_kwargs=mm_processor_kwargs,
            media_io_kwargs=media_io_kwargs,
            cache_salt=cache_salt,
            lora_request=lora_request,
        )
        return self._requests.generate(chat, sampling_params, request_id, priority=priority, stream=stream)

    async def embed(
        self,
        prompt: str | Mapping[str, Any] | Sequence[int] | Chat,
        request_id: str | None = None,
        *,
        truncate_prompt_tokens: int | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        priority: int = 0,
        lora_request: LoRARequest | None = None,
    ) -> EmbeddingRequestOutput:
        """Of one text or one image. Calls that overlap are batched. Cancelling one aborts it."""
        task = EmbedTask(self.engine.layout, self.engine.checkpoint.name)
        to_embed = ToEmbed(prompt, task.truncation(truncate_prompt_tokens, tokenization_kwargs), lora_request)
        return await self._requests.embed(to_embed, task, request_id, priority=priority)

    def transcribe(self, audio: Any, *, stream: bool = True, **options: Any) -> TranscriptionStream:
        """As `LLM.transcribe`. The first output comes once the audio is read, and one more after each window.
        Closing the stream, or cancelling its reader, aborts the work."""
        return self._transcriber.stream(audio, options, only_finished=not stream)

    async def plan(self, prompt: Any, **chat_options: Any) -> dict[str, Any]:
        """What a prompt, or a conversation with the options of `chat`, would cost."""
        return await self._requests.plan(as_request(prompt, chat_options))

    async def abort(self, request_id: str) -> None:
        """The request's stream ends with the finish reason "abort". An unknown id is ignored."""
        self._requests.abort(request_id)

    async def check_health(self) -> None:
        """Raises `EngineStoppedError` if the engine can answer no more."""
        self.engine.check_health()

    async def reset_prefix_cache(self) -> bool:
        await asyncio.to_thread(self.engine.reset_prefix_cache)
        return True

    async def reset_mm_cache(self) -> None:
        await asyncio.to_thread(self.engine.reset_mm_cache)

    async def start_expert_distribution_record(self) -> None:
        await asyncio.to_thread(self.engine.count_experts, True)

    async def stop_expert_distribution_record(self) -> None:
        await asyncio.to_thread(self.engine.count_experts, False)

    async def dump_expert_distribution_record(self) -> dict[str, Any]:
        return await asyncio.to_thread(self.engine.dump_expert_record)
