"""The output of `mirada batch`, and going on from it. The answers come from a stand-in server."""

import errno
import io
import itertools
import json
import os
import random
import resource
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from PIL import Image

from mirada.batch.models import client
from mirada.batch.output.file import open_output
from mirada.batch.records import JobError, Row
from mirada.cli.main import run
from tests.samples.documents import coloured, tiff
from tests.support.batching import digest, mock_server, picture, pictures, rows_of

FORMATS = pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
RECORDED = Path(__file__).parents[1] / "recorded" / "batch_v1"


@pytest.fixture
def server():
    with mock_server() as server:
        yield server


@pytest.fixture
def batch(server, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(client, "PAUSES", (0, 0))
    monkeypatch.setattr("mirada.batch.output.file.QUIET_SECONDS", 0.01)

    def call(*arguments):
        server.asked.clear()
        return run(["batch", *map(str, arguments), "--base-url", server.url]), capsys.readouterr().err

    return call


def check_complete(output, folder, broken=()):
    rows = rows_of(output)
    assert sorted(name for name, row in rows.items() if row["error"]) == [f"{number:05}.png" for number in broken]
    good = {file.name: digest(file.read_bytes()) for file in folder.glob("*.png") if int(file.stem) not in broken}
    assert {name: row["text"] for name, row in rows.items() if not row["error"]} == good


def test_killed_twice_it_ends_with_each_row_once(server, batch, tmp_path):
    folder, output = pictures(tmp_path / "in", 40, broken=(3, 17, 38)), tmp_path / "out.jsonl"
    command = [sys.executable, "-m", "mirada.cli", "batch", folder, "--output", output, "--base-url", server.url]
    for rows in (10, 20):
        calls, killed = itertools.count(), threading.Event()
        server.gate = lambda calls=calls, killed=killed: None if next(calls) < 12 else killed.wait() and 503
        with subprocess.Popen([*command, "--concurrency", "4"]) as process:
            try:
                while not output.exists() or output.read_bytes().count(b"\n") < rows:
                    assert process.poll() is None
                    time.sleep(0.05)
                assert batch(folder, "--output", output) == (1, f"mirada: another job is writing '{output}'\n")
            finally:
                process.kill()
        killed.set()
    server.gate = lambda: None
    status, err = batch(folder, "--output", output)
    assert status == 1 and "37 answered, 3 failed" in err and len(server.asked) < 25
    check_complete(output, folder, (3, 17, 38))


@FORMATS
def test_an_output_cut_at_any_byte_keeps_its_whole_rows(tmp_path, name, monkeypatch):
    monkeypatch.setattr("os.fsync", lambda _: None)
    path, rows, ends = tmp_path / name, [Row(id=id, text='é "x"\r\n\u2028\n') for id in ("=a", "'b\n")], []
    with open_output(path, False) as output:
        output.begin({"model": "m"}, ())
        for row in rows:
            output.write(row)
            ends.append(path.stat().st_size)
    whole = path.read_bytes()
    for size in range(len(whole) + 1):
        path.write_bytes(whole[:size])
        with open_output(path, False) as output:
            assert list(output.done) == [row.id for row, end in zip(rows, ends, strict=True) if end <= size]
            output.begin({"model": "m"}, ())
            for row in rows[len(output.done) :]:
                output.write(row)
        assert path.read_bytes() == whole


VERSION_1 = {
    "out.jsonl": '{"version": 1, "id": "00000.png", "text": "Old", "json": null, "reasoning": null, '
    '"finish_reason": "stop", "error": null, "warnings": [], "files": ["00000.png"], "page": null, "usage": null, '
    '"timings": null, "input_hash": "9ae15de00b65046c"}\n',
    "out.csv": '\ufeff"version","id","text","json","reasoning","finish_reason","error","warnings","files","page",'
    '"usage","timings","input_hash"\r\n"1","00000.png","Old","","","stop","","","[""00000.png""]","","","","9ae15de00b65046c"\r\n',
}


@FORMATS
def test_version_1_opens(batch, server, tmp_path, name):
    """These files are as the first release wrote them. They must never be edited."""
    pictures(tmp_path / "in", 2)
    job = '{"version": 1, "settings": {"model": "mock", "prompt": "What?", "folder": "in"}}\n'
    (tmp_path / name).write_bytes(VERSION_1[name].encode())
    (tmp_path / f"{name}.job").write_text(job)
    assert batch("in", "--output", name, "--prompt", "What?")[0] == 0
    assert [row["text"] for row in rows_of(tmp_path / name).values()] == ["Old", digest(picture(1))]
    (tmp_path / f"{name}.job").write_text(job.replace("1", "99"))
    assert "has version 99" in batch("in", "--output", name, "--prompt", "What?")[1]


@FORMATS
def test_failed_rows_stay_until_they_are_retried(batch, server, tmp_path, name):
    folder = pictures(tmp_path / "in", 6, broken=(1, 4))
    assert batch("in", "--output", name)[0] == 1
    (folder / "00004.png").write_bytes(picture(4))
    status, err = batch("in", "--output", name)
    assert (status, server.asked) == (1, []) and "4 answered, 2 failed" in err
    assert "5 answered, 1 failed" in batch("in", "--output", name, "--retry-failed")[1] and len(server.asked) == 1
    check_complete(tmp_path / name, folder, (1,))


def test_it_does_not_mix_jobs_unless_told_to(batch, server, tmp_path):
    pictures(tmp_path / "in", 2), pictures(tmp_path / "elsewhere", 3)
    batch("in", "--output", "out.jsonl", "--prompt", "A")
    before = (tmp_path / "out.jsonl").read_bytes()
    for arguments, cause in [
        (["in", "--prompt", "B"], "prompt 'A', not 'B'"),
        (["in", "--prompt", "A", "--model", "other"], "model 'mock', not 'other'"),
        (["in", "--prompt", "A", "--max-tokens", 3], "sampling"),
        (["elsewhere", "--prompt", "A"], "folder 'in', not 'elsewhere'"),
    ]:
        status, err = batch(*arguments, "--output", "out.jsonl")
        assert status == 1 and cause in err and (tmp_path / "out.jsonl").read_bytes() == before
    pictures(tmp_path / "in", 3)
    assert batch("in", "--output", "out.jsonl", "--prompt", "B", "--force")[0] == 0 and len(server.asked) == 1
    assert batch("in", "--output", "out.jsonl", "--prompt", "B")[0] == 0


def test_a_changed_cell_is_a_changed_prompt(batch, server, tmp_path):
    server.say = lambda text, files: text
    (tmp_path / "list.csv").write_text("id,prompt\na,One\nb,Two\n")
    batch("list.csv", "--output", "out.csv")
    (tmp_path / "list.csv").write_text("id,prompt\nb,Three\na,One\n")
    assert "another prompt or file for 'b'" in batch("list.csv", "--output", "out.csv")[1]
    assert batch("list.csv", "--output", "out.csv", "--force")[0] == 0 and len(server.asked) == 1
    assert {name: row["text"] for name, row in rows_of(tmp_path / "out.csv").items()} == {"a": "One", "b": "Three"}


@FORMATS
def test_a_file_that_it_did_not_write_is_left_alone(batch, tmp_path, name):
    pictures(tmp_path / "in", 3)
    batch("in", "--output", name)
    edited = (tmp_path / name).read_bytes().replace(b'"stop"', b'"st"op"', 1)
    (tmp_path / name).write_bytes(edited)
    assert "is not as it was written" in batch("in", "--output", name, "--force")[1]
    (tmp_path / f"{name}.job").unlink()
    assert "has no job file" in batch("in", "--output", name, "--force")[1]
    assert (tmp_path / name).read_bytes() == edited


@FORMATS
def test_a_full_disk_stops_the_job_and_loses_nothing(batch, server, tmp_path, name):
    folder, limits = pictures(tmp_path / "in", 12), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, limits[1]))
    try:
        status, err = batch("in", "--output", name, "--prompt", "What?")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    kept = rows_of(tmp_path / name)
    assert status == 1 and "cannot write" in err and 0 < len(kept) < 12
    assert (tmp_path / name).read_bytes().endswith(b"\n")
    assert batch("in", "--output", name, "--prompt", "What?")[0] == 0
    assert rows_of(tmp_path / name).items() >= kept.items()
    check_complete(tmp_path / name, folder)


