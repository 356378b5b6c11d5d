"""What `mirada batch` makes of folders and manifests."""

import csv
import glob
import io
import json
import os
import random
import re
import tracemalloc
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mirada.batch.inputs.select import open_input
from mirada.batch.records import JobError, Task
from mirada.core.config.limits import DEFAULT_LIMITS

TABLE = 'file,colour\nsub/a.png,red\nb c.png,"grün, hell"\n'
LINES = '{"file": "sub/a.png", "colour": "red"}\n{"file": "b c.png", "colour": "grün, hell"}\n'


def read(*names, prompt=None, columns=(), encoding=None):
    return list(open_input(list(map(str, names)), Task(prompt=prompt), columns, encoding, DEFAULT_LIMITS).items())


def saved(folder, content, name="list.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        *(("list.csv", TABLE.encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-32")),
        *(("list.jsonl", LINES.encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
        *(("list.csv", TABLE.replace("\n", end)) for end in ("\r\n", "\r", "\n\n", "\n,\n", ",,\n")),
        ("list.jsonl", LINES.replace("\n", "\r\n\r\n").replace("file", "File").replace("/", "\\\\").rstrip()),
        ("LIST.CSV", "sep=;\r\nFile Name;COLOUR\r\nsub\\a.png;red\r\nb c.png;grün, hell"),
        ("list.txt", "Colour\tImage\nred\tsub/a.png\ngrün, hell\tb c.png\n"),
        ("list.csv", 'Photos, by colour, May, 2026\n\nfile , colour\n sub/a.png , red\nb c.png, "grün, hell"\n'),
        ("list.csv", TABLE.replace("red\n", "red\n\ufefffile,colour\n")),
    ],
)
def test_a_manifest_reads_the_same_however_it_was_saved(tmp_path, name, content):
    items = read(saved(tmp_path, content, name), prompt='Is it {colour}? Say {"is": true} or {{this}}.')
    rest = '? Say {"is": true} or {this}.'
    assert [(item.sources, item.prompt, item.error) for item in items] == [
        ((f"{tmp_path}/sub/a.png",), f"Is it red{rest}", None),
        ((f"{tmp_path}/b c.png",), f"Is it grün, hell{rest}", None),
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.text('a,;\t|"\n ={}é', min_size=1).filter(str.strip), min_size=1), st.sampled_from(",;\t|"))
def test_any_cell_comes_through_as_the_csv_module_wrote_it(tmp_path_factory, prompts, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("file", "prompt"), *(("a.png", one) for one in prompts)])
    items = read(saved(tmp_path_factory.getbasetemp(), text.getvalue()))
    assert [item.prompt for item in items] == [one.strip() for one in prompts]
    assert len({item.id for item in items}) == len(prompts)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("list.csv", TABLE.encode("cp1252"), "--encoding"),
        ("list.csv", TABLE.replace("ü", "u").encode("utf-16-le"), "NUL.*--encoding"),
        ("list.csv", "\n", "is empty"),
        ("list.csv", TABLE.replace("colour", "color"), "no column 'colour'"),
        ("list.csv", TABLE.replace("file", "photo"), "--file-column 'photo'"),
        ("list.csv", "file,url,colour\na.png,b.png,red\n", "--file-column"),
        ("list.csv", "file,colour,Colour\na.png,red,blue\n", "2 columns named"),
        ("list.csv", 'file,colour\na.png,"red\nb.png,blue\n', "line 2: a quote"),
        ("list.csv", "id,file,colour\n7,a.png,red\n7,b.png,red\n", "id '7' on lines 2 and 3"),
        ("list.jsonl", json.dumps([{"file": "a.png"}]), "one JSON object on each line"),
        ("list.jsonl", LINES.replace("colour", "color"), "key 'colour'"),
        ("list.xlsx", b"PK", "save a table as .csv"),
    ],
)
def test_a_manifest_that_is_unclear_is_refused_with_the_cause(tmp_path, name, content, cause):
    with pytest.raises(JobError, match=cause):
        read(saved(tmp_path, content, name), prompt="{colour}")


