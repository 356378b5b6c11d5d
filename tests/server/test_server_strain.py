"""The server at its stated limits, and under damaged requests."""

import json
import logging
import random
import resource
import socket
import threading

import httpx
import pytest

from mirada.core.config.settings import Settings
from mirada.server.http import connection
from mirada.server.http.server import HttpServer
from mirada.server.settings import ServerSettings
from mirada.server.wire.responses import ResponsesBody
from tests.support.serving import HELLO, refusal, serving, wait_until

CHAT, AUDIO = "/v1/chat/completions", "/v1/audio/transcriptions"
BODY = json.dumps({"messages": HELLO, "max_tokens": 1}).encode()
FORM = b"".join(
    b"--b\r\ncontent-disposition: form-data; name=%s\r\n\r\n%s\r\n" % pair
    for pair in [(b"seed", b"1"), (b'"timestamp_granularities[]"', b"segment"), (b'"file"; filename="a"', b"RIFF")]
)
FORM_TYPE = "multipart/form-data; boundary=b"
CHUNKED = b"HTTP/1.1\r\nhost: x\r\ntransfer-encoding: chunked\r\n\r\n"
NOT_HTTP = "not valid HTTP"


@pytest.fixture(scope="module")
def served(tiny_llama):
    with serving(tiny_llama) as served:
        yield served


@pytest.fixture(scope="module")
def http(served):
    with httpx.Client(base_url=served.url, timeout=60) as client:
        yield client


@pytest.fixture
def no_error_is_logged(caplog):
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []


def connect(served):
    return socket.create_connection(("127.0.0.1", httpx.URL(served.url).port), timeout=60)


def read_all(client):
    with client.makefile("rb") as file:
        return file.read()


def chat(**fields):
    return "/v1/plan", {"json": {"messages": HELLO, **fields}}


def form(**fields):
    return AUDIO, {"data": fields, "files": {"file": b"RIFF"}}


def response(**fields):
    return "/v1/responses", {"json": {"input": "a", "max_output_tokens": 1, **fields}}


def nested(depth):
    return [nested(depth - 1)] if depth else 0


LIMITS = {
    "n": (128, lambda size: chat(n=size)),
    "top_logprobs": (20, lambda size: chat(logprobs=True, top_logprobs=size)),
    "stop strings": (128, lambda size: chat(stop=["a"] * size)),
    "a stop string": (1024, lambda size: chat(stop="a" * size)),
    "messages": (10_000, lambda size: chat(messages=[{"role": "user"}] * size)),
    "depth": (32, lambda size: chat(metadata=nested(size - 1))),
    "prompts": (256, lambda size: ("/v1/completions", {"json": {"prompt": ["a"] * size, "max_tokens": 1}})),
    "logprobs": (20, lambda size: ("/v1/completions", {"json": {"prompt": "a", "logprobs": size}})),
    "rid": (1024, lambda size: ("/generate", {"json": {"text": "a", "rid": "a" * size}})),
    "top_logprobs_num": (20, lambda size: ("/generate", {"json": {"text": "a", "top_logprobs_num": size}})),
    "items": (10_000, lambda size: response(input=[*[{"type": "reasoning"}] * (size - 1), *HELLO])),
    "metadata": (256, lambda size: response(metadata=dict.fromkeys(map(str, range(size)), ""))),
}
LARGE = {
    "answers": (1024, 400, lambda size: ("/v1/completions", {"json": {"prompt": ["a"] * (size // 5), "n": 5}})),
    "characters": (4_000_000, 400, lambda size: ("/tokenize", {"json": {"prompt": "a" * size}})),
    "commas": (1_000_000, 413, lambda size: (CHAT, {"content": b"," * size})),
    "an abort": (64 << 10, 413, lambda size: ("/abort_request", {"content": b" " * size})),
    "form fields": (100, 400, lambda size: form(**dict.fromkeys(map(str, range(size)), ""))),
}


@pytest.mark.parametrize("name", LIMITS)
def test_a_limit_is_reached_and_one_more_is_refused(http, name):
    limit, make = LIMITS[name]
    at, above = (http.post(path, **given) for path, given in (make(limit), make(limit + 1)))
    assert at.status_code == 200, at.text
    assert str(limit) in refusal(above)["message"]


@pytest.mark.parametrize("name", LARGE)
def test_one_more_than_a_large_limit_is_refused(http, name):
    limit, status, make = LARGE[name]
    path, given = make(limit + 1)
    assert str(limit) in refusal(http.post(path, **given), status)["message"]


def test_a_body_that_is_too_large_is_refused_from_its_header(served):
    with connect(served) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {(64 << 20) + 1}\r\n\r\n".encode())
        assert client.recv(100).startswith(b"HTTP/1.1 413")


def test_a_large_body_is_checked_off_the_event_loop(http, monkeypatch):
    threads, read = [], ResponsesBody.read
    monkeypatch.setattr(ResponsesBody, "read", lambda given: threads.append(threading.get_ident()) or read(given))
    for size in (1, 1, 300_000):
        path, given = response(user="a" * size)
        assert http.post(path, **given).status_code == 200
    assert threads[0] == threads[1] != threads[2]


def test_the_default_queue_holds_more_than_the_replicas_can_run():
    engines = [Settings(), Settings(data_parallel_size=8), Settings(max_num_seqs=2000)]
    assert [ServerSettings().queue_places(engine) for engine in engines] == [1024, 8192, 4000]
    assert ServerSettings(max_num_queued_reqs=5).queue_places(engines[1]) == 5


def test_a_server_may_open_a_file_for_each_place_in_its_queue():
    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(1000, hard), hard))
        HttpServer(None)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] >= min(4096, hard)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize("sent", [b"", b"POST / HTTP/1.1\r\nhost", b"GET /health HTTP/1.1\r\nhost: x\r\n\r\nGE"])
def test_a_connection_whose_headers_never_end_is_closed(served, monkeypatch, sent):
    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 0.3)
    with connect(served) as client:
        client.sendall(sent)
        client.settimeout(30)  # less than uvicorn's own wait
        assert read_all(client).count(b"HTTP/1.1") <= sent.count(b"\r\n\r\n")


def test_a_request_that_has_begun_outlasts_that_wait(served, monkeypatch):
    looked, look = [], connection.GuardedConnection._close_if_idle
    monkeypatch.setattr(connection.GuardedConnection, "_close_if_idle", lambda self: looked.append(look(self)))
    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 1)
    with connect(served) as client:
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(BODY)}\r\n\r\n".encode())
        wait_until(lambda: looked)
        client.sendall(BODY)
        assert client.recv(100).startswith(b"HTTP/1.1 200")