def test_a_busy_server_is_waited_for_and_a_lost_one_fails_no_row(batch, server, tmp_path):
    folder, statuses = pictures(tmp_path / "in", 3), iter([429, 503, None])
    server.gate = lambda: next(statuses, 503)
    status, err = batch("in", "--output", "out.jsonl", "--concurrency", 1)
    assert status == 1 and "HTTP 503" in err and list(rows_of(tmp_path / "out.jsonl")) == ["00000.png"]
    server.gate = lambda: None
    assert batch("in", "--output", "out.jsonl")[0] == 0
    check_complete(tmp_path / "out.jsonl", folder)


def test_text_stays_text_in_a_spreadsheet_and_a_terminal(batch, server, tmp_path):
    texts = ["=1+1", " @SUM(A1)", "-2", "+3", "\tx", "'quoted'"]
    (tmp_path / "list.jsonl").write_text("".join(json.dumps({"id": f"={t}.", "prompt": t}) + "\n" for t in texts))
    server.say = lambda text, files: text
    batch("list.jsonl", "--output", "out.csv")
    assert {name: row["text"] for name, row in rows_of(tmp_path / "out.csv").items()} == {
        f"'={text}.": f"'{text}" for text in texts
    }
    assert batch("list.jsonl", "--output", "out.csv")[0] == 0 and not server.asked
    (tmp_path / "\x1b[2J.png").touch()
    status, err = batch("*.png", "--output", "out.jsonl")
    assert status == 1 and "[2J.png" in err and "\x1b" not in err


