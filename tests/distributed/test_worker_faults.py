"""When a worker or the engine's process dies: errors in time, the other replicas go on, and nothing is left."""

import asyncio
import contextlib
import ipaddress
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.core.errors import CheckpointError, EngineStoppedError, RequestError
from mirada.distributed import processes, watchdog
from mirada.distributed.activity import ProcessActivity
from mirada.distributed.group import WorkerGroup
from tests import tiny
from tests.support.dividing import BASE, ENDLESS, EXPERTS, GREEDY, assert_same, is_running, until_gone, workers
from tests.support.driving import collect, metric


async def begun(llm, text):
    stream = llm.generate(text, ENDLESS.clone(seed=1))
    await anext(stream)
    return stream


def test_the_other_replica_goes_on(tiny_llama, caplog):
    async def main(llm):
        expected = (await collect(llm.generate("a", GREEDY)))[-1:]
        [doomed], [spared] = workers(llm, 0), workers(llm, 1)
        whole = [(await collect(llm.generate(text, ENDLESS.clone(seed=1))))[-1] for text in ("one", "two")]
        streams = await asyncio.gather(begun(llm, "one"), begun(llm, "two"))
        os.kill(doomed, signal.SIGKILL)
        ends = await asyncio.wait_for(asyncio.gather(*map(collect, streams)), 30)
        assert [end[-1].outputs[0].token_ids for end in ends] == [one.outputs[0].token_ids for one in whole]
        assert "replica 0, stage 0, shard 0 has gone: it was killed" in caplog.text
        await llm.check_health()
        await llm.reset_prefix_cache()
        for answer in await asyncio.gather(*(collect(llm.generate("a", GREEDY)) for _ in range(3))):
            assert_same(answer[-1:], expected)
        os.kill(spared, signal.SIGKILL)  # while it is idle
        await asyncio.to_thread(llm.engine.loops[1].thread.join, 30)
        with pytest.raises(EngineStoppedError, match="has gone"):
            await llm.check_health()

    with AsyncLLM(tiny_llama, **BASE, data_parallel_size=2) as llm:
        asyncio.run(main(llm))


@pytest.mark.long
@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "sizes", [{"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}, {"data_parallel_size": 2, **EXPERTS}]
)
def test_workers_that_need_each_other_end_together(sizes, victim, tmp_path):
    async def main(llm):
        streams = [await begun(llm, text) for text in ("one", "two")]
        os.kill(workers(llm)[victim], signal.SIGKILL)
        for stream in streams:
            with pytest.raises(EngineStoppedError, match="has gone: it was killed"):
                await asyncio.wait_for(collect(stream), 30)
        until_gone(workers(llm))

    with AsyncLLM(tiny.build("qwen3_moe", tmp_path), **BASE | sizes) as llm:
        asyncio.run(main(llm))


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(watchdog, "CHECK_SECONDS", 0.1)
    monkeypatch.setattr(watchdog, "STUCK_SECONDS", 1)


@pytest.fixture
def faulty_steps(tmp_path, monkeypatch):
    """Gives a function that has the first worker to take a step run some Python first."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import os, time
from pathlib import Path
from mirada.runner.runner import Runner
from mirada.runner.stage import StageRunner

def faulty(compute):
    def first_the_fault(*arguments):
        try:
            own = Path({str(tmp_path / "fault")!r}).rename(f"{tmp_path}/{{os.getpid()}}")
        except FileNotFoundError:
            return compute(*arguments)
        exec(own.read_text())
        return compute(*arguments)
    return first_the_fault

for runner in (Runner, StageRunner):
    runner.compute = faulty(runner.compute)
""")
    monkeypatch.syspath_prepend(tmp_path)
    return (tmp_path / "fault").write_text


