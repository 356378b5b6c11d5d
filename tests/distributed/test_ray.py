"""Engines and batch jobs on a Ray cluster of two nodes, each in its own network namespace."""

import contextlib
import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest

from mirada import LLM, SamplingParams
from tests.support.batching import pictures, rows_of
from tests.support.ray_nodes import BIN, HEAD, OTHER, Machine, can_isolate, start_node, two_machines, until

pytestmark = pytest.mark.long

ON_RAY = ["--distributed-executor-backend", "ray"]
ACTORS = ("ray::WorkerActor", "ray::NodeMonitor", "ray::MapWorker", "ray::MapBatches", "ray::Dispatcher")
ASKED = {"temperature": 0, "max_tokens": 6, "logprobs": 3, "ignore_eos": True}
ENGINE = """
import json, sys, time
from mirada import LLM, SamplingParams
from mirada.core.errors import EngineStoppedError

with LLM(sys.argv[1], dtype="float32", threads=1, distributed_executor_backend="ray", **json.loads(sys.argv[2])) as llm:
    for line in sys.stdin:
        try:
            [output] = llm.chat(json.loads(line), SamplingParams(**json.loads(sys.argv[3])))
            steps = output.outputs[0].logprobs
            print(json.dumps([{token: one.logprob for token, one in step.items()} for step in steps]), flush=True)
        except EngineStoppedError as error:
            print(json.dumps(str(error)), flush=True)
print("closed", flush=True)
time.sleep(600)
"""
POST = """
import httpx, json, sys
print(httpx.post(sys.argv[1], json=json.loads(sys.argv[2]), timeout=60, trust_env=False).text)
"""
HANDLES = """
import json, sys
from mirada.core.config.scale import Sizes
from mirada.core.config.settings import Settings
from mirada.distributed.ray import cluster

handles = cluster.start(Sizes(1, 1, int(sys.argv[1])), Settings(device=sys.argv[2]))
print(json.dumps([handle.location for handle in handles]), flush=True)
print(type(handles[0].call("no_such_method").exception()).__name__, flush=True)
sys.stdin.readline()
[gone, *_] = [handle for handle in handles if handle.location.address == sys.argv[3]]
print(gone.ended.result(30), type(gone.call("listen", "").exception(5)).__name__, flush=True)
"""


@pytest.fixture(scope="module", autouse=True)
def _possible():
    if not importlib.util.find_spec("ray"):
        pytest.skip("Ray is not installed")
    if not can_isolate():
        pytest.skip("network namespaces cannot be made here")


@contextlib.contextmanager
def two_nodes(*options):
    with two_machines() as (head, other):
        start_node(head, HEAD, *options)
        start_node(other, OTHER, *options)
        yield head, other


@pytest.fixture(scope="module")
def shared_nodes():
    with two_nodes() as machines:
        yield machines


@pytest.fixture
def nodes(shared_nodes):
    """No test may leave an actor behind."""
    yield shared_nodes
    until(lambda: not any(machine.processes(ACTORS) for machine in shared_nodes), 30)


