"""`mirada bench`, against stand-in servers that note what they are asked, and against the real one."""

import base64
import io
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from mirada.cli.benchmark import report
from mirada.cli.benchmark.workloads import Sample
from mirada.cli.flags import as_arguments
from mirada.cli.main import _app, run
from tests import tiny


def honest(request):
    return 200, {"usage": {"prompt_tokens": 7, "completion_tokens": request["max_tokens"]}}


@pytest.fixture
def asked():
    """(URL, request) for all stand-ins, in order."""
    return []


@pytest.fixture
def stand_in(asked):
    servers = []

    def start(answer=honest):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.reply(200, '{"data": [{"id": "peer"}]}')

            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                asked.append((url, request))
                status, chunk = answer(request)
                self.reply(status, f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n")

            def reply(self, status, text):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(text.encode())

            def log_message(self, *_):
                pass

        servers.append(ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        url = f"http://127.0.0.1:{servers[-1].server_port}"
        threading.Thread(target=servers[-1].serve_forever, args=(0.01,), daemon=True).start()
        return url

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def content(request):
    return request["messages"][0]["content"]


def picture_in(request):
    [url] = [part["image_url"]["url"] for part in content(request) if "image_url" in part]
    return Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2])))


def test_servers_take_turns_on_the_same_new_inputs(stand_in, asked):
    a, b = stand_in(), stand_in()
    assert run(["bench", "--base-url", a, f"{b}/v1/", "--workloads", "prefill", "--repeats", "2"]) == 0
    urls, requests = zip(*asked[2:], strict=True)  # after one each to warm up
    assert urls == (a, b, b, a)
    assert requests[0] == requests[1] != requests[2] == requests[3]
    assert (requests[0]["model"], requests[0]["temperature"], requests[0]["ignore_eos"]) == ("peer", 0, True)


def test_a_picture_is_reused_within_a_round_and_new_in_every_tile_of_the_next(stand_in, asked):
    assert run(["bench", "--base-url", stand_in(), "--workloads", "moved", "again", "--repeats", "2"]) == 0
    photo, again, moved, later, _, _ = (request for _, request in asked[1:])
    assert content(photo)[0] == content(again)[0] == content(moved)[1] and content(photo) != content(again)
    first, second = picture_in(photo), picture_in(later)
    assert first.size == (600, 400)
    boxes = [(x, y, x + 50, y + 50) for x in range(0, 600, 50) for y in range(0, 400, 50)]
    assert all(first.crop(box).tobytes() != second.crop(box).tobytes() for box in boxes)


def test_the_streams_of_a_batch_run_at_once(stand_in, asked):
    together = threading.Barrier(8, timeout=60)

    def answer(request):
        if request["max_tokens"] == 128:
            together.wait()
        return honest(request)

    assert run(["bench", "--base-url", stand_in(answer), "--workloads", "batch", "--repeats", "1"]) == 0
    assert len({content(request) for _, request in asked[1:]}) == 8


@pytest.mark.parametrize(
    ("reply", "words"),
    [
        ((200, {"usage": {"prompt_tokens": 7, "completion_tokens": 5}}), "produced 5 tokens, not the 8"),
        ((200, {"choices": []}), "no stream with usage"),
        ((200, {"error": {"message": "out of memory"}}), "out of memory"),
        ((400, {"error": "too long"}), "HTTP 400"),
    ],
)
def test_a_server_that_does_not_do_the_work_fails_the_run(stand_in, capsys, reply, words):
    assert run(["bench", "--base-url", stand_in(lambda _: reply)]) == 1
    out, err = capsys.readouterr()
    assert not out and words in err and err.count("\n") == 1


def test_bad_targets(capsys):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        for arguments, words in [([url], "no answer"), (["here"], "URL"), ([url, "--threads=1"], "need --model")]:
            assert run(["bench", "--base-url", *arguments]) == 1
            assert words in capsys.readouterr().err


def test_the_server_gets_the_settings_that_bench_was_given():
    arguments = ["--allowed-media-domains", "a.test", "--allowed-media-domains", "b.test", "--no-enable-prefix-caching"]
    arguments += ["--compilation-config", '"NONE"', "--hf-overrides", '{"a": [1]}', "--enforce-eager", "--seed", "-3"]
    flags = _app("bench").parse_args(["bench", *arguments], exit_on_error=False)[1].kwargs
    passed = _app("serve").parse_args(["serve", *as_arguments(flags), "--", "model"], exit_on_error=False)[1]
    assert len(flags) == 6 and (passed.args, passed.kwargs) == (("model",), flags)


def test_a_ratio_above_one_means_that_the_first_server_is_faster():
    def samples(*values):
        return [Sample(value, 10, 0) for value in values]

    taken = {"photo": {"a": samples(1, 9, 2), "b": samples(6)}, "decode": {"a": samples(100), "b": samples(50)}}
    summary = report.summarise({"a": "model", "b": "model"}, taken, 1_250_000_000)
    assert [row["ratio"] for row in summary["results"]] == [None, 3, None, 2]
    lines = [" ".join(line.split()) for line in report.as_table(summary).splitlines()]
    assert lines[1:3] == ["photo a 2.000 s 1.000 to 9.000 10 0", "photo b 6.000 s 6.000 to 6.000 10 0 3.00x"]
    assert "1.25 GB" in lines[-1]


def test_every_workload_on_this_engine(tmp_path, stand_in, capsys):
    model = tiny.build("smolvlm", tmp_path, text={"max_position_embeddings": 8192})  # a token is a byte here
    settings = ["--threads=1", "--no-enforce-eager", "--mm-processor-kwargs", '{"do_image_splitting": false}']
    peer = stand_in()
    assert run(["bench", "--model", str(model), "--base-url", peer, "--repeats=1", "--json", *settings]) == 0
    summary = json.loads(capsys.readouterr().out)
    ours = {row["workload"]: row for row in summary["results"] if row["server"] == "mirada"}
    assert list(ours) == ["photo", "again", "moved", "prefill", "decode", "batch", "ready"]
    assert summary["servers"] == {"mirada": str(model), peer: "peer"}
    assert ours["photo"]["cached_tokens"] == 0 < ours["again"]["cached_tokens"]
    assert ours["photo"]["prompt_tokens"] < 70  # one tile: the setting reached the server
    assert summary["peak_memory_bytes"] is None or summary["peak_memory_bytes"] > 50 << 20
