"""`mirada batch` on tiny models, against the same engine asked directly."""

import asyncio
import json
import random
import re
import subprocess
import sys
import time

import psutil
import pytest
from openai.types.chat import ChatCompletion
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.batch import flow
from mirada.cli.main import run
from mirada.media.document.item import Document
from tests.samples import speaking
from tests.samples.clips import clip
from tests.samples.documents import coloured, tiff
from tests.samples.recordings import wav
from tests.support.batching import picture, pictures, rows_of
from tests.support.serving import photo, serving

GREEDY = SamplingParams(temperature=0, max_tokens=6)
ASK = ["--prompt", "What?", "--max-tokens", "6"]


@pytest.fixture
def batch(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (run(["batch", *map(str, arguments)]), *capsys.readouterr())


@pytest.fixture(scope="module")
def llm(tiny_smolvlm):
    with LLM(tiny_smolvlm, threads=1) as llm:
        yield llm


@pytest.fixture
def mixed(tmp_path):
    """The folder's good items, as chat parts."""
    folder = pictures(tmp_path / "in", 4, broken=(1, 2, 3))
    (folder / "clip.mp4").write_bytes(clip(8))
    (folder / "doc.pdf").write_bytes(coloured(3))
    kinds = {"00000.png": "image", "clip.mp4": "video", "doc.pdf": "file"}
    return {name: {"type": kind, kind: folder / name} for name, kind in kinds.items()}


def about(part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "What?"}]}]


def check_rows(path, llm, parts):
    rows = rows_of(path)
    for name, output in zip(parts, llm.chat(list(map(about, parts.values())), GREEDY), strict=True):
        row, answer = rows.pop(name), output.outputs[0]
        assert (row["text"], row["finish_reason"], row["error"]) == (answer.text, answer.finish_reason, None)
        assert row["usage"]["prompt_tokens"] == len(output.prompt_token_ids) and row["timings"]["prefill_time"] > 0
    assert rows.keys() == {"00001.png", "00002.png", "00003.png"}
    assert "empty" in rows["00001.png"]["error"] and "not an image" in rows["00003.png"]["error"]


def test_rows_are_the_engines_answers_here_and_on_a_server(batch, llm, mixed, tiny_smolvlm, tmp_path):
    status, out, err = batch("in", *ASK, "--output", "here.jsonl", "--model", tiny_smolvlm, "--threads", 1)
    assert (status, out) == (1, "") and "3 answered, 3 failed" in err
    check_rows(tmp_path / "here.jsonl", llm, mixed)
    document = mixed.pop("doc.pdf")
    mixed |= {f"doc.pdf#page={page}": document | {"pages": page, "dpi": 20} for page in (2, 3)}
    flags = [*ASK, "--per-page", "--pages", "2-", "--dpi", 20]
    with serving(tiny_smolvlm) as served:
        batch("in", *flags, "--output", "there.jsonl", "--base-url", served.url)
        planned = batch("in", *flags, "--dry-run", "--base-url", served.url)[1]
    check_rows(tmp_path / "there.jsonl", llm, mixed)
    assert f"Prompts: {sum(llm.plan(about(part))['prompt_tokens'] for part in mixed.values())} tokens" in planned


def test_a_dry_run_foresees_the_tokens_and_the_failures(batch, llm, mixed, tiny_smolvlm, tmp_path):
    status, out, _ = batch("in", *ASK, "--dry-run", "--output", "out.csv", "--model", tiny_smolvlm)
    assert status == 1 and [file.name for file in tmp_path.iterdir()] == ["in"]
    assert sorted(re.findall(r"'(.*)' would fail", out)) == ["00001.png", "00002.png", "00003.png"]

    def billed(**options):
        outputs = llm.chat(list(map(about, mixed.values())), GREEDY, mm_processor_kwargs=options)
        return sum(len(output.prompt_token_ids) for output in outputs)

    assert f"Prompts: {billed()} tokens" in out
    assert f"With max_media_tokens 64: {billed(max_media_tokens=64)} tokens" in out


def test_a_schema_shapes_the_answers(batch, tiny_smolvlm, tmp_path):
    pictures(tmp_path / "in", 2)
    flags = ["in", "--schema", '{"enum": [[1, 2], [3, 4]]}', "--model", tiny_smolvlm, "--threads", 1]
    assert batch(*flags, "--output", "out.jsonl", "--max-tokens", 1)[0] == 1
    assert all("cut short" in row["error"] for row in rows_of(tmp_path / "out.jsonl").values())
    assert batch(*flags, "--output", "out.jsonl")[0] == 0
    assert [row["json"] in ([1, 2], [3, 4]) for row in rows_of(tmp_path / "out.jsonl").values()] == [True, True]


