"""Folders of pictures, and a stand-in server whose answer tells which file it was sent."""

import base64
import contextlib
import csv
import hashlib
import http.server
import io
import json
import random
import threading

from PIL import Image


def picture(seed, size=(24, 16)) -> bytes:
    file = io.BytesIO()
    Image.frombytes("RGB", size, random.Random(seed).randbytes(3 * size[0] * size[1])).save(file, "PNG")
    return file.getvalue()


def pictures(folder, count, broken=()):
    """Those that are broken are empty, cut short, or text."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        data = picture(number)
        if number in broken:
            data = (b"", data[: len(data) // 2], b"<html>Not found</html>")[list(broken).index(number) % 3]
        (folder / f"{number:05}.png").write_bytes(data)
    return folder


def digest(data: bytes) -> str:
    return hashlib.md5(data).hexdigest()


def rows_of(path) -> dict:
    """By id, which none may have twice."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))
    assert len({row["id"] for row in rows}) == len(rows)
    return {row["id"]: row for row in rows}


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path not in self.server.files:
            return self._reply(200, {"data": [{"id": "mock"}, {"id": "other"}]})
        self.server.fetched.append(self.path)
        self.send_response(200)
        self.end_headers()
        return self.wfile.write(self.server.files[self.path])

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if self.path != "/v1/chat/completions":
            return self._reply(404, {})
        if unknown := self.server.unknown_fields & set(body):
            return self._reply(400, {"error": {"message": f"no such fields: {unknown}"}})
        *media, text = body["messages"][-1]["content"]
        files = [base64.b64decode(part["image_url"]["url"].partition(",")[2]) for part in media if "image_url" in part]
        self.server.asked.append(body)
        if status := self.server.gate():
            return self._reply(status, {"error": {"message": "not now"}})
        if len(files) < len(media) or not all(b"IEND" in file for file in files):
            return self._reply(400, {"error": {"message": "a bad picture"}, "input": list(body)})
        message = {"content": self.server.say(text["text"], files)}
        return self._reply(200, {"choices": [{"message": message, "finish_reason": self.server.ending}]})

    def _reply(self, status, body):
        with contextlib.suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


class _Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@contextlib.contextmanager
def mock_server():
    """`gate` may wait, or give a status to refuse with. `say` gives the answer. `files` are served by their paths."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.asked, server.gate, server.say = [], lambda: None, lambda text, files: " ".join(map(digest, files))
        server.ending = "stop"
        server.unknown_fields = set()
        server.files = {}
        server.fetched = []
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
