"""The engine as the routes use it."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import RequestError
from mirada.core.sampling import SamplingParams
from mirada.core.timings import Timings
from mirada.engine.async_llm import AsyncLLM, Stream
from mirada.engine.logprobs import PackedLogprobs
from mirada.families.replies import ReplyFormat
from mirada.prompt.inputs import Chat, Parsed
from mirada.prompt.items import MediaInput
from mirada.prompt.messages import require_modality
from mirada.server.errors import HttpError
from mirada.server.settings import ServerSettings

# In Python, media may come from anywhere. A client's may not.
_GUARDS: dict[str, Any] = {"allowed_local_media_path": "", "allowed_media_domains": []}


@dataclass(frozen=True)
class RawPrompt:
    """A prompt without a template. Unlike the engine's dict, it lets each media item have a name and options."""

    fields: Mapping[str, Any]
    """Some of PROMPT_KEYS, other than media."""
    media: Sequence[MediaInput] = ()
    add_special_tokens: bool = True


class Service(AsyncLLM):
    _logprob_list = PackedLogprobs
    queues_downloads = True
    """Whether downloads count against the queue as bodies do. If not, they take turns, as they do in Python."""

    def __init__(self, model: str | os.PathLike[str], server: ServerSettings, **settings: Any) -> None:
        super().__init__(model, **_GUARDS | {name: value for name, value in settings.items() if value is not None})
        self.server, self.started = server, int(time.time())
        self.names = server.served_model_name or [os.fspath(model)]
        self.model, self.vocabulary, self.layout = os.fspath(model), self._vocabulary, self._prompts.options.layout
        self.context = self._prompts.room.context
        self.sampling_defaults = self._defaults.sampling
        """The fields of `SamplingParams` that the checkpoint sets."""

    @property
    def replies(self) -> ReplyFormat:
        return self._replies

    def name_for(self, asked: str | None) -> str:
        """The model's name in a reply. Raises a 404 for a model that is not served."""
        if asked and asked not in self.names:
            message = f"this server has the model {show(self.names[0])}, not {show(asked)}"
            raise HttpError(404, message, "model", "model_not_found")
        return asked or self.names[0]

    def require_chat(self) -> None:
        if self.layout.speech:
            raise RequestError("this model transcribes speech and cannot chat; use /v1/audio/transcriptions", "model")

    def language_name(self, code: str | None) -> str:
        return self._speech.languages.get(code or "", "unknown")

    def complete(self, prompt: RawPrompt, params: SamplingParams, name: str, priority: int, stream: bool) -> Stream:
        for item in prompt.media:
            require_modality(self.layout, item.modality, item.name)
        parsed = Parsed(prompt.fields, prompt.media, prompt.add_special_tokens, Timings())
        return self._stream(parsed, params, name, priority, stream)

    def has_accepted(self, name: str) -> bool:
        """Whether this unfinished request has passed every check."""
        return name in self._open and self._open[name].request is not None

    async def abort_all(self) -> None:
        for name in list(self._open):
            await self.abort(name)

    async def chat_token_ids(self, chat: Chat) -> list[int]:
        """As they are billed, whether they fit the context or not."""
        return await self._off_the_loop(
            chat, lambda parsed, go_on: self._prompts.draft(parsed, go_on, planning=True).token_ids()
        )