@pytest.mark.parametrize(
    "sent",
    [
        b"\x16\x03\x01 TLS\r\n\r\n",
        b"GET / HTTP/1.1\r\nhost: x\r\ncontent-length: -1\r\n\r\n",
        b"GET / HTTP/1.1\r\ncookie: ".ljust((64 << 10) + 1, b"a"),
        b"GET /version " + CHUNKED + b"no size\r\n",
    ],
    ids=range(4),
)
def test_what_is_not_http_gets_an_error_in_the_usual_shape(served, no_error_is_logged, sent):
    with connect(served) as client:
        client.sendall(sent)
        head, _, body = read_all(client).partition(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 400") and NOT_HTTP in json.loads(body)["error"]["message"]


def test_a_body_that_goes_wrong_after_its_refusal_only_ends_the_connection(served, no_error_is_logged):
    with connect(served) as client:
        client.sendall(b"POST /none " + CHUNKED)
        assert client.recv(12) == b"HTTP/1.1 404"
        client.sendall(b"no size\r\n")
        assert NOT_HTTP.encode() not in read_all(client)


def mutated(data, rng):
    """Bytes changed, dropped, repeated, or replaced with some that mean something to a parser."""
    data, words = bytearray(data), [b"\r\n", b"\0", b"\xff", b'"', b";", b"[", b"--b", b"%", b"=", b"*=x''", b"9" * 30]
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        span = slice(start, start + rng.choice((0, 1, 1, 8)))
        data[span] = rng.choice([rng.randbytes(1), b"", data[span] * 3, rng.choice(words)])
    return bytes(data)


@pytest.mark.parametrize("rounds", [60, pytest.param(3000, marks=pytest.mark.long)])
def test_no_damaged_request_line_header_body_or_form_gives_a_500(served, no_error_is_logged, rounds):
    rng, statuses = random.Random(rounds), set()
    samples = [
        (f"POST {CHAT}", "application/json", BODY),
        (f"POST {AUDIO}", FORM_TYPE + "; charset=utf-8", FORM + b"--b--\r\n"),
        ("GET /v1/models/tiny%20?a=b", "text/plain", b"{}"),
    ]
    for line, kind, body in samples * rounds:
        head = f"{line} HTTP/1.1\r\ncontent-type: {kind}\r\nx-request-id: a\r\norigin: http://[::1]:1\r\nhost: [::1]:1"
        head, body = (mutated(head.encode(), rng), body) if rng.random() < 0.5 else (head.encode(), mutated(body, rng))
        with connect(served) as client:
            client.sendall(head + b"\r\ncontent-length: %d\r\n\r\n" % len(body) + body)
            statuses.add(status := int(client.recv(12)[9:]))
            assert status < 500, (head, body)
    assert {200, 400, 404} <= statuses