def test_an_answer_that_breaks_the_schema_fails_its_row(batch, server, tmp_path):
    (tmp_path / "list.csv").write_text('prompt\n"{""n"": 1}"\n"{""n"": ""one""}"\n"{""n"": NaN}"\n')
    server.say = lambda text, files: text
    assert batch("list.csv", "--output", "out.jsonl", "--schema", '{"properties": {"n": {"type": "number"}}}')[0] == 1
    rows = rows_of(tmp_path / "out.jsonl")
    assert (rows["row 1"]["json"], rows["row 1"]["error"]) == ({"n": 1}, None)
    assert "schema at $.n" in rows["row 2"]["error"] and "not JSON" in rows["row 3"]["error"]


def test_captions_are_kept_apart_and_replaced_only_when_asked(batch, server, tmp_path):
    names = {
        "a.jpg": "a.jpg.txt",
        "A.png": "A.png.txt",
        "a.jpg.png": "a.jpg.png.txt",
        "b.png": "b.txt",
        "c.png": "c.txt",
    }
    for name in names:
        (tmp_path / name).write_bytes(picture(name))
    (tmp_path / "c.txt").write_text("Mine")
    expected = {caption: digest(picture(name)) + "\n" for name, caption in names.items()}

    def captions():
        return {file.name: file.read_text() for file in tmp_path.glob("*.txt")}

    status, err = batch(".", "--captions")
    assert status == 0 and "1 captions kept" in err and captions() == expected | {"c.txt": "Mine"}
    (tmp_path / "b.txt").unlink()
    batch(".", "--captions")
    assert len(server.asked) == 1 and captions() == expected | {"c.txt": "Mine"}
    batch(".", "--overwrite-captions")
    assert len(server.asked) == 1 and captions() == expected
    assert rows_of(tmp_path / "mirada-captions.jsonl").keys() == names.keys()


