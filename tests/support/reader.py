"""Someone who types in what the manual says: their files, their models and their server.

A folder wins over a hub's name, so each published model is a link of that name to a tiny checkpoint.
"""

import base64
import contextlib
import functools
import http.server
import io
import json
import os
import re
import socket
import threading
from pathlib import Path

import openai
import torch

from mirada import LLM, AsyncLLM, SamplingParams
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.weight_files import weight_files
from mirada.cli.picture import draw_picture
from mirada.engine.engine import Engine
from tests import tiny
from tests.adapters import by_hand
from tests.samples import speaking
from tests.samples.clips import clip
from tests.samples.documents import filled, pdf
from tests.samples.recordings import recording
from tests.support import manual
from tests.support.prompting import IMAGE, frames, processor, tiny_folder
from tests.support.serving import HELLO, data_url, serving
from tests.tiny import eagle

SMOLVLM, QWEN, OMNI = "HuggingFaceTB/SmolVLM-256M-Instruct", "Qwen/Qwen3-VL-2B-Instruct", "Qwen/Qwen2.5-Omni-3B"
TEXT, MOE = "HuggingFaceTB/SmolLM2-135M-Instruct", "Qwen/Qwen3-VL-30B-A3B-Instruct"
WHISPER, SIGLIP = "openai/whisper-base", "google/siglip2-base-patch16-224"
TINY = {SMOLVLM: "smolvlm", QWEN: "qwen3_vl", OMNI: "qwen2_5_omni", TEXT: "llama", MOE: "qwen3_moe", SIGLIP: "siglip"}
DOCLING = "ibm-granite/granite-docling-258M"
TINY[DOCLING] = "smolvlm"
PAGES_MODEL = {
    "docs/guides/search.md": SIGLIP,
    "docs/guides/speech.md": WHISPER,
    "docs/reference/embeddings.md": SIGLIP,
    "docs/reference/generation/speculation.md": TEXT,
    "docs/reference/media/audio.md": OMNI,
    "docs/reference/media/precomputed.md": QWEN,
    "docs/reference/media/video.md": QWEN,
    "docs/reference/scaling/experts.md": MOE,
}
"""What `llm`, `model` and port 8000 stand for on a page, if not SmolVLM."""
SCHEMA = {"properties": {"total": {"enum": [1, 2]}}, "required": ["total"], "additionalProperties": False}


def _picture(format):
    file = io.BytesIO()
    draw_picture().resize((60, 40)).save(file, format)
    return file.getvalue()


@functools.cache
def _published(name):
    return weight_files(Checkpoint(name, offline=True))[0].parent


def _shown(language, start):
    """A file that the manual shows."""
    return next(block.text for block in manual.blocks(language) if block.text.startswith(start)).encode()


@functools.cache
def files():
    speech = speaking.tones([(0, 1), (2, 3)])
    contents = {
        "photo.jpg other.jpg cat.jpg photos/17.jpg": _picture("JPEG"),
        "before.png after.png photos/18.png": _picture("PNG"),
        "clip.mp4": clip(20),
        "invoice.pdf report.pdf": pdf([filled((0, 0, 30 * number), (18, 12)) for number in range(7)]),
        "scans/2026/a.pdf": pdf([filled((0, 0, 0)), filled((9, 9, 9))]),
        "talk.mp3 recordings/a.mp3": recording(speech, format="mp3", codec="libmp3lame"),
        "talk.mp4 call.m4a interview.m4a": recording(speech, format="mp4", codec="aac"),
        "notes.txt": b"Buy milk.",
        "invoice.json": json.dumps({"type": "object", **SCHEMA}).encode(),
        "products.csv": _shown("csv", "id,file"),
        "requests.jsonl": _shown("json", '{"custom_id"'),
        "record.json": _shown("json", '{"format": "mirada.expert_record"'),
    }
    return {name: content for names, content in contents.items() for name in names.split()}