def test_openais_format_in_gives_openais_format_out(batch, llm, tiny_smolvlm, tmp_path):
    body = {"model": str(tiny_smolvlm), "messages": photo(), "temperature": 0, "max_tokens": 6}
    bodies = {"good": body, "bad": body | {"temperature": -1}, "stream": body | {"stream": True}}
    lines = [
        {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": bodies[name]} for name in bodies
    ]
    (tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    assert batch("requests.jsonl", "--output", "out.jsonl", "--threads", 1)[0] == 1
    rows = rows_of(tmp_path / "out.jsonl")
    reply = ChatCompletion.model_validate(rows["good"]["response"]["body"])
    assert reply.choices[0].message.content == rows["good"]["text"] == llm.chat(photo(), GREEDY)[0].outputs[0].text
    assert (rows["good"]["custom_id"], rows["good"]["error"], rows["bad"]["response"]["status_code"]) == (
        "good",
        None,
        400,
    )
    assert "temperature" in rows["bad"]["error"]["message"] and "stream" in rows["stream"]["error"]["message"]
    assert "1 answered, 2 failed" in batch("requests.jsonl", "--output", "out.jsonl")[2]
    assert f"Prompts: {2 * reply.usage.prompt_tokens} tokens" in batch("requests.jsonl", "--dry-run")[1]


def test_a_speech_model_transcribes(batch, tmp_path, monkeypatch):
    speaking.Ear().install(monkeypatch)
    (tmp_path / "a.wav").write_bytes(wav(speaking.tones([(0.5, 1.5), (2, 3)], seconds=4)))
    (tmp_path / "b.png").write_bytes(picture(0))
    batch("a.wav", "b.png", "--output", "here.jsonl", "--model", speaking.MODEL, "--threads", 1)
    with serving(speaking.MODEL) as served:
        batch("a.wav", "b.png", "--output", "there.jsonl", "--base-url", served.url, "--max-tokens", 99)
        assert "--system is not for" in batch("a.wav", "--captions", "--base-url", served.url, "--system", "Hi")[2]
    for rows in map(rows_of, (tmp_path / "here.jsonl", tmp_path / "there.jsonl")):
        assert (rows["a.wav"]["text"], rows["a.wav"]["usage"]["seconds"]) == ("Tone 0. Tone 1.", 4)
        assert [segment["text"] for segment in rows["a.wav"]["json"]["segments"]] == [" Tone 0.", " Tone 1."]
        assert rows["a.wav"]["json"]["segments"][1]["start"] == pytest.approx(2, abs=0.03)
        assert rows["b.png"]["error"]
    assert "4.0 s of sound" in batch("a.wav", "--dry-run", "--model", speaking.MODEL)[1]


def test_a_folder_is_translated_without_its_cover_art(batch, tmp_path, monkeypatch):
    ear = speaking.Ear().install(monkeypatch)
    (tmp_path / "album").mkdir()
    (tmp_path / "album/a.wav").write_bytes(wav(speaking.tones([(0.5, 1.5)], seconds=2)))
    (tmp_path / "album/cover.png").write_bytes(picture(0))
    with serving(speaking.MODEL) as served:
        translating = served.engine.tokenizer.convert_tokens_to_ids("<|translate|>")
        for name, model in (("here", ["--model", speaking.MODEL]), ("there", ["--base-url", served.url])):
            status, _, err = batch("album", "--output", f"{name}.jsonl", "--translate", "--language", "de", *model)
            assert status == 0 and "Left out 1 pictures" in err
            assert list(rows_of(tmp_path / f"{name}.jsonl")) == ["a.wav"]
            assert translating in ear.prompts.pop()


@pytest.mark.parametrize(("size", "most"), [(1, 8), (flow.HELD_BYTES // 2, 2), (flow.HELD_BYTES * 2, 1)])
def test_large_files_go_fewer_at_once(size, most):
    memory, inside, seen = flow.MemoryBudget(), set(), []

    async def work(number):
        async with memory.holding(size):
            inside.add(number)
            await asyncio.sleep(0)
            seen.append(len(inside))
            inside.remove(number)

    asyncio.run(flow.for_each(iter(range(30)), work, 8))
    assert (len(seen), max(seen)) == (30, most)


def command(folder, output, model):
    return ["batch", folder, "--output", output, "--model", model, "--threads", "1", *ASK]


@pytest.mark.long
def test_a_thousand_files_killed_twice(llm, tiny_smolvlm, tmp_path):
    broken = range(50, 1000, 100)
    folder, output = pictures(tmp_path / "in", 1000, broken), tmp_path / "out.jsonl"
    mirada = [sys.executable, "-m", "mirada.cli", *command(folder, output, tiny_smolvlm)]
    for rows in (200, 550):
        with subprocess.Popen(mirada) as process:
            while process.poll() is None and (not output.exists() or output.read_bytes().count(b"\n") < rows):
                time.sleep(0.05)
            process.kill()
        assert process.returncode == -9 and output.read_bytes().count(b"\n") < 1000
    last = subprocess.run(mirada, capture_output=True, text=True)
    assert last.returncode == 1 and "990 answered, 10 failed" in last.stderr
    rows = rows_of(output)
    assert sorted(int(name[:5]) for name, row in rows.items() if row["error"]) == list(broken)
    good = [name for name, row in rows.items() if not row["error"]]
    outputs = llm.chat([about({"type": "image", "image": folder / name}) for name in good], GREEDY)
    assert len(good) == 990 and [rows[name]["text"] for name in good] == [one.outputs[0].text for one in outputs]


@pytest.mark.long
def test_a_job_finishes_on_the_replica_that_is_left(llm, tiny_smolvlm, tmp_path):
    folder, output = pictures(tmp_path / "in", 100), tmp_path / "out.jsonl"
    flags = ["--data-parallel-size", "2", "--concurrency", "8"]
    with subprocess.Popen([sys.executable, "-m", "mirada.cli", *command(folder, output, tiny_smolvlm), *flags]) as job:
        while job.poll() is None and not (output.exists() and output.stat().st_size):
            time.sleep(0.01)
        psutil.Process(job.pid).children()[0].kill()
        assert output.read_bytes().count(b"\n") < 90
    rows = rows_of(output)
    outputs = llm.chat([about({"type": "image", "image": folder / name}) for name in rows], GREEDY)
    assert (job.returncode, len(rows)) == (0, 100)
    assert [row["text"] for row in rows.values()] == [one.outputs[0].text for one in outputs]


@pytest.mark.long
def test_ten_thousand_files_take_the_memory_of_one_thousand(tiny_smolvlm, tmp_path):
    script = "import sys; from mirada.cli.main import run; assert run(sys.argv[1:]) == 0; "
    script += "print(open('/proc/self/status').read())"

    def peak(count):
        arguments = command(pictures(tmp_path / f"in{count}", count), tmp_path / f"{count}.jsonl", tiny_smolvlm)
        arguments += ["--mm-processor-kwargs", '{"do_image_splitting": false}']
        status = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1])

    small, large = peak(1000), peak(10_000)
    print(f"Peak memory: {small >> 10} MiB for 1,000 files, {large >> 10} MiB for 10,000")
    assert large < 1.05 * small


@pytest.mark.parametrize(
    "flags", [["--output", "out.jsonl", "--concurrency", 1], ["--output", "out.csv"], ["--dry-run"]]
)
def test_a_document_is_read_and_measured_once_for_all_its_rows(batch, tiny_smolvlm, tmp_path, monkeypatch, flags):
    made = []
    make = Document.__init__
    monkeypatch.setattr(Document, "__init__", lambda self, data, *rest: (made.append(data), make(self, data, *rest))[1])
    files = {"a.pdf": coloured(4), "b.tif": tiff([Image.new("L", (8, 8), grey) for grey in range(4)])}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "list.csv").write_text("file\na.pdf\nb.tif\na.pdf\n")
    model = ["--model", tiny_smolvlm, "--threads", 1, "--mm-processor-kwargs.do_image_splitting", "false"]
    status, out, err = batch("list.csv", *ASK, "--per-page", "--dpi", 20, *model, *flags)
    assert status == 0 and "12 items" in out + err and made == list(files.values())


@pytest.fixture
def roomy(tiny_llama):
    """Flags for a model whose context has room for more than 1,024 tokens."""
    return ["--model", tiny_llama, "--threads", 1, "--hf-overrides.max_position_embeddings", 1300]


def test_a_long_answer_finishes(batch, roomy, tmp_path):
    draw = random.Random(0)
    text = "".join(draw.choices("QZ#", k=1100))
    (tmp_path / "list.csv").write_text("id,prompt\na,Hi\n")
    assert batch("list.csv", "--output", "out.jsonl", *roomy, "--structured-outputs.regex", text)[0] == 0
    row = rows_of(tmp_path / "out.jsonl")["a"]
    assert (row["text"], row["finish_reason"]) == (text, "stop") and row["usage"]["completion_tokens"] > 1024


def test_a_loop_is_stopped_and_a_full_context_is_flagged(batch, roomy, tmp_path):
    (tmp_path / "list.csv").write_text(f"id,prompt\nloops,Hi\nfills,{'#' * 1200}\n")
    status, _, err = batch("list.csv", "--output", "out.jsonl", *roomy, "--allowed-token-ids", 70)
    rows = rows_of(tmp_path / "out.jsonl")
    assert status == 1 and "0 answered, 2 failed. Answers that were cut short: 2." in err
    assert "cut at 1024 tokens: it kept repeating" in rows["loops"]["error"]
    assert rows["fills"]["usage"]["total_tokens"] == 1300 and "the context" in rows["fills"]["error"]


def test_ask_lets_an_answer_run_and_says_in_its_json_what_cut_it(roomy, capsys):
    flags = [*roomy, "--json", "--structured-outputs.regex", "Z#Z{2000}"]
    assert run(["ask", "Hi", *map(str, flags)]) == 0
    out, err = capsys.readouterr()
    reply = json.loads(out)
    assert (reply["text"], reply["finish_reason"]) == ("Z#" + "Z" * 1024, "repetition")
    assert reply["warnings"] == ["the answer was cut at 1026 tokens: it kept repeating itself"]
    assert reply["warnings"][0] in err