def test_a_slow_worker_is_left_alone_and_a_suspended_one_is_noticed(tiny_llama, impatient, faulty_steps):
    with LLM(tiny_llama, **BASE, tensor_parallel_size=2) as llm:
        expected = llm.generate("a", GREEDY)
        faulty_steps("end = time.monotonic() + 2\nwhile time.monotonic() < end: pass")
        assert_same(llm.generate("a", GREEDY), expected)
        os.kill(workers(llm)[1], signal.SIGSTOP)
        with pytest.raises(EngineStoppedError, match="shard 1 is stuck"):
            llm.generate("a", GREEDY)
        with pytest.raises(EngineStoppedError, match="shard 1 is stuck"):
            llm.engine.loop.check_health()
        until_gone(workers(llm))


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the time of a worker's main thread is not known")
@pytest.mark.parametrize("size", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_worker_that_hangs_in_a_step_is_noticed(tiny_llama, impatient, faulty_steps, size):
    with LLM(tiny_llama, **BASE | {size: 2}) as llm:
        faulty_steps("time.sleep(3600)")
        with pytest.raises(EngineStoppedError, match="is stuck: it has made no progress"):
            llm.generate("a", GREEDY)
        until_gone(workers(llm))


@pytest.mark.parametrize(
    ("gpu", "open_calls", "activity", "noticed_after"),
    [
        (None, [], lambda look: ProcessActivity(1, False), None),
        (None, [], lambda look: ProcessActivity(1, True), 60),
        (None, ["step"], lambda look: ProcessActivity(1, False), 60),
        (None, ["step"], lambda look: ProcessActivity(look // 20 / 100, True), None),
        (None, ["step"], lambda look: None, None),
        (0, ["step"], lambda look: ProcessActivity(look, False), 600),
    ],
    ids=["idle", "suspended while idle", "asleep in a call", "throttled", "unknown", "spinning on a GPU"],
)
def test_what_counts_as_stuck(gpu, open_calls, activity, noticed_after):
    looks = iter(range(1000))
    handle = SimpleNamespace(location=SimpleNamespace(gpu=gpu), activity=lambda: activity(next(looks)))
    dog = watchdog.Watchdog(SimpleNamespace(handles=[handle], open_calls=[open_calls], answered=0, name=str))
    first = next((look * watchdog.CHECK_SECONDS for look in range(1000) if dog.check()), None)
    assert first == (noticed_after and pytest.approx(noticed_after, abs=watchdog.CHECK_SECONDS))


@pytest.mark.long
@pytest.mark.parametrize(("shards", "alive"), [(1, 2), (2, 1)])
def test_a_step_that_runs_out_of_memory_fails_one_request(tiny_llama, faulty_steps, shards, alive):
    with LLM(tiny_llama, **BASE, data_parallel_size=2, tensor_parallel_size=shards) as llm:
        expected = llm.generate(["a", "b"], GREEDY)
        faulty_steps("raise MemoryError")
        with pytest.raises(RequestError, match="memory ran out"):
            llm.generate("a", GREEDY)
        assert_same(llm.generate(["a", "b"], GREEDY), expected)
        assert metric(llm, "num_replicas_alive") == alive


@pytest.mark.long
def test_a_fault_of_one_stage_while_loading_is_reported_as_itself(tmp_path, monkeypatch):
    started, start = [], processes.start
    monkeypatch.setattr(processes, "start", lambda *given: started.extend(start(*given)) or started)
    folder = tiny.build("llama", tmp_path, edit=lambda weights: weights.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match=r"lacks tensor lm_head\.weight"):
        LLM(folder, **BASE, pipeline_parallel_size=2)
    assert len(started) == 2 and not any(is_running(handle._child.pid) for handle in started)


def addresses(pid):
    """The local ends of its TCP sockets."""
    own = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()}
    rows = [
        line.split() for name in ("tcp", "tcp6") for line in Path(f"/proc/{pid}/net/{name}").read_text().splitlines()
    ]
    for packed in (bytes.fromhex(row[1].partition(":")[0]) for row in rows if f"socket:[{row[9]}]" in own):
        address = ipaddress.ip_address(b"".join(packed[at : at + 4][::-1] for at in range(0, len(packed), 4)))
        yield getattr(address, "ipv4_mapped", None) or address


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_workers_keep_to_loopback_and_end_with_a_killed_parent(tiny_llama, tmp_path):
    script = tmp_path / "without_a_main_guard.py"
    script.write_text(f"""
import mirada, socket
socket.setdefaulttimeout(60)  # which makes new sockets non-blocking
llm = mirada.LLM({str(tiny_llama)!r}, device="cpu", tensor_parallel_size=2)
print(*(handle._child.pid for handle in llm.engine.loop.runner.group.handles), flush=True)
while True:
    llm.generate("a", mirada.SamplingParams(max_tokens=100))
""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as parent:
        try:
            pids = list(map(int, parent.stdout.readline().split()))
            found = [address for pid in pids for address in addresses(pid)]
        finally:
            parent.kill()
    assert len(pids) == 2 and found and all(address.is_loopback for address in found)
    until_gone(pids)


@pytest.mark.long
def test_a_script_may_have_its_own_params_and_paths_and_close_from_any_thread(tiny_llama, monkeypatch):
    class Own(SamplingParams):
        pass

    monkeypatch.setattr(sys, "path", [*sys.path, Path("somewhere")])
    with LLM(tiny_llama, **BASE, pipeline_parallel_size=2) as llm:
        methods, call, group = [], WorkerGroup.call, llm.engine.loop.runner.group
        monkeypatch.setattr(WorkerGroup, "call", lambda *given: methods.append(given[2]) or call(*given))
        assert_same(llm.generate("a", Own(**vars(GREEDY))), llm.generate("a", GREEDY))
        assert methods.count("encode") <= 2 * 4 < methods.count("step")  # waiting for a stage is no pause

        # As a finaliser might: on the thread that takes the replies, while the loop waits for one of them.
        closed = threading.Event()

        def ask(runner):
            os.kill(pid := group.handles[0]._child.pid, signal.SIGSTOP)  # so that the callback is in place first
            futures = [group.call(0, "ask_runner", "take_expert_loads") for _ in range(2)]
            futures[0].add_done_callback(lambda _: (llm.close(), closed.set()))
            os.kill(pid, signal.SIGCONT)
            return [future.result(20) for future in futures]

        with contextlib.suppress(EngineStoppedError):
            llm.engine.loop.ask_runner(ask)
        assert closed.wait(20)
        until_gone(workers(llm))
        with pytest.raises(EngineStoppedError, match=r"^the engine is closed$"):
            llm.generate("a")


@pytest.mark.long
def test_what_the_first_worker_logs_is_shown(tmp_path, capfd):
    balancing = {"enable_eplb": True, "eplb_config": {"step_interval": 8, "log_balancedness": True}}
    with LLM(tiny.build("qwen3_moe", tmp_path), **BASE, data_parallel_size=2, **EXPERTS, **balancing) as llm:
        llm.generate("a", GREEDY)
    assert capfd.readouterr().err.count("times the mean load") == 1
