"""/v1/realtime, with the events that vLLM's example client sends."""

import asyncio
import base64
import json
import logging
import threading

import httpx
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from mirada.server.http import connection
from mirada.server.routes import realtime
from mirada.tasks.transcription.transcriber import Transcriber
from tests.samples.speaking import MODEL, take_tones_for_speech, tones
from tests.support.serving import serving, wait_until
from tests.tasks.live.support import install_ear, text_of

KEY = {"authorization": "Bearer key"}
SOUND = tones([(0.5, 1.5), (2.5, 3.5), (40, 41)])
APPEND = "input_audio_buffer.append"
COMMIT = "input_audio_buffer.commit"


@pytest.fixture(scope="module")
def served():
    with serving(MODEL, {"api_key": ["key"], "max_num_queued_reqs": 2, "shutdown_timeout": 1}) as served:
        yield served


@pytest.fixture(autouse=True)
def frees_its_places(served):
    yield
    wait_until(lambda: metric(served, "mirada:queued_sequences") == metric(served, "mirada:queued_bytes") == 0)


def metric(served, start):
    lines = httpx.get(served.url + "/metrics", headers=KEY).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(start))


def opened(served, path="/v1/realtime", headers=KEY):
    return connect(served.url.replace("http", "ws") + path, additional_headers=headers, proxy=None)


def send(socket, kind, **fields):
    socket.send(json.dumps({"type": kind, **fields}))


def receive(socket, kind):
    event = json.loads(socket.recv(60))
    assert event["type"] == kind, event
    return event


def speak(socket, samples, size=1 << 15):
    pcm = (samples * 32767).astype("<i2").tobytes()
    for start in range(0, len(pcm), size):
        send(socket, APPEND, audio=base64.b64encode(pcm[start : start + size]).decode())


def finish(socket):
    """The deltas joined, and the last event."""
    send(socket, COMMIT, final=True)
    deltas = ""
    while (event := json.loads(socket.recv(60)))["type"] == "transcription.delta":
        deltas += event["delta"]
    assert event["type"] == "transcription.done", event
    return deltas, event


def test_vllms_client_gets_its_text_twice_on_one_socket_and_is_logged(served, monkeypatch, caplog):
    install_ear(monkeypatch)
    caplog.set_level(logging.INFO, "mirada.server")
    with opened(served, headers=KEY | {"x-request-id": "mine"}) as socket:
        assert receive(socket, "session.created").keys() == {"type", "id", "created"}
        for _ in range(2):
            send(socket, "session.update", model="tiny")
            send(socket, COMMIT)
            speak(socket, SOUND)
            first = receive(socket, "transcription.delta")["delta"]
            deltas, done = finish(socket)
            assert first + deltas == done["text"] == text_of(3) and done["warnings"] == []
            usage = done["usage"]
            assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"] > 0
    wait_until(lambda: "GET /v1/realtime 101 id=mine" in caplog.text)
    assert "audio_seconds=84" in caplog.text and "Tone" not in caplog.text
    assert metric(served, 'http_requests_total{handler="/v1/realtime",method="GET",status="101"}') >= 1


@pytest.mark.parametrize(
    ("path", "headers", "status"),
    [
        ("/v1/realtime", {}, 401),
        ("/v1/realtime", {"authorization": "Bearer other"}, 401),
        ("/v1/realtime", KEY | {"origin": "https://example.com"}, 403),
        ("/v1/realtime?model=other", KEY, 404),
        ("/", {}, 401),
    ],
)
def test_a_handshake_is_refused_as_a_request_is(served, path, headers, status):
    with pytest.raises(InvalidStatus) as refused, opened(served, path, headers):
        pass
    response = refused.value.response
    assert response.status_code == status and json.loads(response.body)["error"]["message"]


def test_streams_take_places_in_the_queue(served):
    with opened(served), opened(served), pytest.raises(InvalidStatus, match="429"), opened(served):
        pass


def test_bad_events_get_errors_and_change_nothing(served, monkeypatch):
    install_ear(monkeypatch)
    bad = [
        ("{", "invalid_json"),
        ("[]", "invalid_json"),
        ("[" * 300_000, "invalid_json"),
        (b"\0\0", "invalid_json"),
        ({"type": ["response.create"]}, "unknown_event"),
        ({}, "unknown_event"),
        ({"type": APPEND}, "invalid_event"),
        ({"type": APPEND, "audio": "AA=="}, "invalid_audio"),
        ({"type": APPEND, "audio": "é\ud800!"}, "invalid_audio"),
        ({"type": COMMIT, "final": "yes"}, "invalid_event"),
        ({"type": "session.update", "model": "other"}, "model_not_found"),
        ({"type": "session.update", "language": "Elvish"}, "invalid_event"),
    ]
    with opened(served) as socket:
        receive(socket, "session.created")
        for event, code in bad:
            socket.send(json.dumps(event) if isinstance(event, dict) else event)
            assert receive(socket, "error")["code"] == code, event
        speak(socket, SOUND[:100])
        send(socket, "session.update", language="en")
        assert "before the first sound" in receive(socket, "error")["error"]
        speak(socket, SOUND[100:])
        assert finish(socket)[0] == text_of(3)


def test_a_message_that_is_too_large_closes_only_its_own_socket(served):
    with opened(served) as other, opened(served) as socket:
        receive(socket, "session.created")
        with pytest.raises(ConnectionClosed):
            send(socket, APPEND, audio="A" * realtime.MAX_MESSAGE_BYTES)
            socket.recv(60)
        receive(other, "session.created")
        assert finish(other)[1]["text"] == ""


def test_a_message_in_endless_empty_fragments_closes_its_socket(served, monkeypatch):
    monkeypatch.setattr(connection, "MAX_FRAGMENTS", 20)
    with opened(served) as socket:
        receive(socket, "session.created")
        socket.send(["{", *[""] * 10, "}"])
        receive(socket, "error")
        with pytest.raises(ConnectionClosed):
            socket.send(["{", *[""] * 30, "}"])
            socket.recv(60)


def test_a_silent_client_is_closed_by_the_sockets_deadline_and_not_by_that_of_headers(served, monkeypatch):
    monkeypatch.setattr(connection, "KEEP_ALIVE_SECONDS", 0.5)
    monkeypatch.setattr(realtime, "IDLE_SECONDS", 1.0)
    with opened(served) as socket:
        receive(socket, "session.created")
        assert receive(socket, "error")["code"] == "idle_timeout"
        with pytest.raises(ConnectionClosed, match="1008"):
            socket.recv(60)


def test_a_client_that_leaves_frees_its_work(served, monkeypatch):
    began, ended = threading.Event(), threading.Event()

    async def generate(*_):
        began.set()
        try:
            await asyncio.Future()
        finally:
            ended.set()

    take_tones_for_speech(monkeypatch)
    monkeypatch.setattr(Transcriber, "generate", generate)
    with opened(served) as socket:
        speak(socket, SOUND[:50_000])
        assert began.wait(60)
    assert ended.wait(60)


def test_the_last_event_holds_a_bounded_text(served, monkeypatch):
    install_ear(monkeypatch)
    monkeypatch.setattr(realtime, "MOST_CHARACTERS", 10)
    with opened(served) as socket:
        receive(socket, "session.created")
        speak(socket, SOUND)
        deltas, done = finish(socket)
    assert deltas == text_of(3) and done["text"] == deltas[-10:] and "last 10 characters" in done["warnings"][0]
