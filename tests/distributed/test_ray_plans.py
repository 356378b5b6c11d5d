"""What needs no cluster: sizing, blame for dead engines, and refusals."""

import asyncio
import dataclasses
import socket
import subprocess
import sys
from types import SimpleNamespace

import pytest

from mirada.batch.output.fingerprints import Fingerprints
from mirada.batch.ray import actors as ray_actors
from mirada.batch.ray.actors import Dispatcher, EngineCrash, ItemRunner, WorkItem
from mirada.batch.ray.pool import plan_pool
from mirada.batch.records import Item, JobError, Row
from mirada.core.config.limits import DEFAULT_LIMITS
from mirada.core.config.scale import Sizes
from mirada.core.config.settings import Settings
from mirada.core.errors import EngineStoppedError, MiradaError, RequestError, SettingError
from mirada.distributed.ray import cluster
from mirada.distributed.ray.session import DriverEnvironment, cluster_address

CPUS = [{}, {"CPU": 8.0}, {"CPU": 12.0}]
GPUS = [{"CPU": 4.0}, {"CPU": 32.0, "GPU": 4.0}, {"CPU": 32.0, "GPU": 3.0}]


@pytest.mark.parametrize(
    ("nodes", "given", "expected"),
    [
        (CPUS, {}, (2, "CPU", 8, 8)),
        (CPUS, {"threads": 3}, (6, "CPU", 3, 3)),
        (CPUS, {"data_parallel_size": 1}, (1, "CPU", 12, 12)),
        (CPUS, {"data_parallel_size": 5, "tensor_parallel_size": 2}, (5, "CPU", 4, 2)),
        (GPUS, {}, (7, "GPU", 1, None)),
        (GPUS, {"pipeline_parallel_size": 2}, (3, "GPU", 2, None)),
        (GPUS, {"device": "cpu", "threads": 16}, (4, "CPU", 16, 16)),
    ],
)
def test_a_pool_fits_its_cluster(nodes, given, expected):
    pool = plan_pool(given | {"distributed_executor_backend": "ray"}, None, nodes)
    inner = Settings.from_keywords(pool.settings)
    assert (pool.engines, pool.kind, pool.each, inner.threads) == expected
    assert (inner.data_parallel_size, inner.distributed_executor_backend) == (1, None)


@pytest.mark.parametrize(
    ("nodes", "given", "message"),
    [
        (GPUS, {"data_parallel_size": 8}, "room for 7 of 8 engines with 1 GPU each: it has 7 GPU on 3 nodes"),
        (GPUS, {"tensor_parallel_size": 6}, "room for 0 of 1 engines with 6 GPU each"),
        (CPUS, {"device": "cuda"}, "it has 0 GPU"),
        (GPUS, {"device": "cuda:1"}, "chooses the cards"),
        (GPUS, {"data_parallel_size": 2, "enable_expert_parallel": True}, "share no experts"),
    ],
)
def test_a_pool_that_cannot_be_is_refused(nodes, given, message):
    with pytest.raises(MiradaError, match=message):
        plan_pool(given, None, nodes)


def test_a_pool_shrinks_with_its_cluster_and_divides_the_concurrency():
    pool = plan_pool({"data_parallel_size": 7}, 10, GPUS[:2], shrink=True)
    assert (pool.engines, pool.max_in_flight) == (4, 3)


class Answers:
    max_in_flight = 4

    async def answer(self, item):
        await asyncio.sleep(0)
        if item.id == "bad":
            raise RequestError("a bad file")
        if item.id == "stops":
            raise EngineStoppedError("no more")
        await asyncio.sleep(0.001)
        return Row(text=item.id)


def beside(dispatcher):
    return SimpleNamespace(
        begin=SimpleNamespace(remote=dispatcher.begin),
        set_crash_cause=SimpleNamespace(remote=dispatcher.set_crash_cause),
    )