def test_the_manifest_is_never_written_to(batch, tmp_path):
    folder = pictures(tmp_path / "in", 1)
    (manifest := folder / "00000.txt").write_text("file\n00000.png\n")
    assert batch(manifest, "--overwrite-captions", "--output", "out.jsonl")[0] == 0
    assert manifest.read_text() == "file\n00000.png\n" and (folder / "00000.png.txt").exists()
    before = (tmp_path / "out.jsonl").read_bytes()
    status, err = batch("out.jsonl", "--prompt", "Shorten: {text}", "--output", tmp_path / "out.jsonl", "--force")
    assert status == 1 and "is the input" in err and (tmp_path / "out.jsonl").read_bytes() == before


@FORMATS
def test_an_output_without_a_whole_line_is_not_taken_for_a_cut_row(batch, tmp_path, name):
    folder, output = pictures(tmp_path / "in", 2), tmp_path / name
    assert batch(folder, "--output", output)[0] == 0
    saved = output.read_bytes().replace(b"\r\n", b"\r") if name == "out.csv" else b'{"mine": 1}'
    output.write_bytes(saved)
    status, err = batch(folder, "--output", output)
    assert status == 1 and "cannot resume" in err and output.read_bytes() == saved


@pytest.mark.parametrize(("key", "expected"), [("secret\r\n", 0), ("secret\nsecret", 1), ("secret\xe9", 1)])
def test_the_key_is_written_nowhere(batch, tmp_path, key, expected):
    status, err = batch(pictures(tmp_path / "in", 1), "--output", "out.jsonl", "--api-key", key)
    assert status == expected and "secret" not in err + "".join(file.read_text() for file in tmp_path.glob("out.*"))


class Filling:
    """A file on a disk that fills in mid-row, cannot even take that part back, and then has room again."""

    def __init__(self, file):
        self.seek, self.fileno, self._file, self._calls = file.seek, file.fileno, file, itertools.count()

    def write(self, data):
        call = next(self._calls)
        return self.truncate(0) if call == 1 else self._file.write(data if call else data[:20])

    def truncate(self, size):
        raise OSError(errno.ENOSPC, "No space left on device")


@FORMATS
def test_nothing_is_written_behind_a_part_of_a_row(tmp_path, name):
    with open_output(tmp_path / name, False) as output:
        output.begin({"model": "m"}, ())
        output.write(Row(id="a"))
        output._file = Filling(output._file)
        for id in "bc":
            with pytest.raises(JobError, match="No space"):
                output.write(Row(id=id))
    with open_output(tmp_path / name, False) as output:
        output.begin({"model": "m"}, ())
    assert list(rows_of(tmp_path / name)) == ["a"]


def test_a_file_system_without_locks_gets_a_warning(batch, tmp_path, monkeypatch, caplog):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    folder = pictures(tmp_path / "in", 2)
    assert batch(folder, "--output", "out.jsonl")[0] == 0
    assert "cannot be locked" in caplog.text
    check_complete(tmp_path / "out.jsonl", folder)


def test_every_kind_of_setting_reads_back_as_the_same(batch, server, tmp_path):
    pictures(tmp_path / "in", 1)
    flags = ["--stop", "é", "--stop", "\udcff", "--logit-bias", '{"7": 1}', "--temperature", "0.1", "--no-ignore-eos"]
    flags += ["--stop-token-ids", "3", "--pages", "1-", "--dpi", "72", "--mm-processor-kwargs", '{"fps": 1e-1}']
    assert batch("in", "--output", "out.csv", *flags)[0] == 0
    assert batch("in", "--output", "out.csv", *flags)[0] == 0 and not server.asked


