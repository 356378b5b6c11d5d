"""Downloading and the cache, against a small hub on loopback.

The hub client reads its settings on import, so each load is a process of its own.
"""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mirada.checkpoint.hub import cached

NAME, COMMIT = "someone/model", "c0ffee00" * 5
SHARDS = {"a": "model-1.safetensors", "b": "model-2.safetensors"}
NEEDED = {
    "config.json": '{"hidden_size": 7}',
    "model.safetensors.index.json": json.dumps({"weight_map": SHARDS}),
    **{file: f"weights of {tensor}" for tensor, file in SHARDS.items()},
}
FILES = NEEDED | dict.fromkeys(["trainer_state.json", "onnx/config.json", "consolidated.safetensors"], "{}")

LOAD = """
import os, resource, sys, time
from mirada.checkpoint.weight_files import weight_files
from mirada.checkpoint.files import Checkpoint
from mirada.core.errors import CheckpointError
name, revision, parts = sys.argv[1:]
time.sleep = lambda seconds: None  # between the client's attempts
if "ROOM" in os.environ:
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(os.environ["ROOM"]),) * 2)
try:
    checkpoint = Checkpoint(name, revision or None)
    print(checkpoint.config.count("hidden_size"))
    if parts == "tokenizer":
        from mirada.prompt.text.tokenizer import Tokenizer
        print(Tokenizer(checkpoint, None).encode("ab"))
    for path in weight_files(checkpoint) if parts == "all" else ():
        print(path.read_text())
except CheckpointError as error:
    sys.exit(str(error))
"""
LOADED = "7\nweights of a\nweights of b\n"


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        if self.server.fault == "silent":
            self.rfile.read()
        elif path in (f"/api/models/{NAME}", *(f"/api/models/{NAME}/revision/{one}" for one in ("main", COMMIT))):
            self.reply(json.dumps({"id": NAME, "sha": COMMIT}))
        elif path == f"/api/models/{NAME}/tree/{COMMIT}":
            listing = [{"type": "file", "path": f, "size": len(text), "oid": digest(text)} for f, text in FILES.items()]
            self.reply(json.dumps(listing))
        elif (file := path.removeprefix(f"/{NAME}/resolve/{COMMIT}/")) in FILES:
            self.server.fetched.add(file)
            self.reply(FILES[file], ETag=digest(FILES[file]), **{"X-Repo-Commit": COMMIT})
        elif "/gated" in path:
            self.reply("{}", 403, **{"X-Error-Code": "GatedRepo"})
        else:
            self.reply("{}", 404, **{"X-Error-Code": "RevisionNotFound" if NAME in path else "RepoNotFound"})

    do_HEAD = do_GET

    def reply(self, text, status=200, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET" and self.server.fault and self.path.endswith(SHARDS["b"]):
            self.wfile.write(text[:5].encode())
            if self.server.fault == "stalled":
                self.server.stalled.set()
                self.rfile.read()
        elif self.command == "GET":
            self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def digest(text):
    return hashlib.sha1(text.encode()).hexdigest()


@pytest.fixture
def hub():
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.fetched, server.fault, server.stalled = set(), None, threading.Event()
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(params=["offline", "unreachable"])
def no_hub(request):
    """The environment of a process that cannot use the hub."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # never listening, and nobody else can take the port
        endpoint = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}
        yield {"HF_HUB_OFFLINE": "1"} if request.param == "offline" else endpoint


@pytest.fixture
def load(hub, tmp_path):
    def load(name=NAME, revision="", parts="all", run=subprocess.run, **changes):
        kept = {
            k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING")) and "proxy" not in k.lower()
        }
        own = {"HF_HOME": str(tmp_path), "HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}"}
        command = [sys.executable, "-c", LOAD, name, revision, parts]
        return run(command, env=kept | own | changes, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return load


def assert_refused(result, *words):
    assert result.returncode == 1
    assert all(word in result.stderr.splitlines()[-1] for word in words), result.stderr
    assert "Traceback" not in result.stderr


def test_a_download_takes_only_what_is_needed_and_reports_to_stderr(hub, load):
    configs = load(parts="configs")
    assert (configs.stdout, configs.stderr) == ("7\n", "")
    assert hub.fetched == set(NEEDED) - set(SHARDS.values())
    first = load()
    assert first.stdout == LOADED
    assert first.stderr == f"Downloading the weights of {NAME} (0.00 GB)\n"  # a bar is for terminals
    assert hub.fetched == set(NEEDED)
    hub.fetched.clear()
    again = load(HF_HUB_DISABLE_PROGRESS_BARS="0")
    assert (again.stdout, again.stderr, hub.fetched) == (LOADED, "", set())


def test_the_cache_is_found_without_the_client_only_when_it_is_whole(load, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path))
    monkeypatch.delenv("HF_HUB_CACHE", raising=False)
    assert cached(NAME, None, ["config.json"]) is None
    load(parts="configs")
    folder = cached(NAME, None, ["config.json", "absent.json"])
    assert folder.name == COMMIT and folder == cached(NAME, COMMIT, ["config.json"])
    assert cached(NAME, None, ["config.json", "*.safetensors"]) is None
    assert cached(NAME, "other", ["config.json"]) is None


def test_a_vocabulary_in_two_files_and_a_stale_index(load, monkeypatch):
    for file in SHARDS.values():
        monkeypatch.delitem(FILES, file)
    monkeypatch.setitem(FILES, "model.safetensors", "all weights")
    monkeypatch.setitem(FILES, "tokenizer_config.json", '{"tokenizer_class": "GPT2Tokenizer"}')
    monkeypatch.setitem(FILES, "vocab.json", '{"a": 0, "b": 1, "ab": 2}')
    monkeypatch.setitem(FILES, "merges.txt", "a b")
    assert load(parts="tokenizer").stdout == "7\n[2]\n"
    assert load().stdout == "7\nall weights\n"


def test_without_the_hub_the_cache_serves_what_it_has(load, no_hub):
    assert_refused(load(**no_hub), NAME, "cache")
    load()
    for revision in ("", COMMIT):
        result = load(revision=revision, **no_hub)
        assert (result.stdout, result.stderr) == (LOADED, "")


@pytest.mark.timeout(90)
def test_a_hub_that_never_answers(hub, load):
    load(parts="configs")
    hub.fault = "silent"
    result = load(HF_HUB_ETAG_TIMEOUT="1")
    assert_refused(result, NAME, "the hub does not answer")
    assert result.stdout == "7\n"  # the configs came from the cache


def test_a_download_that_is_cut_or_killed_is_never_used_and_the_next_mends_it(hub, load, tmp_path):
    hub.fault = "cut"
    assert_refused(load(), NAME, "the download failed")
    hub.fault = "stalled"
    with load(run=subprocess.Popen) as process:
        try:
            assert hub.stalled.wait(120)
            load(parts="configs")
            assert len(list(tmp_path.rglob("*.incomplete"))) == 1  # it is still being written
        finally:
            process.kill()
    assert_refused(load(HF_HUB_OFFLINE="1"), NAME, "whole in the cache")
    hub.fault = None
    hub.fetched.clear()
    assert (load().stdout, hub.fetched) == (LOADED, {SHARDS["b"]})
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_full_disk_names_the_folder(load, tmp_path, monkeypatch):
    monkeypatch.setitem(FILES, SHARDS["b"], "b" * 100_000)
    assert_refused(load(ROOM="50000"), f"cannot be saved in {tmp_path}", "HF_HOME")
    assert load().stdout.endswith("b" * 100_000 + "\n")


@pytest.mark.long
def test_a_config_that_is_damaged_or_lost_in_the_cache(load, tmp_path):
    load(parts="configs")
    [blob] = (link.resolve() for link in tmp_path.glob("hub/*/snapshots/*/config.json"))
    blob.write_text('{"hidden')
    assert_refused(load(), "config.json", f"delete {blob}")
    blob.unlink()
    assert_refused(load(HF_HUB_OFFLINE="1"), NAME, "whole in the cache")
    assert load().stdout == LOADED


@pytest.mark.long
def test_files_that_the_hub_lacks_are_not_asked_for(load, monkeypatch):
    for file in NEEDED.keys() - {"config.json"}:
        monkeypatch.delitem(FILES, file)
    monkeypatch.setitem(FILES, "pytorch_model.bin", "old weights")
    assert load().stderr.count("\n") == 1
    again = load()
    assert (again.stdout, again.stderr) == ("7\nold weights\n", "")


@pytest.mark.parametrize(
    ("name", "revision", "message"),
    [
        ("someone/else", "", "the hub does not know it"),
        ("someone/gated", "", "is gated"),
        (NAME, "v9", "has no revision 'v9'"),
        ("not a/hub/name", "", "nor a hub name"),
    ],
)
def test_a_model_that_cannot_be_had(load, name, revision, message):
    result = load(name, revision)
    assert_refused(result, name, message)
    assert result.stderr.count("\n") == 1