def test_only_the_item_that_ends_its_engine_is_blamed(monkeypatch):
    names, outcomes, lives = ["a", "b", "stops", "bad", "c", "d"], {}, []

    def die(_):
        for task in lives[-1]:
            task.cancel()
        raise asyncio.CancelledError

    async def job():
        async def work(runner, number):
            outcomes[names[number]] = await runner.outcome(WorkItem(number, Item(names[number]), []))

        dispatcher = Dispatcher(1)
        while left := [number for number, name in enumerate(names) if name not in outcomes]:
            assert len(lives) < 8
            runner = ItemRunner(Answers(), beside(dispatcher))
            lives.append([asyncio.create_task(work(runner, number)) for number in left])
            await asyncio.wait(lives[-1])

    monkeypatch.setattr(ray_actors, "os", SimpleNamespace(_exit=die))
    asyncio.run(job())
    assert outcomes == {"stops": EngineCrash("no more"), "bad": Row(error="a bad file")} | {
        n: Row(text=n) for n in "abcd"
    }


def test_a_file_that_differs_on_a_node_stops_the_job(tmp_path):
    (tmp_path / "a").write_text("123")

    def outcome(name, size):
        work_item = WorkItem(0, Item("a", sources=(str(tmp_path / name),)), [size])
        return asyncio.run(ItemRunner(Answers(), beside(Dispatcher(1))).outcome(work_item))

    assert outcome("a", 3) == outcome("missing everywhere", None) == Row(text="a")
    assert isinstance(outcome("a", 4), JobError) and isinstance(outcome("missing here", 3), JobError)


def test_a_file_of_the_same_size_that_differs_on_a_node_stops_the_job(tmp_path):
    (tmp_path / "a").write_text("123")
    item = Item("a", sources=(str(tmp_path / "a"),))
    work_item = WorkItem(0, dataclasses.replace(item, fingerprint=Fingerprints(DEFAULT_LIMITS).take(item)), [3])
    assert asyncio.run(ItemRunner(Answers(), beside(Dispatcher(1))).outcome(work_item)) == Row(text="a")
    (tmp_path / "a").write_text("456")
    assert "missing or different" in str(asyncio.run(ItemRunner(Answers(), beside(Dispatcher(1))).outcome(work_item)))


def test_engines_that_die_as_they_load_stop_the_job():
    async def problem_after(starts):
        dispatcher = Dispatcher(2)
        for _ in range(starts):
            await dispatcher.starting("node")
        return (await dispatcher.state([])).problem

    assert asyncio.run(problem_after(3)) is None and "keep dying" in str(asyncio.run(problem_after(7)))


def test_actors_get_the_variables_but_no_keys(monkeypatch):
    for name in ("MIRADA_KERNELS", "HF_HOME", "MIRADA_API_KEY", "HF_TOKEN", "OTHER"):
        monkeypatch.setenv(name, "set here")
    passed = {name for name, value in DriverEnvironment.here().variables.items() if value == "set here"}
    assert passed == {"MIRADA_KERNELS", "HF_HOME"}


def test_the_cluster_of_the_last_ray_start_is_found_and_a_dead_one_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_TMPDIR", str(tmp_path))
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    assert cluster_address() is None
    (tmp_path / "ray").mkdir()
    with socket.socket() as head:
        head.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{head.getsockname()[1]}"
        (tmp_path / "ray" / "ray_current_cluster").write_text(address + "\n")
        with pytest.raises(SettingError, match="which the last `ray start` names"):
            cluster_address()
        head.listen()
        assert cluster_address() == address
    monkeypatch.setenv("RAY_ADDRESS", "local")
    assert cluster_address() is None


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(SettingError, match=r"needs the ray extra: pip install .*ray"):
        cluster.start(Sizes(1, 1, 2), Settings())


def test_ray_is_imported_only_when_it_is_used():
    modules = "mirada.batch.models.select, mirada.batch.ray.data, mirada.distributed.ray.cluster"
    subprocess.run([sys.executable, "-c", f"import sys, {modules}; assert 'ray' not in sys.modules"], check=True)
