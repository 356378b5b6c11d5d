"""The requests of docling 2.155, mineru-vl-utils, olmOCR and PaddleX 3.8, with the fields that their sources send."""

import itertools
import json
import os
import re
import socket
import subprocess
import sys

import httpx
import pytest

from tests import tiny
from tests.samples import documents
from tests.support.serving import data_url, refusal, serving

IMAGE = {"type": "image_url", "image_url": {"url": data_url()}}
DOCLING_MODEL = "ibm-granite/granite-docling-258M"
DOCLING = """
import json, sys
from docling.datamodel.base_models import InputFormat
from docling.datamodel.pipeline_options import VlmConvertOptions, VlmPipelineOptions
from docling.datamodel.vlm_engine_options import ApiVlmEngineOptions, VlmEngineType
from docling.document_converter import DocumentConverter, PdfFormatOption
from docling.pipeline.vlm_pipeline import VlmPipeline

api = ApiVlmEngineOptions(engine_type=VlmEngineType.API, url=sys.argv[1])
preset = VlmConvertOptions.from_preset("granite_docling", engine_options=api)
options = VlmPipelineOptions(vlm_options=preset, enable_remote_services=True)
converter = DocumentConverter(
    format_options={InputFormat.PDF: PdfFormatOption(pipeline_cls=VlmPipeline, pipeline_options=options)}
)
result = converter.convert(sys.argv[2])
tables = [[[cell.text for cell in row] for row in table.data.grid] for table in result.document.tables]
print(json.dumps({"status": result.status.value, "tables": tables, "markdown": result.document.export_to_markdown()}))
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """MinerU's and olmOCR's models are of this kind."""
    with serving(tiny.build("qwen2_vl", tmp_path_factory.mktemp("qwen2_vl")), max_model_len=256) as served:
        yield served


def asking(*parts):
    return [{"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}]


def post(served, **body):
    return httpx.post(f"{served.url}/v1/chat/completions", json={"model": "tiny", **body}, timeout=60)


def test_docling_asks_for_more_tokens_than_the_context_has_left(served, say):
    say("<doctag><text>Hi</text></doctag>")
    messages = asking(IMAGE, "Convert this page to docling.")
    reply = post(served, messages=messages, temperature=0.0, max_tokens=8192, stop=["</doctag>", "<|end_of_text|>"])
    [choice] = reply.json()["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("<doctag><text>Hi</text>", "stop")


def test_minerus_ban_on_repeats(served):
    def pairs(**more):
        messages = [
            {"role": "system", "content": "You are a helpful assistant."},
            *asking(IMAGE, "\nText Recognition:"),
        ]
        sampling = {"temperature": 0.0, "top_p": 0.01, "top_k": 1, "presence_penalty": 1.0, "frequency_penalty": 0.05}
        rest = {"repetition_penalty": 1.0, "max_tokens": 12, "max_completion_tokens": 12, "priority": 3}
        looping = {"logit_bias": {"64": 100}, "return_token_ids": True, "ignore_eos": True}
        reply = post(served, messages=messages, skip_special_tokens=False, **sampling, **rest, **looping, **more)
        tokens = reply.json()["choices"][0]["token_ids"]
        return set(itertools.pairwise(tokens))

    assert [model.id for model in served.sdk.models.list()] == ["tiny"]  # It needs exactly one.
    assert pairs() == pairs(vllm_xargs={"no_repeat_ngram_size": 100, "debug": False}) == {(64, 64)}
    assert len(pairs(vllm_xargs={"no_repeat_ngram_size": 2, "debug": False})) == 11


@pytest.mark.parametrize(
    ("path", "body"),
    [("chat/completions", {"messages": asking("a")}), ("completions", {"prompt": "a"}), ("responses", {"input": "a"})],
)
@pytest.mark.parametrize("key", ["ngram_size", "no_repeat_ngram_size"])
def test_what_vllm_xargs_cannot_do_is_refused(served, path, body, key):
    reply = httpx.post(f"{served.url}/v1/{path}", json=body | {"vllm_xargs": {key: 0.5}})
    assert refusal(reply)["param"] == f"vllm_xargs.{key}"


def test_olmocr_writes_its_own_http_and_an_old_name_for_a_regex(served):
    pattern = r"---\nprimary_language: (?:[a-z]{2}|null)\nis_table: (?:True|False)\n(?:---|---\n[\s\S]+)"
    query = {"model": "tiny", "messages": asking("Read it.", IMAGE), "max_tokens": 8000, "temperature": 0.1}
    body = json.dumps(query | {"guided_regex": pattern, "seed": 0})
    headers = f"Host: 127.0.0.1\r\nContent-Type: application/json\r\nContent-Length: {len(body)}\r\nConnection: close"
    with socket.create_connection(("127.0.0.1", httpx.URL(served.url).port)) as connection:
        connection.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{headers}\r\n\r\n{body}".encode())
        with connection.makefile("rb") as stream:
            reply = json.loads(stream.read().partition(b"\r\n\r\n")[2])
    assert re.fullmatch(pattern, reply["choices"][0]["message"]["content"])
    assert refusal(post(served, **query, guided_regex="("))["param"] == "guided_regex"


@pytest.mark.parametrize("also_as_size", [False, True])
def test_paddlex_bounds_the_pixels(served, also_as_size):
    bounds = {"min_pixels": 112 * 112, "max_pixels": 168 * 168}
    options = bounds | {"size": bounds} if also_as_size else bounds
    reply = served.sdk.chat.completions.create(
        model=served.sdk.models.list().data[0].id,
        messages=asking(IMAGE, "OCR:"),
        temperature=0,
        top_p=0.9,
        max_completion_tokens=8192,
        extra_body={"skip_special_tokens": True, "repetition_penalty": 1.1, "mm_processor_kwargs": options},
    )
    width, height = reply.media[0]["size"]
    assert bounds["min_pixels"] <= width * height <= bounds["max_pixels"]


def table_page(rows):
    """A heading, and a ruled table under it."""
    drawn = ["BT /F 16 Tf 72 720 Td (Quarterly sales) Tj ET"]
    for number, row in enumerate(rows):
        for column, cell in enumerate(row):
            left, bottom = 72 + 150 * column, 660 - 24 * number
            drawn.append(f"{left} {bottom} 150 24 re S BT /F 11 Tf {left + 8} {bottom + 8} Td ({cell}) Tj ET")
    page = documents.page("\n".join(drawn), (612, 792), "/Resources << /Font << /F 3 0 R >> >>")
    return documents.pdf([page], ["/Type /Font /Subtype /Type1 /BaseFont /Helvetica"])


@pytest.mark.long
def test_docling_itself_converts_a_table(tmp_path):
    """On real weights, and with nothing but the server's address."""
    python = os.environ.get("MIRADA_DOCLING_PYTHON", sys.executable)
    if subprocess.run([python, "-c", "import docling.pipeline.vlm_pipeline"], capture_output=True).returncode:
        pytest.skip("it needs docling: install it, or set MIRADA_DOCLING_PYTHON to a Python that has it")
    rows = [
        ["Region", "Units", "Revenue"],
        ["North", "120", "4,310"],
        ["South", "87", "2,955"],
        ["West", "43", "1,208"],
    ]
    (tmp_path / "table.pdf").write_bytes(table_page(rows))
    serve = [sys.executable, "-m", "mirada.cli", "serve", DOCLING_MODEL, "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1]
            client = [python, "-c", DOCLING, f"{url}/chat/completions", tmp_path / "table.pdf"]
            result = json.loads(subprocess.run(client, stdout=subprocess.PIPE, check=True).stdout)
        finally:
            server.kill()
    assert (result["status"], result["tables"]) == ("success", [rows])
    assert "Quarterly sales" in result["markdown"]