@contextlib.contextmanager
def running(machine, *command, **options):
    with machine.start(*command, stdin=subprocess.PIPE, stderr=None, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def engine(machine, model, **settings):
    """Names the model by a relative path."""
    arguments = model.name, json.dumps(settings), json.dumps(ASKED)
    return running(machine, sys.executable, "-c", ENGINE, *arguments, cwd=model.parent)


def ask(process, messages):
    print(json.dumps(messages), file=process.stdin, flush=True)
    return json.loads(next(line for line in process.stdout if line.startswith(("[{", '"'))))  # Ray prints deaths here


def echo_job(machine, path, count, concurrency, *special, seconds=0.05, **variables):
    arguments = json.dumps([str(path), count, concurrency, *special])
    variables["MIRADA_ECHO_SECONDS"] = str(seconds)
    return running(machine, sys.executable, "-m", "tests.support.ray_stand_ins", arguments, variables=variables)


def written(path):
    return path.read_text().count("\n") if path.exists() else 0


def echoed(path, count):
    rows = rows_of(path)
    assert {name: row["text"] for name, row in rows.items() if not row["error"]} == {
        f"item {number}": f"ITEM {number}" for number in range(count)
    }
    return rows


@pytest.fixture(scope="module")
def question(tiny_smolvlm, tmp_path_factory):
    """With one process's logprobs."""
    picture = pictures(tmp_path_factory.mktemp("question"), 1) / "00000.png"
    parts = [{"type": "image", "image": str(picture)}, {"type": "text", "text": "What is this?"}]
    messages = [{"role": "user", "content": parts}]
    with LLM(tiny_smolvlm, dtype="float32", threads=1) as llm:
        steps = llm.chat(messages, SamplingParams(**ASKED))[0].outputs[0].logprobs
    return messages, [pytest.approx({str(t): one.logprob for t, one in step.items()}, abs=1e-4) for step in steps]


def test_two_nodes_divide_a_model_and_a_killed_actor_gives_errors(nodes, tiny_smolvlm, question):
    (head, other), (messages, expected) = nodes, question
    with engine(head, tiny_smolvlm, tensor_parallel_size=2) as process:
        assert ask(process, messages) == expected
        [_], [far] = head.processes("ray::WorkerActor"), other.processes("ray::WorkerActor")
        os.kill(far, signal.SIGKILL)
        until(lambda: not head.processes("ray::WorkerActor"), 30)  # noticed without a request
        assert f"it died on {OTHER}" in ask(process, messages)


def test_a_server_on_two_nodes_answers_and_stops(nodes, tiny_llama):
    messages = [{"role": "user", "content": "Hello"}]
    with LLM(tiny_llama, dtype="float32", threads=1) as llm:
        expected = llm.chat(messages, SamplingParams(temperature=0, max_tokens=6))[0].outputs[0].text
    serve = [BIN / "mirada", "serve", tiny_llama, "--dtype", "float32", "--pipeline-parallel-size", 2, *ON_RAY]
    with running(nodes[0], *serve) as process:
        url = process.stdout.readline().split()[-1] + "/chat/completions"
        assert all(machine.processes("ray::WorkerActor") for machine in nodes)
        body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 6})
        reply = json.loads(nodes[0].run(sys.executable, "-c", POST, url, body))
        assert reply["choices"][0]["message"]["content"] == expected
        process.terminate()
        assert process.wait(30) == 0


def test_a_killed_engine_leaves_no_actor(nodes, tiny_smolvlm, question):
    with engine(nodes[0], tiny_smolvlm, pipeline_parallel_size=2) as process:
        assert ask(process, question[0]) == question[1]


@pytest.mark.parametrize("ending", ["closed", "killed"])
def test_a_private_ray_listens_on_loopback_and_ends_with_the_engine(tiny_smolvlm, question, ending):
    with two_machines() as (machine, _):
        machine.run("ip", "route", "add", "default", "via", OTHER)  # so that Ray would find an address of its own
        with engine(machine, tiny_smolvlm) as process:
            assert ask(process, question[0]) == question[1]
            listening = [line.split()[4] for line in machine.run("ss", "-Hltun").splitlines()]
            assert listening and all("127.0.0.1" in address for address in listening), listening
            assert not machine.run("ip", "-4", "neighbour")  # nothing was ever sent towards the gateway
            if ending == "closed":
                process.stdin.close()
                assert process.stdout.readline() == "closed\n"
                until(lambda: list(machine.processes()) == [process.pid], 30)
        until(lambda: not machine.processes(), 30)


def test_a_suspended_actor_is_noticed(tiny_smolvlm, question):
    with two_machines() as (machine, _), engine(machine, tiny_smolvlm) as process:
        assert ask(process, question[0]) == question[1]
        [worker] = machine.processes("ray::WorkerActor")
        os.kill(worker, signal.SIGSTOP)
        assert "shard 0 is stuck" in ask(process, question[0])


def test_workers_get_their_own_cards_and_a_silent_node_is_noticed():
    command = sys.executable, "-c", HANDLES, 3, "auto", OTHER
    with two_nodes("--num-gpus=2") as (head, other), running(head, *command) as process:
        first, second, third = json.loads(process.stdout.readline())
        assert {first[1], third[1]} == {HEAD, OTHER} and {first[3], second[3]} == {0, 1}
        assert first[:3] == second[:3] == [0, first[1], "wire"] and (first[4], third[0], third[4]) == (2, 1, 1)
        assert process.stdout.readline() == "AttributeError\n"
        other.run("ip", "link", "set", "wire", "down")
        assert process.communicate("\n")[0] == f"its node {OTHER} does not answer EngineStoppedError\n"
        assert process.returncode == 0


def test_a_cluster_that_is_too_small_is_refused(nodes):
    errors = nodes[0].start(sys.executable, "-c", HANDLES, 3, "cpu").communicate()[1]
    assert "room for 2 of 3 workers with 1 CPU each: it has 2 CPU on 2 nodes" in errors


