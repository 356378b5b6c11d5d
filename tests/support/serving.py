"""A real server on loopback, and the requests that tests send it."""

import base64
import contextlib
import io
import json
import threading
import time
from dataclasses import dataclass

import httpx
import openai

from mirada.cli.picture import draw_picture
from mirada.server.app import App
from mirada.server.http.listener import listen, url_of
from mirada.server.http.server import HttpServer
from mirada.server.service import Service
from mirada.server.settings import ServerSettings
from tests.samples.clips import clip, numbered

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "temperature": 0, "max_tokens": 12}


@dataclass
class Served:
    service: Service
    url: str
    sdk: openai.OpenAI

    @property
    def engine(self):
        return self.service.engine

    def chat(self, messages=HELLO, **fields):
        return self.sdk.chat.completions.create(messages=messages, **GREEDY | fields)

    def post(self, **fields):
        return self.post_bytes(json.dumps({"messages": HELLO, **GREEDY, **fields}))

    def post_bytes(self, content):
        return httpx.post(f"{self.url}/v1/chat/completions", content=content, timeout=60)

    def plan(self, **fields):
        return httpx.post(f"{self.url}/v1/plan", json={"messages": HELLO, **GREEDY, **fields}, timeout=60)

    def metric(self, name):
        return next(metric.value for metric in self.engine.get_metrics() if metric.name == f"mirada:{name}")


@contextlib.contextmanager
def serving(folder, server=None, **settings):
    """`server` has the fields of ServerSettings."""
    own = ServerSettings(**{"served_model_name": ["tiny"], **(server or {})})
    with Service(folder, own, threads=1, **settings) as service, listen("127.0.0.1", 0) as listener:
        server, url = HttpServer(App(service)), url_of(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as sdk:
                yield Served(service, url, sdk)
        finally:
            server.stop()
            thread.join()


def data_url(seed=0):
    file = io.BytesIO()
    draw_picture(seed).resize((60, 40)).save(file, "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


def about(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What is it?"}]}]


def photo(seed=0):
    return about({"type": "image_url", "image_url": {"url": data_url(seed)}})


def film(**options):
    url = "data:video/mp4;base64," + base64.b64encode(clip(40, fps=10)).decode()
    return about({"type": "video_url", "video_url": {"url": url}, **options})


def jpeg_frames(count, **options):
    files = [io.BytesIO() for _ in range(count)]
    for number, file in enumerate(files):
        numbered(number).save(file, "JPEG")
    url = ",".join(["data:video/jpeg;base64", *(base64.b64encode(file.getvalue()).decode() for file in files)])
    return about({"type": "video_url", "video_url": {"url": url}, **options})


def refusal(response, status=400):
    assert response.status_code == status
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def planned(media):
    """Without what depends on the caches."""
    return [{key: value for key, value in item.items() if key != "units_encoded"} for item in media]


def wait_until(condition):
    """The test's own timeout ends a wait that never would."""
    while not condition():
        time.sleep(0.01)