@FORMATS
@pytest.mark.parametrize("rounds", [150, pytest.param(3000, marks=pytest.mark.long)])
def test_any_text_resumes_and_a_damaged_output_opens_or_is_refused(tmp_path, monkeypatch, name, rounds):
    monkeypatch.setattr("os.fsync", lambda _: None)
    draw, path, refused = random.Random(0), tmp_path / name, 0
    letters = "a'\"=,\r\n\0\\ \x85\u2028\ufeff\x1a{[é"
    for _ in range(rounds):
        ids = {"".join(draw.choices(letters, k=draw.randint(1, 4))): None for _ in range(3)}
        path.write_bytes(b"")
        with open_output(path, False) as output:
            output.begin({"model": "m"}, ())
            for id in ids:
                output.write(Row(id=id, text="".join(draw.choices(letters + "\ud800", k=6))))
        with open_output(path, False) as output:
            assert list(output.done) == list(ids)
        damaged = draw.choice([path, path, path.with_name(f"{name}.job")])
        data = bytearray(damaged.read_bytes())
        at = draw.randrange(len(data))
        data[at : at + draw.choice([0, 1, 40])] = draw.choice(letters).encode()
        damaged.write_bytes(data)
        try:
            with open_output(path, False):
                pass
        except JobError:
            refused += 1
        assert damaged.read_bytes() == data
    assert 0 < refused < rounds


def texts(path):
    return {name: row["text"] for name, row in rows_of(path).items()}


def once_written(server, rows, change):
    """With one item at a time, calls `change` when the job has so many rows."""
    calls = itertools.count()

    def gate():
        if next(calls) == rows:
            change()

    server.gate = gate


def replace(path, content):
    """As sed -i and most editors do."""
    path.with_name("new").write_bytes(content)
    path.with_name("new").replace(path)


def without_a_row(path):
    return b"".join(line for line in path.read_bytes().splitlines(True) if b"00001.png" not in line)


# Each with the number of rows that it loses, of the four that were written.
CHANGES = {
    "replaced": (lambda path: replace(path, without_a_row(path)), 1),
    "saved in place": (lambda path: path.write_bytes(without_a_row(path)), 1),
    "edited at the same size": (lambda path: path.write_bytes(path.read_bytes().replace(b"00001", b"0000x")), 1),
    "saved without its last line end": (lambda path: replace(path, path.read_bytes().rstrip()), 1),
    "emptied": (lambda path: path.write_bytes(b""), 4),
    "deleted": (lambda path: path.unlink(), 4),
    "moved away": (lambda path: path.rename("moved"), 4),
    "its job file deleted": (lambda path: Path(f"{path}.job").unlink(), 0),
    "both deleted": (lambda path: (path.unlink(), Path(f"{path}.job").unlink()), 4),
}


@FORMATS
@pytest.mark.parametrize("kind", CHANGES)
def test_an_output_that_is_changed_mid_job_ends_with_every_row(batch, server, tmp_path, name, kind):
    change, lost = CHANGES[kind]
    pictures(tmp_path / "in", 7)
    once_written(server, 4, lambda: change(tmp_path / name))
    status, err = batch("in", "--output", name, "--concurrency", 1)
    assert status == 0 and "7 answered" in err and len(server.asked) == 7 + lost
    assert texts(tmp_path / name).items() >= {f"{n:05}.png": digest(picture(n)) for n in range(7)}.items()
    assert batch("in", "--output", name)[0] == 0 and not server.asked


def test_a_correction_mid_job_stays_and_a_stale_row_does_not_come_back(batch, server, tmp_path):
    folder, output = pictures(tmp_path / "in", 3), tmp_path / "out.jsonl"
    batch("in", "--output", output)
    in_the_editor = output.read_bytes().replace(digest(picture(0)).encode(), b"Corrected")
    (folder / "00001.png").write_bytes(picture("a"))
    (folder / "00002.png").write_bytes(picture("b"))
    once_written(server, 1, lambda: replace(output, in_the_editor))
    assert batch("in", "--output", output, "--concurrency", 1)[0] == 0
    assert texts(output) == {
        "00000.png": "Corrected",
        "00001.png": digest(picture("a")),
        "00002.png": digest(picture("b")),
    }