def test_a_job_outlives_a_worker_and_is_resumed_with_and_without_ray(nodes, tiny_smolvlm, tmp_path):
    (head, other), count = nodes, 60
    pictures(tmp_path / "in", count, broken=(7,))
    job = [BIN / "mirada", "batch", "in", "--prompt", "What?", "--model", tiny_smolvlm, "--max-tokens", 6]
    job += ["--threads", 1, "--concurrency", 2, "--dtype", "float32", "--output"]
    assert head.start(*job, "alone.jsonl", cwd=tmp_path).wait() == 1
    expected, path = rows_of(tmp_path / "alone.jsonl"), tmp_path / "ray.jsonl"

    with running(head, *job, path, *ON_RAY, cwd=tmp_path) as process:
        until(lambda: written(path) >= 2)
        process.send_signal(signal.SIGINT)
        assert process.wait(10) == 128 + signal.SIGINT
    until(lambda: not (head.processes(ACTORS) or other.processes(ACTORS)), 30)
    before = written(path)
    with running(head, *job, path, *ON_RAY, cwd=tmp_path) as process:
        until(lambda: written(path) >= before + 5)
        engines = head.processes("ray::MapWorker") | other.processes("ray::MapWorker")
        for pid in engines:
            os.kill(pid, signal.SIGKILL)
        assert len(engines) == 2 and written(path) < count
        assert process.wait() == 1  # for the broken picture
    assert written(path) == count
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-3]))
    assert head.start(*job, path, cwd=tmp_path).wait() == 1

    def answers(rows):
        return {name: (row["text"], row["error"], row["usage"], row["input_hash"]) for name, row in rows.items()}

    assert answers(rows_of(path)) == answers(expected)


def test_an_engine_of_a_job_may_have_two_devices(tiny_smolvlm, tmp_path):
    pictures(tmp_path / "in", 3)
    job = [BIN / "mirada", "batch", "in", "--model", tiny_smolvlm, "--max-tokens", 6, "--dtype", "float32", "--output"]
    with contextlib.closing(Machine()) as machine:
        machine.run(*job, "alone.jsonl", "--threads", 1, cwd=tmp_path)
        machine.run(*job, "ray.jsonl", "--tensor-parallel-size", 2, *ON_RAY, cwd=tmp_path)
        until(lambda: not machine.processes(), 30)
    alone, on_ray = ({n: row["text"] for n, row in rows_of(tmp_path / f).items()} for f in ("alone.jsonl", "ray.jsonl"))
    assert on_ray == alone


def test_files_that_the_nodes_lack_stop_the_job(nodes, tiny_smolvlm, tmp_path):
    pictures(tmp_path / "real", 2)
    (tmp_path / "in").mkdir()
    only_here = ["unshare", "--mount", "sh", "-c", 'mount --bind real in && exec "$@"', "sh"]
    job = [BIN / "mirada", "batch", "in", "--model", tiny_smolvlm, "--output", "out.jsonl", *ON_RAY]
    process = nodes[0].start(*only_here, *job, "--data-parallel-size", 1, cwd=tmp_path)
    assert "every node needs the files at the same paths" in process.communicate()[1].splitlines()[-1]
    assert (process.returncode, written(tmp_path / "out.jsonl")) == (1, 0)


def test_a_model_that_does_not_load_stops_the_job(nodes, tmp_path):
    pictures(tmp_path / "in", 2)
    process = nodes[0].start(BIN / "mirada", "batch", "in", "--model", "in", "--output", "a.csv", *ON_RAY, cwd=tmp_path)
    assert "config.json" in process.communicate()[1].splitlines()[-1] and process.returncode == 1


def test_items_that_end_their_engines_fail_alone(nodes, tmp_path):
    with echo_job(nodes[0], tmp_path / "out.jsonl", 100, 16, "kills", "stops") as process:
        assert process.wait() == 0
    rows = echoed(tmp_path / "out.jsonl", 100)
    assert "its process ended" in rows["kills"]["error"] and "the step loop has died" in rows["stops"]["error"]


def test_every_engine_is_kept_full_in_each_round(nodes, tmp_path):
    with echo_job(nodes[0], tmp_path / "out.jsonl", 400, 16, seconds=1, ROUND_ITEMS="200") as process:
        assert process.wait() == 0
    fullest = {}
    for row in echoed(tmp_path / "out.jsonl", 400).values():
        fullest[row["usage"]["pid"]] = max(fullest.get(row["usage"]["pid"], 0), row["usage"]["beside"] + 1)
    assert list(fullest.values()) == [8] * 4


def test_a_job_outlives_its_feeding_task_and_a_node(tmp_path):
    path = tmp_path / "out.jsonl"
    with two_nodes() as (head, other), echo_job(head, path, 300, 8, seconds=0.3) as process:
        until(lambda: written(path) >= 10)
        [feeder] = head.processes("ray::MapBatches(feed)")
        os.kill(feeder, signal.SIGKILL)
        until(lambda: written(path) >= 100 and other.processes("ray::MapWorker"))
        other.power_off()
        assert written(path) < 300 and process.wait() == 0
    echoed(path, 300)
