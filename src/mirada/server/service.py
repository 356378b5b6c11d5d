"""What the routes share: the engine, its clients, and the server's settings."""

import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from mirada.core.adapters import LoRARequest
from mirada.core.checks import show
from mirada.core.errors import RequestError, SettingError
from mirada.core.sampling import SamplingParams
from mirada.core.timings import Timings
from mirada.engine.engine import Engine
from mirada.prompt.inputs import Parsed
from mirada.prompt.media.items import MediaInput
from mirada.prompt.messages import require_modality
from mirada.server.errors import HttpError
from mirada.server.settings import MEDIA_GUARDS, ServerSettings
from mirada.tasks.async_engine import AsyncEngine, OutputStream
from mirada.tasks.transcription.transcriber import Transcriber


@dataclass(frozen=True)
class RawPrompt:
    """A prompt without a template. Unlike the engine's dict, it lets each media item have a name and options."""

    fields: Mapping[str, Any]
    """Some of PROMPT_KEYS, other than media."""
    media: Sequence[MediaInput] = ()
    add_special_tokens: bool = True


class Service:
    def __init__(self, model: str | os.PathLike[str], server: ServerSettings, **settings: Any) -> None:
        given = {name: value for name, value in settings.items() if value is not None}
        self.model = os.fspath(model)
        self.names = server.served_model_name or [self.model]
        self.adapters = server.adapters()
        if both := self.adapters.keys() & self.names:
            raise SettingError(f"lora_modules gives an adapter the model's own name, {show(min(both))}")
        if self.adapters:
            given["enable_lora"] = True
        self.engine = Engine(model, **MEDIA_GUARDS | given)
        self._check_adapters()
        self.requests = AsyncEngine(self.engine, compact=True)
        self.transcriber = Transcriber(self.engine)
        self.server = server
        self.started = int(time.time())
        self.queues_downloads = True
        """Whether downloads count against the queue as bodies do. If not, they take turns, as they do in Python."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.engine.close()

    def _check_adapters(self) -> None:
        """A bad one stops the start, and not its first request."""
        try:
            for adapter in self.adapters.values():
                self.engine.prompts.adapter_for(adapter)
        except RequestError as error:
            self.close()
            raise SettingError(str(error)) from None

    def adapter_for(self, asked: str | None) -> LoRARequest | None:
        """None for a name of the model itself. Raises as `name_for` does."""
        return self.adapters.get(self.name_for(asked))

    def name_for(self, asked: str | None) -> str:
        """The model's name in a reply. Raises a 404 for a model that is not served."""
        if asked and asked not in self.names and asked not in self.adapters:
            message = f"this server has the model {show(self.names[0])}, not {show(asked)}"
            raise HttpError(404, message, "model", "model_not_found")
        return asked or self.names[0]

    def require_chat(self, messages: object) -> None:
        layout = self.engine.layout
        if layout.speech and layout.cross_attends:
            raise RequestError("this model transcribes speech and cannot chat; use /v1/audio/transcriptions", "model")
        if layout.speech and _is_plain_text(messages):
            raise RequestError("this model transcribes speech; send audio, or use /v1/audio/transcriptions", "messages")

    def language_name(self, code: str | None) -> str:
        return self.transcriber.speech.languages.get(code or "", "unknown")

    def complete(
        self, prompt: RawPrompt, params: SamplingParams, name: str, priority: int, stream: bool
    ) -> OutputStream:
        for item in prompt.media:
            require_modality(self.engine.layout, item.modality, item.name)
        parsed = Parsed(prompt.fields, prompt.media, prompt.add_special_tokens, Timings())
        return self.requests.generate(parsed, params, name, priority=priority, stream=stream)


def _is_plain_text(messages: object) -> bool:
    """Whether the content of every message is a string. The engine checks them later."""
    return isinstance(messages, list) and all(
        isinstance(message, dict) and isinstance(message.get("content"), str) for message in messages
    )