def test_an_output_that_is_spoilt_or_keeps_vanishing_fails_the_job(batch, server, tmp_path):
    pictures(tmp_path / "in", 3)
    once_written(server, 1, lambda: replace(tmp_path / "a.jsonl", b"My notes\n"))
    status, err = batch("in", "--output", "a.jsonl", "--concurrency", 1)
    assert status == 1 and "line 1 is not as it was written" in err
    assert (tmp_path / "a.jsonl").read_bytes() == b"My notes\n"
    server.gate = (tmp_path / "b.jsonl").unlink
    status, err = batch("in", "--output", "b.jsonl", "--concurrency", 1)
    assert status == 1 and "1 answered" in err and "removed 2 more" in err


@pytest.mark.parametrize("name", ["list.csv", "list.jsonl"])
@pytest.mark.parametrize("change", [lambda data: data.replace(b"a", b"", 7), lambda data: b"", None])
def test_a_manifest_that_is_saved_mid_job_is_answered_as_it_was(batch, server, tmp_path, name, change):
    prompts = {letter: letter * 10_000 for letter in "abcd"}  # more than is read ahead
    lines = [json.dumps({"id": id, "prompt": prompt}) for id, prompt in prompts.items()]
    manifest = tmp_path / name
    manifest.write_text("\n".join(["id,prompt", *map(",".join, prompts.items())] if name == "list.csv" else lines))
    server.say = lambda text, files: text
    once_written(
        server, 0, lambda: manifest.write_bytes(change(manifest.read_bytes())) if change else manifest.unlink()
    )
    status, err = batch(name, "--output", "out.jsonl", "--concurrency", 1)
    assert status == 0 and f"'{name}' has changed" in err and texts(tmp_path / "out.jsonl") == prompts


def test_lines_above_the_header_are_left_out_with_a_note(batch, tmp_path):
    (tmp_path / "list.csv").write_text("My questions\n\nid,prompt\na,Why?\n")
    assert "Line 3 of 'list.csv' is taken for the header" in batch("list.csv", "--output", "out.csv")[1]


def change_quietly(path, content):
    """Its size, inode and time of modification stay."""
    before = path.stat()
    assert len(content) == before.st_size
    path.write_bytes(content)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@FORMATS
@pytest.mark.parametrize("settled", [0, 1e9])
def test_only_files_with_another_content_are_asked_again(batch, server, tmp_path, monkeypatch, name, settled):
    monkeypatch.setattr("mirada.media.fetch.stamp.SETTLED_SECONDS", settled)
    folder = pictures(tmp_path / "in", 4)
    batch("in", "--output", name)
    change_quietly(folder / "00001.png", picture("new"))
    replace(folder / "00002.png", picture(2))
    status, err = batch("in", "--output", name)
    assert status == 0 and len(server.asked) == 1 and "their files have changed: 1" in err
    check_complete(tmp_path / name, folder)
    (folder / "00003.png").write_bytes(b"")
    assert batch("in", "--output", name)[0] == 1
    check_complete(tmp_path / name, folder, broken=(3,))


def test_a_manifests_files_and_a_requests_are_watched_too(batch, server, tmp_path):
    folder = pictures(tmp_path / "in", 3)
    (tmp_path / "list.jsonl").write_text('{"file": ["in/00000.png", "in/00001.png"]}\n{"file": "in/00002.png"}')
    content = [{"type": "video_url", "video_url": {"url": (folder / "00001.png").as_uri()}}]
    line = {"custom_id": "a", "url": "/v1/chat/completions", "body": {"messages": [{"content": content}]}}
    content[0]["text"] = "The stand-in takes the last part for the question."
    (tmp_path / "requests.jsonl").write_text(json.dumps(line))
    jobs = [("list.jsonl", "--output", "a.csv"), ("requests.jsonl", "--output", "b.csv")]
    for job in jobs:
        assert batch(*job, "--allowed-local-media-path", folder)[0] == 0
    (folder / "00001.png").write_bytes(picture("new"))
    (folder / "00002.png").unlink()
    for job in jobs:
        assert batch(*job, "--allowed-local-media-path", folder)[0] == 0 and len(server.asked) == 1
    both = f"{digest(picture(0))} {digest(picture('new'))}"
    assert texts(tmp_path / "a.csv") == {"in/00000.png": both, "in/00002.png": digest(picture(2))}


