"""Access, the queue, the log and metrics, on a real server on loopback."""

import asyncio
import contextlib
import json
import logging
import socket
import threading
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from mirada.runner.runner import Runner
from mirada.server.app import ROUTES
from mirada.server.http import body, connection
from mirada.server.service import Service
from mirada.tasks.async_engine import AsyncEngine
from tests.support.serving import GREEDY, HELLO, photo, refusal, serving, wait_until

CHAT = "/v1/chat/completions"
KEY = {"authorization": "Bearer first"}
SITE = "https://app.example"


@pytest.fixture(scope="module")
def small(tiny_smolvlm):
    with serving(tiny_smolvlm, {"max_num_queued_reqs": 4, "max_queued_bytes": 1 << 20}) as served:
        yield served


@pytest.fixture(scope="module")
def locked(tiny_llama):
    with (
        serving(tiny_llama, {"api_key": ["first", "second"], "allowed_origins": [SITE]}) as served,
        httpx.Client(base_url=served.url) as client,
    ):
        yield client


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.INFO, "mirada.server")
    return lambda word="": [line for line in caplog.messages if word in line]


def scrape(served):
    with urllib.request.urlopen(f"{served.url}/metrics") as reply:
        families = text_string_to_metric_families(reply.read().decode())
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


def queued(served):
    samples = scrape(served)
    return value(samples, "mirada:queued_sequences"), value(samples, "mirada:queued_bytes")


@contextlib.contextmanager
def begun(served, length, content="", head=""):
    with socket.socket() as client:
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        client.connect(("127.0.0.1", httpx.URL(served.url).port))
        client.sendall(f"POST {CHAT} HTTP/1.1\r\nhost: x\r\n{head}content-length: {length}\r\n\r\n{content}".encode())
        yield client


def test_every_route_but_health_needs_a_key(locked):
    for method, path in [*((route.method, route.path) for route in ROUTES), ("GET", "/unknown"), ("GET", "/health/")]:
        assert locked.request(method, path).status_code == (200 if path == "/health" else 401), path
    for wrong in (b"Bearer", b"Bearer firs", b"Bearer first1", b"Basic first", b"first", b"Bearer \xe9"):
        assert refusal(locked.get("/v1/models", headers={"authorization": wrong}), 401)["code"] == "invalid_api_key"
    for right in ("Bearer first", "bearer second"):
        assert locked.get("/v1/models", headers={"authorization": right}).status_code == 200


def test_an_allowed_origin_gets_cors_headers_and_preflights_without_a_key(locked):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "authorization"}
    replies = [
        locked.options(CHAT, headers={"origin": SITE, **asking}),
        locked.get("/version", headers={"origin": SITE, **KEY}),
        locked.get("/version", headers={"origin": SITE}),
        locked.get("/version", headers={"origin": SITE + ".org", **KEY}),
    ]
    seen = [(reply.status_code, reply.headers.get("access-control-allow-origin")) for reply in replies]
    assert seen == [(200, SITE), (200, SITE), (401, SITE), (403, None)]
    named = {"origin": "http://box.example", "host": "box.example"}
    assert locked.get("/version", headers=named | KEY).status_code == 200


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"host": "proxy.example"}, 200),
        ({"origin": "http://127.0.0.1:8000", "host": "127.0.0.1:8000"}, 200),
        ({"origin": "http://[::1]:8000", "host": "[::1]:8000"}, 200),
        ({"origin": "http://localhost:8000", "host": "localhost:8000"}, 200),
        ({"origin": SITE, "host": "app.example"}, 200),
        ({"origin": SITE, "sec-fetch-site": "same-origin"}, 200),
        ({"origin": SITE}, 403),
        ({"origin": "null"}, 403),
        ({"origin": "http://[", "host": "["}, 403),
        ({"origin": "http://localhost:3000", "host": "localhost:8000"}, 403),
        ({"origin": "http://rebound.example:8000", "host": "rebound.example:8000"}, 403),
        ({"origin": "http://localhost.example", "host": "localhost.example"}, 403),
    ],
)
def test_without_a_key_only_the_servers_own_pages_are_answered(small, headers, status):
    reply = httpx.post(f"{small.url}/ping", headers=headers)
    assert reply.status_code == status and "access-control-allow-origin" not in reply.headers


def test_a_full_queue_refuses_until_its_places_come_back(small, monkeypatch):
    assert "max_num_queued_reqs" in refusal(small.post(n=5))["message"]
    go, run = threading.Event(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda self, step: go.wait() and run(self, step))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(small.post, n=3)
        try:
            wait_until(lambda: queued(small)[0] == 3)
            replies = [small.post(n=2, stream=stream) for stream in (False, True)]
            assert httpx.get(f"{small.url}/health").status_code == 200
        finally:
            go.set()
    assert all(refusal(reply, 429) and reply.headers["retry-after"] == "1" for reply in replies)
    assert first.result().status_code == 200
    assert small.post(n=4, messages=[{"role": "king"}]).status_code == 400
    assert small.post(n=4).status_code == 200 and queued(small) == (0, 0)


def test_bodies_hold_bytes_from_their_headers_on(small, lines):
    with begun(small, (1 << 20) - 10, head="x-request-id: cut\r\n"):
        wait_until(lambda: queued(small)[1])
        for content in (b" " * 11, iter([b" " * 6] * 2)):
            assert "max_queued_bytes" in refusal(small.post_bytes(content), 429)["message"]
        assert httpx.post(f"{small.url}/abort_request", json={"rid": "x" * 20}).status_code != 429
    wait_until(lambda: lines("id=cut"))
    assert lines("id=cut")[0].endswith("client left") and queued(small) == (0, 0)


