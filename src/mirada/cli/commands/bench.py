"""`mirada bench`"""

import contextlib
from typing import Annotated, Any, Literal, get_args

from cyclopts import Parameter

from mirada.cli.flags import DEFAULT_MODEL, Switch, as_arguments, check_settings, given, with_flags
from mirada.core.checks import check_setting
from mirada.core.config.settings import Settings
from mirada.core.errors import SettingError

Workload = Literal["photo", "again", "moved", "prefill", "decode", "batch", "ready"]

_SEVERAL = Parameter(consume_multiple=1, negative_iterable=())


@with_flags(Settings, "Engine settings")
def bench(
    *,
    model: str | None = None,
    base_url: Annotated[list[str] | None, _SEVERAL] = None,
    api_key: str | None = None,
    workloads: Annotated[list[Workload] | None, _SEVERAL] = None,
    repeats: int = 3,
    json: Switch = False,
    **flags: Any,
) -> None:
    """Time this engine, other OpenAI-compatible servers, or both in turns.

    Example: mirada bench --model HuggingFaceTB/SmolVLM-256M-Instruct --base-url http://127.0.0.1:8080/v1

    Parameters
    ----------
    model
        Start this engine on that model, and time it. Without --base-url, the default is SmolVLM-256M-Instruct.
    base_url
        Running servers to time, each on the first model that it lists.
    api_key
        Sent to the servers of --base-url.
    workloads
        By default, all.
    repeats
        Rounds. In each, every server runs every workload once.
    json
        Print JSON, with every sample, instead of a table.
    """
    from mirada.cli.benchmark import report
    from mirada.cli.benchmark.child import ServerProcess
    from mirada.cli.benchmark.client import BenchClient
    from mirada.cli.benchmark.workloads import Sample, measure

    check_setting.integer("repeats", repeats, 1)
    chosen = [name for name in get_args(Workload) if not workloads or name in workloads]
    settings = given(Settings, flags)
    check_settings(flags)
    model = model or (None if base_url else DEFAULT_MODEL)
    if model is None and (settings or chosen == ["ready"]):
        raise SettingError("engine settings and the workload ready need --model: they do not apply to --base-url")

    clients = [BenchClient(url, api_key) for url in dict.fromkeys(base_url or ())]
    starts = []
    peak_memory = None
    with contextlib.ExitStack() as running:
        if model:
            for _ in range(repeats if "ready" in chosen else 1):
                running.close()
                child = running.enter_context(ServerProcess([*as_arguments(flags), "--", model]))
                starts.append(Sample(child.ready_seconds, 0, 0))
            clients.insert(0, BenchClient(child.url, name="mirada"))
        samples = measure(clients, [name for name in chosen if name != "ready"], repeats)
        if model:
            peak_memory = child.peak_memory()
    if starts and "ready" in chosen:
        samples["ready"] = {"mirada": starts}
    summary = report.summarise({client.name: client.model for client in clients}, samples, peak_memory)
    print(report.as_json(summary) if json else report.as_table(summary))