def test_a_changed_file_gets_a_new_caption_unless_the_user_edited_the_old_one(batch, tmp_path):
    folder = pictures(tmp_path / "in", 3)
    batch("in", "--captions")
    (folder / "00001.txt").write_text("Mine")
    (folder / "00000.png").write_bytes(picture("a"))
    (folder / "00001.png").write_bytes(picture("b"))
    (folder / "00002.png").write_bytes(b"Broken")
    assert "1 answered, 1 failed, 1 captions kept" in batch("in", "--captions")[1]
    captions = {file.name: file.read_text() for file in folder.glob("*.txt")}
    assert captions == {"00000.txt": digest(picture("a")) + "\n", "00001.txt": "Mine"}


def first_pixel(text, files):
    return str(Image.open(io.BytesIO(files[0])).getpixel((0, 0)))


def test_a_document_that_has_lost_pages_loses_their_rows(batch, server, tmp_path):
    def save(*reds):
        (tmp_path / "a.tif").write_bytes(tiff([Image.new("RGB", (8, 8), (red, 0, 0)) for red in reds]))

    server.say = first_pixel
    save(1, 2, 3)
    batch("a.tif", "--per-page", "--captions", "--output", "out.jsonl")
    save(4, 5)
    assert batch("a.tif", "--per-page", "--captions", "--output", "out.jsonl")[0] == 0
    assert texts(tmp_path / "out.jsonl") == {"a.tif#page=1": "(4, 0, 0)", "a.tif#page=2": "(5, 0, 0)"}
    assert sorted(file.read_text() for file in tmp_path.glob("*.txt")) == ["(4, 0, 0)\n", "(5, 0, 0)\n"]


@pytest.mark.parametrize("concurrency", [1, 64])
def test_a_server_is_sent_each_page_alone_from_one_download(batch, server, tmp_path, concurrency):
    server.files["/a.pdf"] = coloured(4)
    server.say = lambda text, files: str(Image.open(io.BytesIO(files[0])).size)
    (tmp_path / "list.csv").write_text(f"id,url\na,{server.url.removesuffix('/v1')}/a.pdf\n")
    flags = ["--per-page", "--output", "out.csv", "--media-io-kwargs.file.dpi", 36, "--concurrency", concurrency]
    assert batch("list.csv", *flags)[0] == 0 and server.fetched == ["/a.pdf"]
    assert texts(tmp_path / "out.csv") == {f"a#page={page}": "(36, 24)" for page in range(1, 5)}
    assert "Rows about URLs" in batch("list.csv", *flags)[1]


@FORMATS
def test_a_recorded_job_of_version_1_resumes_whole_and_notices_later_changes(batch, server, tmp_path, name):
    """The first release wrote these files, which must never be edited."""
    shutil.copytree(RECORDED, tmp_path, dirs_exist_ok=True)
    folder, output = pictures(tmp_path / "in", 4), tmp_path / name
    rows = "a,in/00000.png,red\nb,in/00001.png,grün\nc,in/00002.png,blue\nd,in/00003.png,grey\n"
    (tmp_path / "list.csv").write_text(f"id,file,colour\n{rows}", encoding="utf-8")
    job = "list.csv", "--prompt", "Is it {colour}?", "--output", name
    status, err = batch(*job)
    assert status == 1 and "3 answered, 1 failed" in err and "without a fingerprint" in err and len(server.asked) == 1
    assert output.read_bytes().startswith((RECORDED / name).read_bytes())
    old = texts(output)["b"]
    assert old.endswith('=Old "answer",\nto Is it grün?')
    (folder / "00000.png").write_bytes(picture("a"))
    (folder / "00003.png").write_bytes(picture("d"))
    assert batch(*job, "--retry-failed")[0] == 0
    assert texts(output) == {"a": digest(picture("a")), "b": old, "c": digest(picture(2)), "d": digest(picture("d"))}