class Reader(contextlib.ExitStack):
    """Works in the current folder, and can connect only to ports that this process has opened meanwhile."""

    def __init__(self, block, factory, monkeypatch):
        super().__init__()
        self._factory, self._patch, self.model = factory, monkeypatch, PAGES_MODEL.get(block.page, SMOLVLM)
        for name, content in files().items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_bytes(content)
        named = block.text + (WHISPER if "mirada transcribe" in block.text else "")
        named += DOCLING if "mirada convert" in block.text else ""
        for name in {SMOLVLM, self.model, *filter(named.__contains__, [*TINY, WHISPER, f"{QWEN}-FP8"])}:
            Path(name).parent.mkdir(exist_ok=True)
            Path(name).symlink_to(self._checkpoint(name, block.page))
        if "my-adapter" in block.text:
            Path("my-adapter").symlink_to(by_hand.make(Path(SMOLVLM), factory.mktemp("adapter")).folder)
        eagle.build(Path("a-head-for-it"))
        speaking.Ear().install(monkeypatch)
        monkeypatch.setattr("mirada.ops.select.usable_cores", lambda: 1)
        self._close_engines()
        self._stay_at_home()

    def _checkpoint(self, name, page):
        if name == WHISPER:  # a tiny one has no tokens for times or languages
            return _published(speaking.MODEL)
        if name == TEXT and page.endswith("/structured-output.md"):  # random weights never close a string
            return _published(name)
        if name.endswith("-FP8"):
            return tiny.build(TINY[name.removesuffix("-FP8")], self._factory.mktemp("fp8"), fp8=(16, 16))
        return tiny_folder(TINY[name], self._factory)

    def _close_engines(self):
        start = Engine.__init__

        def started(engine, *arguments, **settings):
            start(engine, *arguments, **settings)
            self.callback(engine.close)

        self._patch.setattr(Engine, "__init__", started)

    def _stay_at_home(self):
        own, listen, resolve, connect = set(), socket.socket.listen, socket.getaddrinfo, socket.socket.connect

        def listening(listener, *arguments):
            own.add(listener.getsockname())
            listen(listener, *arguments)

        def resolving(host, *arguments, **options):
            assert host in ("127.0.0.1", b"127.0.0.1"), f"{host} has no stand-in"
            return resolve(host, *arguments, **options)

        def connecting(client, address):
            assert address in own, f"{address} has no stand-in"
            connect(client, address)

        self._patch.setattr(socket.socket, "listen", listening)
        self._patch.setattr(socket, "getaddrinfo", resolving)
        self._patch.setattr(socket.socket, "connect", connecting)
        for name in [name for name in os.environ if name.lower().endswith(("_proxy", "_api_key"))]:
            self._patch.delenv(name)

    @functools.cached_property
    def served(self):
        settings = {"allowed_media_domains": ["127.0.0.1"], "enable_mm_embeds": self.model == QWEN}
        return self.enter_context(serving(self.model, {"served_model_name": [self.model]}, **settings))

    @functools.cached_property
    def web(self):
        """The address of a site that has the reader's files."""
        site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        threading.Thread(target=self.enter_context(site).serve_forever, args=(0.01,), daemon=True).start()
        self.callback(site.shutdown)
        return f"http://127.0.0.1:{site.server_port}"

    def here(self, text):
        """With the manual's addresses turned into the reader's."""
        text = re.sub(r"(http://)?(localhost|127\.0\.0\.1):8000\b", lambda _: self.served.url, text)
        return re.sub(r"https://example\.com\b", lambda _: self.web, text)

    def given(self, name):
        """What a fragment may take for granted. Raises KeyError for any other name."""
        return {
            "LLM": lambda: LLM,
            "SamplingParams": lambda: SamplingParams,
            "base64": lambda: base64,
            "client": lambda: self.enter_context(openai.OpenAI(base_url=f"{self.served.url}/v1", api_key="unused")),
            "embeddings": lambda: torch.zeros(6, 64),
            "engine": lambda: AsyncLLM(self.model),
            "frames": lambda: frames(4),
            "io": lambda: io,
            "llm": lambda: LLM(self.model),
            "messages": lambda: HELLO,
            "model": lambda: self.model,
            "params": lambda: SamplingParams(max_tokens=4),
            "photo": lambda: draw_picture().resize((60, 40)),
            "processor": lambda: processor(Path(self.model).resolve()),
            "prompt": lambda: {OMNI: "<|audio_bos|><|AUDIO|><|audio_eos|>", QWEN: 2 * IMAGE}[self.model] + "What?",
            "samples": lambda: speaking.tones([(0, 1)]),
            "torch": lambda: torch,
            "url": data_url,
        }[name]()
