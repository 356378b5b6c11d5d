"""Chooses who answers or plans: a server, this process's engine, that behind the server's routes, or a pool on Ray."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from mirada.batch.job import Answerer
from mirada.batch.records import Input, JobError, Json, Task
from mirada.batch.shelf import Shelf
from mirada.core.extras import require_extra
from mirada.core.settings import Settings

if TYPE_CHECKING:
    from mirada.batch.dry_run import Planner
    from mirada.batch.remote import RemoteAnswerer

DEFAULT_CONCURRENCY = 64
# The settings that change an answer by more than rounding. The rest may differ between the runs of one job.
_RECORDED = (
    *("revision", "tokenizer", "quantization", "load_format", "chat_template", "hf_overrides"),
    *("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "reasoning_parser"),
)
_SERVERS_GUARDS: Json = {"allowed_local_media_path": "", "allowed_media_domains": []}


@dataclasses.dataclass(frozen=True)
class Choice:
    """As the user gave it."""

    model: str
    """Empty for a server's first."""
    settings: Json
    base_url: str | None = None
    api_key: str | None = None
    concurrency: int | None = None


class Model:
    """Loads no weights until `answerer` is entered."""

    def __init__(
        self, choice: Choice, task: Task, is_requests: bool, server: "RemoteAnswerer | None", shelf: Shelf | None
    ) -> None:
        self._shelf = shelf
        self._choice, self._task, self._is_requests, self._server = choice, task, is_requests, server
        self.name = server.model if server else choice.model

    def recorded(self) -> Json:
        name = os.path.realpath(folder) if (folder := Path(self.name).expanduser()).is_dir() else self.name
        return {"model": name, **{key: value for key, value in self._choice.settings.items() if key in _RECORDED}}

    def planner(self) -> "Planner":
        from mirada.batch.dry_run import LocalPlanner

        guards = _SERVERS_GUARDS if self._is_requests else {}
        return self._server or LocalPlanner(self.name, Settings.from_keywords(guards | self._choice.settings))

    @contextlib.asynccontextmanager
    async def answerer(self) -> AsyncIterator[Answerer]:
        if self._server:
            yield self._server
        elif self._choice.settings.get("distributed_executor_backend") == "ray":
            from mirada.batch.ray_data import on_ray

            opener = functools.partial(_engine, self.recorded()["model"], self._task, self._is_requests)
            async with on_ray(opener, self._choice.settings, self._choice.concurrency) as pool:
                yield pool
        elif self._is_requests:
            async with self._own_server() as server:
                yield server
        else:
            from mirada.batch.local import LocalAnswerer

            with LocalAnswerer(self.name, self._task, self._shelf, **self._choice.settings) as engine:
                engine.width = self._choice.concurrency or engine.width
                yield engine

    @contextlib.asynccontextmanager
    async def _own_server(self) -> AsyncIterator["RemoteAnswerer"]:
        """Whole requests go through the server's own routes, without a socket."""
        require_extra("server", "OpenAI's batch format", JobError)
        import httpx

        from mirada.batch.client import Client
        from mirada.batch.remote import RemoteAnswerer
        from mirada.server.app import create_app
        from mirada.server.service import Service
        from mirada.server.settings import ServerSettings

        logging.getLogger("mirada.server").setLevel(logging.WARNING)  # or each line would be logged
        with Service(self.name, ServerSettings(), **self._choice.settings) as service:
            service.queues_downloads = False  # the job's own lines would fill the queue, and be refused with a 429
            transport = httpx.ASGITransport(create_app(service), raise_app_exceptions=False)
            async with contextlib.aclosing(Client("http://localhost", None, transport)) as client:
                width = self._choice.concurrency or 2 * service._most_running
                server = RemoteAnswerer(client, self._task, Settings(), width, Shelf())
                await server.connect(None)
                yield server


def _engine(
    name: str, task: Task, is_requests: bool, settings: Json, concurrency: int | None
) -> contextlib.AbstractAsyncContextManager[Answerer]:
    """One of a pool, in its actor."""
    return Model(Choice(name, settings, concurrency=concurrency), task, is_requests, None, None).answerer()


@contextlib.asynccontextmanager
async def open_model(choice: Choice, task: Task, given: Input) -> AsyncIterator[Model]:
    if choice.base_url is None:
        yield Model(choice, task, given.is_requests, None, given.shelf)
        return
    from mirada.batch.client import Client
    from mirada.batch.remote import SENT_SETTINGS, RemoteAnswerer

    if unused := [name for name in choice.settings if name not in (*SENT_SETTINGS, "media_limits", *_SERVERS_GUARDS)]:
        raise JobError(f"--{unused[0].replace('_', '-')} does not apply to --base-url: it is the server's to set")
    async with contextlib.aclosing(Client(choice.base_url, choice.api_key)) as client:
        width = choice.concurrency or DEFAULT_CONCURRENCY
        server = RemoteAnswerer(client, task, Settings.from_keywords(choice.settings), width, given.shelf)
        await server.connect(choice.model)
        yield Model(choice, task, given.is_requests, server, given.shelf)
