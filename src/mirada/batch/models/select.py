"""Chooses who answers or plans: a server, this process's engine, that behind the server's routes, or a pool on Ray."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING

from mirada.batch.file_cache import FileCache
from mirada.batch.job import Answerer
from mirada.batch.records import Input, JobError, Json, Task
from mirada.core.config.settings import Settings
from mirada.core.utils.extras import require_extra
from mirada.server.settings import MEDIA_GUARDS, ServerSettings

if TYPE_CHECKING:
    from mirada.batch.models.dry_run import Planner
    from mirada.batch.models.remote import RemoteAnswerer

DEFAULT_CONCURRENCY = 64
# The settings that change an answer by more than rounding. The rest may differ between the runs of one job.
_RECORDED = (
    *("revision", "tokenizer", "quantization", "load_format", "chat_template", "hf_overrides"),
    *("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "reasoning_parser"),
)


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    """The model and where it runs, as the user gave them."""

    model: str
    """An empty name stands for the first model that a server lists."""
    settings: Json
    base_url: str | None = None
    api_key: str | None = None
    concurrency: int | None = None

    def recorded(self) -> Json:
        """What the job file keeps, so that a later run can tell whether its answers would be comparable."""
        path = Path(self.model).expanduser()
        name = os.path.realpath(path) if path.is_dir() else self.model
        if path.is_file():  # A GGUF file may be a link, and its mmproj lies beside the link.
            name = str(path.parent.resolve() / path.name)
        return {"model": name, **{key: value for key, value in self.settings.items() if key in _RECORDED}}


class ModelSource:
    """Loads no weights until `answerer` is entered."""

    def __init__(
        self,
        choice: ModelChoice,
        task: Task,
        is_requests: bool,
        server: "RemoteAnswerer | None",
        file_cache: FileCache | None,
    ) -> None:
        self._file_cache = file_cache
        self._choice = choice
        self._task = task
        self._is_requests = is_requests
        self._server = server
        self.name = server.model if server else choice.model

    def recorded(self) -> Json:
        return dataclasses.replace(self._choice, model=self.name).recorded()

    def transcribes(self) -> bool:
        if self._server:
            return self._server.transcribes
        from mirada.prompt.frontend import Frontend

        return Frontend(self.name, Settings.from_keywords(self._choice.settings)).layout.speech is not None

    def planner(self) -> "Planner":
        from mirada.batch.models.dry_run import LocalPlanner

        guards = MEDIA_GUARDS if self._is_requests else {}
        return self._server or LocalPlanner(self.name, Settings.from_keywords(guards | self._choice.settings))

    @contextlib.asynccontextmanager
    async def answerer(self) -> AsyncIterator[Answerer]:
        if self._server:
            yield self._server
        elif self._choice.settings.get("distributed_executor_backend") == "ray":
            from mirada.batch.ray.data import on_ray

            opener = functools.partial(_engine, self.recorded()["model"], self._task, self._is_requests)
            async with on_ray(opener, self._choice.settings, self._choice.concurrency) as pool:
                yield pool
        elif self._is_requests:
            async with self._own_server() as server:
                yield server
        else:
            from mirada.batch.models.local import LocalAnswerer

            with LocalAnswerer(self.name, self._task, self._file_cache, **self._choice.settings) as answerer:
                answerer.max_in_flight = self._choice.concurrency or answerer.max_in_flight
                yield answerer

    @contextlib.asynccontextmanager
    async def _own_server(self) -> AsyncIterator["RemoteAnswerer"]:
        """Whole requests go through the server's own routes, without a socket."""
        require_extra("server", "OpenAI's batch format", JobError)
        import httpx

        from mirada.batch.models.client import ApiClient
        from mirada.batch.models.remote import RemoteAnswerer
        from mirada.server.app import App
        from mirada.server.service import Service

        logging.getLogger("mirada.server").setLevel(logging.WARNING)  # Otherwise each line would be logged.
        with Service(self.name, ServerSettings(), **self._choice.settings) as service:
            service.queues_downloads = False  # The job's own lines would fill the queue, and be refused with a 429.
            transport = httpx.ASGITransport(App(service), raise_app_exceptions=False)
            async with contextlib.aclosing(ApiClient("http://localhost", None, transport)) as client:
                max_in_flight = self._choice.concurrency or 2 * service.engine.max_running
                server = RemoteAnswerer(client, self._task, Settings(), max_in_flight, FileCache())
                await server.connect(None)
                yield server


def _engine(
    name: str, task: Task, is_requests: bool, settings: Json, concurrency: int | None
) -> contextlib.AbstractAsyncContextManager[Answerer]:
    """Opens one engine of a pool, inside its Ray actor."""
    return ModelSource(ModelChoice(name, settings, concurrency=concurrency), task, is_requests, None, None).answerer()


@contextlib.asynccontextmanager
async def open_model(choice: ModelChoice, task: Task, job_input: Input) -> AsyncIterator[ModelSource]:
    if choice.base_url is None:
        yield ModelSource(choice, task, job_input.is_requests, None, job_input.file_cache)
        return
    from mirada.batch.models.client import ApiClient
    from mirada.batch.models.remote import SENT_SETTINGS, RemoteAnswerer

    if unused := [name for name in choice.settings if name not in (*SENT_SETTINGS, "media_limits", *MEDIA_GUARDS)]:
        raise JobError(f"--{unused[0].replace('_', '-')} does not apply to --base-url: it is the server's to set")
    async with contextlib.aclosing(ApiClient(choice.base_url, choice.api_key)) as client:
        max_in_flight = choice.concurrency or DEFAULT_CONCURRENCY
        server = RemoteAnswerer(
            client, task, Settings.from_keywords(choice.settings), max_in_flight, job_input.file_cache
        )
        await server.connect(choice.model)
        yield ModelSource(choice, task, job_input.is_requests, server, job_input.file_cache)