def test_a_row_with_a_columns_name_in_it_is_not_the_header(tmp_path):
    items = read(saved(tmp_path, "prompt,from,to\nWhy?,text,text\nHow?,image,video\nWho?,text,text\n"))
    assert [item.prompt for item in items] == ["Why?", "How?", "Who?"]


def test_flags_settle_what_is_unclear(tmp_path):
    manifest = saved(tmp_path, "before,after,url,prompt\na.png,b.png,x,Grün?\n".encode("cp1252"))
    [item] = read(manifest, columns=["After", "before"], encoding="cp1252")
    assert (item.files, item.prompt) == (("b.png", "a.png"), "Grün?")


def test_a_bad_line_fails_only_its_own_item(tmp_path):
    table = saved(tmp_path, "file,prompt\na.png,Red, or blue?\n,Why?\nC:\\me\\c.png,Why?\nd.png,\ne.png,Why?\n")
    lines = saved(tmp_path, '{"file": \n' + '{"a":' * 9999 + '\n3\n{"file": "a.png", "prompt": "Why?"}', "list.jsonl")
    causes = ["line 2: it has more cells", "line 3: it names no file", "Windows machine", "its prompt is empty", None]
    causes += ["line 1: it is not JSON", "line 2: it is not JSON", "line 3: it must be a JSON object", None]
    for item, cause in zip(read(table) + read(lines), causes, strict=True):
        assert cause in item.error if cause else item.error is None


def test_folders_and_globs_give_their_media_by_relative_name(tmp_path):
    folder = tmp_path / "photos [1]"
    for name in ("b.JPG", "b.txt", "._b.jpg", ".cache/x.png", "sub/a.pdf", "sub/c.mp4", os.fsdecode(b"\xff.png")):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    (folder / "sub/loop").symlink_to(folder)
    items = read(folder)
    assert [item.id for item in items] == ["b.JPG", "sub/a.pdf", "sub/c.mp4", "\\udcff.png"]
    assert all(Path(item.sources[0]).is_file() for item in items)
    assert [item.id for item in read(tmp_path / "p*/sub/*.pdf")] == ["photos [1]/sub/a.pdf"]
    assert [item.id for item in read(folder / "sub/c.mp4", folder / "b.JPG")] == ["b.JPG", "sub/c.mp4"]
    with pytest.raises(JobError, match=r"no pictures.*1 \.txt"):
        read(tmp_path / "*/*.txt")


