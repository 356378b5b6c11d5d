"""`mirada serve`: its flags, and how a real process ends."""

import contextlib
import json
import os
import re
import resource
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from mirada.cli.main import run
from mirada.core.errors import MiradaError
from mirada.server import service
from mirada.server.http import listener
from tests.support.serving import HELLO, refusal, wait_until

# Steps of 20 ms, so that a long answer outlasts any deadline here.
SLOWED = """
import time
from mirada.cli.main import main
from mirada.runner.runner import Runner
run = Runner.run
Runner.run = lambda self, step: time.sleep(0.02) or run(self, step)
main()
"""
LONG = {"messages": HELLO, "ignore_eos": True, "max_tokens": 1500}


@pytest.fixture
def parse(monkeypatch, capsys):
    """Gives the server's settings, or None, and what was printed."""

    def call(*flags, **environment):
        seen = [None]

        def stop(model, server, **engine):
            seen.append(server)
            raise MiradaError("far enough")

        monkeypatch.setattr(service, "Service", stop)
        monkeypatch.setattr(os, "environ", environment)
        run(["serve", "model", "--port", "0", *flags])
        return seen[-1], capsys.readouterr().err

    return call


@contextlib.contextmanager
def started(folder, *flags, stderr=subprocess.PIPE):
    command = [sys.executable, "-c", SLOWED, "serve", str(folder), "--port=0", "--threads=1", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=stderr, text=True) as process:
        try:
            with httpx.Client(base_url=process.stdout.readline().split()[-1].removesuffix("/v1"), timeout=60) as client:
                yield process, client
        finally:
            process.kill()


def running(client, count):
    wait_until(lambda: re.search(rf"num_requests_running\{{.*\}} {count}\.0", client.get("/metrics").text))


def test_a_command_line_of_vllms(parse):
    flags = "--api-key a b --served-model-name x y --enable-auto-tool-choice --tool-call-parser hermes --dtype auto"
    flags += ' --allowed-origins ["https://a.example"] --max-num-queued-reqs 9 --shutdown-timeout 3 --trust-remote-code'
    found, _ = parse(*flags.split(), "--tensor-parallel-size", "1", "--api-key", "c", VLLM_API_KEY="unused")
    assert (found.api_key, found.served_model_name) == (["a", "b", "c"], ["x", "y"])
    assert (found.allowed_origins, found.max_num_queued_reqs, found.shutdown_timeout) == (["https://a.example"], 9, 3)


def test_keys_from_the_environment(parse):
    assert parse()[0].api_key is None
    assert parse(VLLM_API_KEY="v")[0].api_key == ["v"]
    assert parse(VLLM_API_KEY="v", MIRADA_API_KEY="m")[0].api_key == ["m"]
    assert "MIRADA_API_KEY is empty" in parse(MIRADA_API_KEY="")[1]


@pytest.mark.parametrize(
    "flags",
    [
        ("--api-key", ""),
        ("--api-key",),
        ("--api-key", "two secrets"),
        ("--allowed-origins", "https://a.example/"),
        ("--metrics-prefix", "a b"),
        ("--max-num-queued-reqs", "0"),
        ("--shutdown-timeout", "nan"),
    ],
)
def test_a_bad_flag_is_named(parse, flags):
    found, err = parse(*flags)
    assert found is None and flags[0][2:] in err.replace("_", "-") and "secrets" not in err


def test_a_warning_beyond_loopback_without_a_key(parse, monkeypatch):
    assert [listener.is_loopback(a) for a in ("::1", "::ffff:127.0.0.1", "0.0.0.0", "::")] == [True, True, False, False]
    assert "anyone" not in parse()[1]
    monkeypatch.setattr(listener, "is_loopback", lambda address: False)
    assert "anyone" in parse()[1] and "anyone" not in parse("--api-key", "k")[1]


def test_sigterm_lets_requests_finish_until_the_deadline(tiny_llama):
    with started(tiny_llama, "--shutdown-timeout=3") as (process, client), ThreadPoolExecutor() as pool:
        asked = [LONG, LONG | {"stream": True}, LONG | {"max_tokens": 40}]
        replies = [pool.submit(client.post, "/v1/chat/completions", json=fields) for fields in asked]
        running(client, 3)
        process.terminate()
        wait_until(lambda: client.get("/health").status_code == 503)
        assert "shutting down" in refusal(client.post("/v1/chat/completions", json=LONG), 503)["message"]
        whole, stream, short = (reply.result() for reply in replies)
        assert short.json()["usage"]["completion_tokens"] == 40 and refusal(whole, 503)
        *_, last, done = stream.text.strip().split("\n\n")
        assert "error" in json.loads(last.removeprefix("data: ")) and done == "data: [DONE]"
        assert "Traceback" not in process.communicate()[1] and process.returncode == 0


@pytest.mark.long
def test_a_client_that_stalls_does_not_hold_up_the_end(tiny_llama):
    with started(tiny_llama, "--shutdown-timeout=0") as (process, client):
        with socket.create_connection(("127.0.0.1", client.base_url.port)) as stalled:
            stalled.sendall(b"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\ncontent-length: 9\r\n\r\n{")
            wait_until(lambda: re.search(r"queued_bytes\{.*\} 9\.0", client.get("/metrics").text))
            process.terminate()
            errors = process.communicate()[1]
        assert "Traceback" not in errors and process.returncode == 0


def test_a_full_disk_under_the_log_harms_no_request_and_no_upload(tiny_llama, tmp_path):
    with (tmp_path / "log").open("w") as log, started(tiny_llama, stderr=log) as (process, client):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (0, 0))  # from now on, every write to a file fails
        for _ in range(3):
            assert client.post("/v1/chat/completions", json=LONG | {"max_tokens": 1}).status_code == 200
        upload = client.post("/v1/audio/transcriptions", files={"file": bytes(4 << 20)})
        assert "cannot transcribe" in refusal(upload)["message"]
        process.terminate()
        assert process.wait() == 0
    assert "POST" not in (tmp_path / "log").read_text()


def test_a_second_signal_does_not_wait(tiny_llama):
    with started(tiny_llama) as (process, client), ThreadPoolExecutor() as pool:
        reply = pool.submit(client.post, "/v1/chat/completions", json=LONG)
        running(client, 1)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: client.get("/health").status_code == 503)
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130 and isinstance(reply.exception(), httpx.TransportError)