def test_a_body_that_stalls_gets_a_408(small, monkeypatch):
    monkeypatch.setattr(body, "BODY_SECONDS", 0.05)
    with begun(small, 100, "{") as client:
        assert client.recv(100).startswith(b"HTTP/1.1 408") and queued(small) == (0, 0)


def test_a_client_that_never_reads_is_dropped(small, monkeypatch, lines):
    async def endless(outputs):
        *_, last = [output async for output in outputs]
        last.finished, last.outputs[0].finish_reason = False, None
        while True:
            last.outputs[0].text += "a" * 100_000
            yield last
            await asyncio.sleep(0)

    generate = AsyncEngine.generate
    monkeypatch.setattr(AsyncEngine, "generate", lambda *given, **named: endless(generate(*given, **named)))
    monkeypatch.setattr(connection, "UNREAD_SECONDS", 0.05)
    content = json.dumps({"messages": HELLO, **GREEDY, "stream": True})
    with begun(small, len(content), content):
        wait_until(lambda: lines("client left"))
        assert queued(small) == (0, 0)


def test_a_client_that_sends_all_before_it_reads_sees_its_refusal(small, locked):
    for url, status in ((small.url, 413), (str(locked.base_url), 401)):
        with pytest.raises(urllib.error.HTTPError) as caught:  # urllib also asks to close the connection
            urllib.request.urlopen(url + CHAT, b" " * (30 << 20))
        assert caught.value.code == status and json.load(caught.value)["error"]["message"]


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@settings(max_examples=50, derandomize=True, deadline=None)
@given(VALUES, st.booleans())
def test_the_parser_of_large_bodies_reads_what_was_written(item, escaped):
    assert body.parse_object(json.dumps({"a": item}, ensure_ascii=escaped), interruptible=True) == {"a": item}


def test_a_large_body_with_characters_split_between_pieces(small):
    fields = {"messages": [{"role": "user", "content": "é😀"}], **GREEDY}
    data = json.dumps(fields, ensure_ascii=False).encode()
    reply = small.post_bytes(iter([b" " * body.SMALL_BODY, *(bytes([byte]) for byte in data)]))
    assert reply.json()["choices"] == small.post(**fields).json()["choices"]
    for bad, words in ((b"[" * 100_000, "limit of 32"), (b'{"a": NaN}', "NaN"), (b"{}\xc3", "UTF-8")):
        assert words in refusal(small.post_bytes(b" " * body.SMALL_BODY + bad))["message"]


def test_a_request_has_an_id_and_one_line_without_its_words(small, lines):
    def send(path, name, **fields):
        reply = httpx.post(small.url + path, json={**GREEDY, **fields}, headers={"x-request-id": name})
        wait_until(lambda: lines(reply.headers["x-request-id"]))
        return reply, *lines(reply.headers["x-request-id"])

    scrape(small), httpx.get(f"{small.url}/health")
    reply, line = send(CHAT + "?secret", "trace-1", messages=photo(), ignore_eos=True)
    assert reply.json()["id"] == "chatcmpl-trace-1"
    assert line.startswith(f"POST {CHAT} 200 id=trace-1 prompt_tokens={reply.json()['usage']['prompt_tokens']} ")
    assert "output_tokens=12 images=1 finish=length seconds=" in line
    assert " 400 " in send(CHAT, "secret\tid", messages=[{"role": "secret"}])[1]
    assert send("/secret%0A", "secret" * 30)[1].startswith("POST other 404 ")
    assert not lines("secret") and not lines("/health") and not lines("/metrics")


def test_a_failure_is_logged_without_its_message(small, lines, monkeypatch, caplog):
    monkeypatch.setattr(Service, "name_for", lambda self, name: {}[name])
    refusal(small.post(model="secret"), 500)
    wait_until(lambda: lines(" 500 "))
    assert lines("KeyError") and "secret" not in caplog.text


def test_metrics_agree_with_the_replies(tiny_smolvlm):
    with serving(tiny_smolvlm, {"metrics_prefix": "vllm"}) as served:
        asked = [{"messages": photo()}, {"messages": photo()}, {"n": 2}]
        replies = [served.post(**fields, ignore_eos=True).json() for fields in asked]
        httpx.get(f"{served.url}/v1/models/nothing")
        samples = scrape(served)
    prompt = sum(reply["usage"]["prompt_tokens"] for reply in replies)
    expected = {
        "prompt_tokens_total": prompt,
        "prefix_cache_queries_total": prompt,
        "request_prompt_tokens_sum": prompt,
        "prefix_cache_hits_total": sum(r["usage"]["prompt_tokens_details"]["cached_tokens"] for r in replies),
        "generation_tokens_total": 48,
        "request_generation_tokens_sum": 48,
        "inter_token_latency_seconds_count": 44,
        "time_to_first_token_seconds_count": 3,
        "e2e_request_latency_seconds_count": 3,
        "mm_cache_queries_total": 2,
        "mm_cache_hits_total": 1,
        "request_media_decode_time_seconds_count": 2,
        "request_encoder_forward_time_seconds_sum": sum(r["timings"]["encoder_forward_time"] for r in replies),
        "request_decode_time_seconds_sum": sum(reply["timings"]["decode_time"] for reply in replies),
    }
    found = {name: value(samples, f"vllm:{name}", model_name="tiny", engine="0") for name in expected}
    assert found == pytest.approx(expected)
    assert value(samples, "vllm:request_success_total", finished_reason="length") == 4
    buckets = [value(samples, "vllm:request_params_n_bucket", le=bound) for bound in ("1.0", "2.0", "+Inf")]
    assert buckets == [2, 3, 3]
    assert value(samples, "http_requests_total", handler=CHAT, method="POST", status="200") == 3
    assert value(samples, "http_requests_total", handler="/v1/models/{model}", status="404") == 1