def test_loops_of_links_are_walked_once_and_a_link_renames_nothing(tmp_path):
    for name in ("in/a.png", "in/sub/b.png", "in/sub/deep/c.png", "in/.hidden/d.png", "outside/e.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    for link, target in {"alias": "in/sub", "sub/up": "in", "sub/up2": "in", "more": "outside"}.items():
        (tmp_path / "in" / link).symlink_to(tmp_path / target)
    for name in ("in", "in/**", "in/**/*.png", "in/**/**/*.png"):
        ids = [item.id for item in read(tmp_path / name)]
        assert ids == ["a.png", "more/e.png", "sub/b.png", "sub/deep/c.png"], name


@pytest.mark.parametrize("pattern", ["**/*.png", "**", "*/**/b*", "a/**/c/*.png", "**/c/**/*.png", "[ab]/**/?.png"])
def test_without_links_a_glob_matches_what_the_standard_librarys_does(tmp_path, monkeypatch, pattern):
    monkeypatch.chdir(tmp_path)
    for folder in (".", "a", "a/c", "a/[c]/c", "a/.c", "b/c/c", "d/e"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        for name in ("b.png", "bb.jpg", ".b.png"):
            Path(folder, name).touch()
    expected = {tmp_path / name for name in glob.glob(pattern, recursive=True) if Path(name).is_file()}  # noqa: PTH207
    assert sorted(Path(item.sources[0]) for item in read(pattern)) == sorted(expected)


def test_a_row_that_lacks_a_cell_or_has_two_fails_if_that_cell_is_read(tmp_path):
    table = saved(tmp_path, "file,kind,colour,note\na.png,chair\nb.png,chair,red\nc.png,chair,\n")
    short, without_note, empty = read(table, prompt="A {colour} {kind}?")
    assert short.error == "line 2: it has 2 of the header's 4 cells, and none for 'colour'"
    assert (without_note.prompt, empty.prompt) == ("A red chair?", "A  chair?")
    for header in ("file,prompt", "prompt,file", "file,id"):
        assert f"none for '{header.split(',')[1]}'" in read(saved(tmp_path, f"{header}\na.png\n"))[0].error
    [item] = read(saved(tmp_path, '{"id": "a", "file": "a.png", "file": "b.png"}', "list.jsonl"))
    assert (item.id, item.error) == ("a", "line 1: it has the key 'file' twice")
    [item] = read(saved(tmp_path, '{"custom_id": "a", "body": {"messages": [{"role": 1, "role": 2}]}}', "list.jsonl"))
    assert (item.id, item.error) == ("a", "line 1: it has the key 'role' twice")


def test_large_cells_are_not_kept(tmp_path):
    table = saved(tmp_path, "file,prompt\n" + "".join(f"data:,{number}{'A' * 10_000},Why?\n" for number in range(1000)))
    tracemalloc.start()
    try:
        count = sum(1 for _ in open_input([str(table)], Task(), (), None, DEFAULT_LIMITS).items())
        assert count == 1000 and tracemalloc.get_traced_memory()[1] < table.stat().st_size / 2
    finally:
        tracemalloc.stop()


def test_just_above_each_limit_the_cause_is_named(tmp_path, monkeypatch):
    assert len(read(saved(tmp_path, "A title\n" * 49 + TABLE))) == 2
    with pytest.raises(JobError, match="needs a header"):
        read(saved(tmp_path, "A title\n" * 50 + TABLE))
    nested = ('{"prompt": ' + "[" * depth + "]" * depth + "}\n" for depth in (127, 128))
    fits, deep = read(saved(tmp_path, "".join(nested), "list.jsonl"))
    assert fits.error is None and "at most 128 deep" in deep.error
    monkeypatch.setattr("mirada.batch.inputs.lines.MAX_LINE", 20)
    assert len(read(saved(tmp_path, "prompt\n" + "a" * 20 + "\n" + "b" * 20))) == 2
    with pytest.raises(JobError, match="more than 20 characters"):
        read(saved(tmp_path, "prompt\n" + "a" * 21 + "\n"))


REQUESTS = '{"custom_id": "a", "url": "/v1/completions", "body": {"model": "m"}}\n{"custom_id": 2, "body": {}}\n'
PIECES = [
    *'",;\t|\r\n\\{}[]:~\0\ufeff\x1a ',
    "id",
    "file",
    "prompt",
    "null",
    "1e999",
    "\\ud800",
    "\\u0000",
    "data:",
    "~\\u0000",
    "C:\\",
]


@pytest.mark.parametrize("rounds", [600, pytest.param(10_000, marks=pytest.mark.long)])
def test_a_damaged_manifest_gives_distinct_items_or_a_cause(tmp_path, rounds):
    draw, outcomes = random.Random(0), set()
    for _ in range(rounds):
        name, text = draw.choice([("list.csv", TABLE), ("list.jsonl", LINES), ("list.jsonl", REQUESTS)])
        parts = re.findall(r"\w+|\W", text.replace("sub", draw.choice(["sub", "~sub"])))
        for _ in range(draw.randint(1, 4)):
            at = draw.randrange(len(parts))
            parts[at : at + draw.randint(0, 2)] = draw.choices(draw.choice([PIECES, parts]), k=draw.randint(0, 2))
        try:
            items = read(saved(tmp_path, "".join(parts), name), prompt=draw.choice([None, "{colour}"]))
        except JobError:
            outcomes.add("refused")
            continue
        assert len({item.id.encode() for item in items}) == len(items) and all(item.hash for item in items)
        outcomes |= {"failed" if item.error else "read" for item in items}
    assert outcomes == {"refused", "failed", "read"}


@pytest.mark.parametrize("name", ["~nobody-at-all/photos", "a" * 300, "a" * 300 + "/**/*.png"])
def test_a_name_that_no_file_can_have_is_refused(name):
    with pytest.raises(JobError, match=r"no file or folder|has no pictures"):
        read(name)