def test_new_rows_of_a_csv_of_version_1_are_watched_though_their_job_stopped(batch, server, tmp_path, monkeypatch):
    monkeypatch.setattr("mirada.batch.output.file.SYNC_SECONDS", 0)
    folder = pictures(tmp_path / "in", 4)
    (tmp_path / "out.csv").write_bytes(VERSION_1["out.csv"].encode())
    (tmp_path / "out.csv.job").write_text('{"version": 1, "settings": {"model": "mock", "folder": "in"}}\n')
    server.gate = lambda: 503 if len(server.asked) > 2 else None
    assert "HTTP 503" in batch("in", "--output", "out.csv", "--concurrency", 1)[1]
    assert (tmp_path / "out.csv.job").read_text().count("00000.png") == 1
    server.gate = lambda: None
    for number in range(3):
        (folder / f"{number:05}.png").write_bytes(picture(f"new {number}"))
    assert batch("in", "--output", "out.csv")[0] == 0
    check_complete(tmp_path / "out.csv", folder)
    assert batch("in", "--output", "out.csv")[0] == 0 and not server.asked


@pytest.mark.parametrize("ending", ["length", "repetition", "content_filter"])
def test_a_part_of_an_answer_fails_its_row_and_is_no_caption(batch, server, tmp_path, ending):
    folder = pictures(tmp_path / "in", 1)
    server.ending = ending
    status, err = batch("in", "--captions", "--output", "out.jsonl")
    [row] = rows_of(tmp_path / "out.jsonl").values()
    assert status == 1 and "0 answered, 1 failed. Answers that were cut short: 1." in err
    assert row["text"] == digest(picture(0)) and "was cut" in row["error"] and row["error"] in row["warnings"]
    assert not list(folder.glob("*.txt")) and "max_tokens" not in server.asked[0]


def test_an_answer_that_the_users_limit_cuts_is_flagged_and_counted(batch, server, tmp_path):
    folder = pictures(tmp_path / "in", 1)
    server.ending = "length"
    for _ in range(2):
        status, err = batch("in", "--captions", "--output", "out.jsonl", "--max-tokens", 9, "--retry-failed")
        assert status == 0 and "1 answered, 0 failed. Answers that were cut short: 1." in err
    assert not server.asked and (folder / "00000.txt").exists()
    assert "--max-tokens allows more" in rows_of(tmp_path / "out.jsonl")["00000.png"]["warnings"][-1]


def test_an_answer_that_version_1_cut_can_be_asked_again(batch, server, tmp_path):
    folder = pictures(tmp_path / "in", 1)
    (tmp_path / "out.jsonl").write_text(VERSION_1["out.jsonl"].replace("stop", "length"))
    (tmp_path / "out.jsonl.job").write_text('{"version": 1, "settings": {"model": "mock", "folder": "in"}}\n')
    (folder / "00000.txt").write_text("Old\n")
    assert "cut short: 1" in batch("in", "--captions", "--output", "out.jsonl")[1] and not server.asked
    assert batch("in", "--captions", "--output", "out.jsonl", "--retry-failed")[0] == 0
    assert (folder / "00000.txt").read_text() == digest(picture(0)) + "\n"


def test_a_server_that_refuses_the_check_for_loops_is_asked_without(batch, server, tmp_path):
    folder = pictures(tmp_path / "in", 3)
    server.unknown_fields = {"repetition_detection"}
    assert batch("in", "--output", "out.jsonl")[0] == 0
    check_complete(tmp_path / "out.jsonl", folder)


def test_a_refusal_that_quotes_its_request_leaves_the_check_for_loops_on(batch, server, tmp_path):
    pictures(tmp_path / "in", 3, broken=(1, 0))
    assert "1 answered, 2 failed" in batch("in", "--output", "out.jsonl", "--concurrency", 1)[1]
    assert "repetition_detection" in server.asked[-1]
