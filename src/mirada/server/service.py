"""The engine as the routes use it."""

import os
import time
from typing import Any

from mirada.core.checks import show
from mirada.engine.async_llm import AsyncLLM
from mirada.families.replies import ReplyFormat
from mirada.server.errors import HttpError
from mirada.server.settings import ServerSettings

# In Python, media may come from anywhere. A client's may not.
_GUARDS: dict[str, Any] = {"allowed_local_media_path": "", "allowed_media_domains": []}


class Service(AsyncLLM):
    def __init__(self, model: str | os.PathLike[str], server: ServerSettings, **settings: Any) -> None:
        super().__init__(model, **_GUARDS | {name: value for name, value in settings.items() if value is not None})
        self.server, self.started = server, int(time.time())
        self.names = server.served_model_name or [os.fspath(model)]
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
