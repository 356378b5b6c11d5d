"""The manual's commands and code, taken from its pages and run on tiny models; and its links."""

import argparse
import ast
import asyncio
import contextlib
import csv
import functools
import gc
import inspect
import json
import os
import pkgutil
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest
from cyclopts import App

from mirada.cli.flags import check_settings
from mirada.cli.main import COMMANDS, run
from mirada.server.http.listener import url_of
from mirada.server.http.server import HttpServer
from tests.support import manual
from tests.support.manual import ROOT, Block
from tests.support.reader import Reader

SHELL, DATA, PROSE = ("sh", "console"), ("json", "csv", "toml"), ("text",)
NOT_RUN = {
    r"^make ": "it installs packages, or runs this suite",
    r"^pip install ": "it installs packages",
    r"^\. \.venv/bin/activate$": "this suite runs in that environment",
    r"^ray start |--distributed-executor-backend ray": "it needs a cluster",
    r"--(tensor|data)-parallel-size [48]": "it needs that many devices",
    r"--host 0\.0\.0\.0": "it would open the server to the network",
    r"^mirada bench|^python benchmarks/": "it times real weights, some on a GPU or against another engine",
    r"^python examples/eagle3/": "it trains for minutes",
}
"""Commands that are only parsed, with the reason. Every other one is run."""
EXCERPTS = {"docs/adding-a-model.md": "examples/llava_plugin"}
"""Pages whose code is quoted from a folder that another test runs."""
SLOW = r"mirada verify|--data-parallel-size 2"
MOST_GUIDE_LINES = 80
PACKAGE = ROOT / "src" / "mirada"
SOURCE_PATH = r"(?!cache_dir/)([a-z]\w*/)+(\w+\.(py|h|cpp|txt))?"
"""A folder with its slash, or a file in one. The folder of the setting cache_dir is the user's."""


def cases(*languages):
    slow = [pytest.mark.long]
    blocks = [block for block in manual.blocks(*languages) if block.language in SHELL or block.page not in EXCERPTS]
    params = [pytest.param(one, id=str(one), marks=slow if re.search(SLOW, one.text) else []) for one in blocks]
    return pytest.mark.parametrize("block", params)


def is_only_parsed(words):
    return any(re.search(pattern, " ".join(words)) for pattern in NOT_RUN)


@pytest.fixture
def reader(block, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Reader(block, tmp_path_factory, monkeypatch) as reader:
        yield reader


def test_every_block_has_a_language_that_is_checked():
    assert [str(block) for block in manual.blocks() if block.language not in (*SHELL, *DATA, *PROSE, "python")] == []
    commands = re.compile(r"^(\$ )?(mirada|curl|pip|python|make|import|from \w+ import) ", re.MULTILINE)
    assert [str(block) for block in manual.blocks(*PROSE) if commands.search(block.text)] == []


def test_every_reason_not_to_run_is_still_needed():
    lines = [" ".join(words) for block in manual.blocks(*SHELL) for words in manual.commands(block)]
    assert [pattern for pattern in NOT_RUN if not any(re.search(pattern, line) for line in lines)] == []


@cases(*SHELL)
def test_commands(block, reader, monkeypatch, capsys):
    printed = ""
    for words in manual.commands(block):
        listed = is_only_parsed(words)
        with monkeypatch.context() as patch:
            while variable := re.fullmatch(r"([A-Z_]+)=(.*)", words[0]):
                patch.setenv(*variable.groups())
                words = words[1:]
            if listed:
                parse(words, patch)
            else:
                printed += type_in(list(map(reader.here, words)), reader, patch, capsys)
    if block.language == "console":
        assert printed.splitlines() == [line for line in block.text.splitlines() if not line.startswith("$ ")]


def type_in(words, reader, patch, capsys):
    """Gives what it printed. Of a shell, this has `cat FILE |` and `> FILE`."""
    source, target = os.devnull, None
    if words[0] == "cat" and words[2] == "|":
        source, words = words[1], words[3:]
    if words[-2] == ">":
        target, words = words[-1], words[:-2]
    known = words[0] in ("mirada", "curl", "python")
    assert known, f"teach this test to run {shlex.join(words)}, or list it in NOT_RUN"
    if words[0] == "curl":
        printed = curl(words, reader)
    elif words[0] == "python":
        printed = run_script(words[1:], patch, capsys)
    else:
        patch.setattr(sys, "stdin", reader.enter_context(Path(source).open()))  # noqa: SIM115
        capsys.readouterr()
        status = serve(words[1:], patch) if words[1] == "serve" else run(words[1:])
        printed, notes = capsys.readouterr()
        assert status == 0, f"{shlex.join(words)}: {notes}"
        assert printed or re.search(r"^[1-9]\d* answered|^Wrote ", notes, re.MULTILINE), f"{words} did nothing"
    if target:
        assert Path(target).write_text(printed)
    return printed


def run_script(arguments, patch, capsys):
    patch.setattr(sys, "argv", arguments)
    capsys.readouterr()
    runpy.run_path(str(ROOT / arguments[0]), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed, f"{arguments} did nothing"
    return printed


def curl(words, reader):
    """Another process is beyond the reader's guard, so each word is checked to be no other address."""
    for before, word in zip(words, words[1:], strict=False):  # noqa: RUF007
        assert word in ("-X", "-d", "-H", "-F", "-s") or before in ("-X", "-d", "-H", "-F") or is_own(word, reader)
    done = subprocess.run(["curl", "-q", "-sS", "--fail-with-body", *words[1:]], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def is_own(url, reader):
    return url.startswith(f"{reader.served.url}/")


def serve(arguments, patch):
    """On a free port, until it has listed its models."""
    listen = HttpServer.run
    headers = {"Authorization": f"Bearer {os.environ.get('MIRADA_API_KEY', 'unused')}"}

    def once(server, sockets):
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(httpx.get, f"{url_of(sockets[0])}/v1/models", headers=headers, timeout=60)
            reply.add_done_callback(lambda _: server.stop())
            listen(server, sockets)
        assert reply.result().json()["data"]

    patch.setattr(HttpServer, "run", once)
    patch.setattr(gc, "freeze", lambda: None)
    try:
        return run([*(word for word in arguments if word not in ("--port", "8000")), "--port", "0"])
    finally:
        gc.enable()


class Parsed(BaseException):
    """Ends a command once its own parser has taken its arguments."""


def parse(words, patch):
    def stop_after(parser, then=lambda result: None):
        real = parser.parse_args

        def parse_args(*arguments, **options):
            then(real(*arguments, **options))
            raise Parsed

        patch.setattr(parser, "parse_args", parse_args)
        return pytest.raises(Parsed)

    match words:
        case ["mirada", *arguments]:
            with stop_after(App, lambda result: check_settings(result[1].kwargs)):
                run(arguments)
        case ["python", script, *arguments]:
            arguments = arguments[: arguments.index(">")] if ">" in arguments else arguments
            patch.setattr(sys, "argv", [script, *arguments])
            patch.syspath_prepend((ROOT / script).parent)
            with stop_after(argparse.ArgumentParser):
                runpy.run_path(str(ROOT / script), run_name="__main__")
        case ["make", target]:
            assert re.search(rf"^{target}:", (ROOT / "Makefile").read_text(), re.MULTILINE)
        case ["pip", "install", *_, package]:  # a name would be looked up in an index, where it is not ours
            folder, _, extras = package.removesuffix("]").partition("[")
            project = tomllib.loads((ROOT / folder / "pyproject.toml").read_text())["project"]
            assert set(filter(None, extras.split(","))) <= set(project.get("optional-dependencies", ()))
        case _:
            assert words[:2] in (["ray", "start"], [".", ".venv/bin/activate"]), f"{words} has no parser here"


class Names(dict):
    def __init__(self, given):
        super().__init__(__name__="__main__")
        self._given = given

    def __missing__(self, name):
        return self.setdefault(name, self._given(name))


@cases("python")
def test_python(block, reader):
    """A block that imports anything is whole. A comment that is a value, after an expression, is its value."""
    text = reader.here(block.text)
    statements = ast.parse(text).body
    whole = any(isinstance(statement, ast.Import | ast.ImportFrom) for statement in statements)
    names = {"__name__": "__main__"} if whole else Names(reader.given)
    with asyncio.Runner() as runner:
        for statement in statements:
            is_value = isinstance(statement, ast.Expr)
            tree = ast.Expression(statement.value) if is_value else ast.Module([statement], [])
            code = compile(tree, str(block), "eval" if is_value else "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
            value = eval(code, names)
            if code.co_flags & inspect.CO_COROUTINE:
                value = runner.run(value)
            if is_value and (said := re.search(r"  # ([\[{(\d].*)", text.splitlines()[statement.end_lineno - 1])):
                with contextlib.suppress(ValueError, SyntaxError):
                    assert value == ast.literal_eval(said[1])


@pytest.mark.parametrize(
    ("block", "cause"),
    [
        (Block("wrong.md", 1, "sh", "mirada plan Why? photo.jpg --colour red"), "--colour"),
        (Block("wrong.md", 2, "sh", "mirada plan Why? absent.jpg"), "absent.jpg"),
        (Block("wrong.md", 3, "sh", "mirada bench --colour red"), "DID NOT RAISE"),
        (Block("wrong.md", 4, "sh", "docker run mirada"), "NOT_RUN"),
        (Block("wrong.md", 5, "python", "import mirada\nSamplingParams()"), "SamplingParams"),
        (Block("wrong.md", 6, "python", "params.max_tokens  # 5"), "4 == 5"),
    ],
)
def test_a_wrong_block_would_fail(block, cause, reader, monkeypatch, capsys):
    with pytest.raises((AssertionError, NameError, pytest.fail.Exception), match=cause):
        test_commands(block, reader, monkeypatch, capsys) if block.language == "sh" else test_python(block, reader)


@cases(*DATA)
def test_data(block):
    """The files among these are also what the commands read."""
    if block.language == "csv":
        assert len({len(row) for row in csv.reader(block.text.splitlines(), strict=True)}) == 1
    else:
        assert {"json": json, "toml": tomllib}[block.language].loads(block.text)


@pytest.mark.parametrize(("page", "folder"), EXCERPTS.items())
def test_excerpts_are_in_their_source(page, folder):
    paths = [path for path in (ROOT / folder).rglob("*") if path.suffix in (".py", ".toml")]
    texts = [" ".join(path.read_text().split()) for path in paths]
    for block in manual.blocks("python", "toml"):
        pattern = ".*".join(re.escape(" ".join(line.split())) for line in block.text.splitlines() if line.strip())
        assert block.page != page or any(re.search(pattern, text) for text in texts), str(block)


@pytest.mark.parametrize("page", [*manual.PAGES, ROOT / "CHANGELOG.md"], ids=manual.name_of)
def test_links_lead_somewhere(page):
    broken = [
        link
        for link, target, anchor in manual.local_links(page)
        if not (target.is_relative_to(ROOT) and target.exists() and (not anchor or anchor in manual.anchors(target)))
    ]
    assert broken == []


def linked_from(page):
    return {target for _, target, _ in manual.local_links(page)}


def test_the_index_links_every_page():
    assert set(manual.PAGES) - linked_from(manual.INDEX) == {manual.INDEX}


def test_the_readme_links_the_index_every_guide_and_what_stays_stable():
    assert {manual.INDEX, *manual.GUIDES, ROOT / "docs" / "stability.md"} - linked_from(ROOT / "README.md") == set()


@pytest.mark.parametrize("guide", manual.GUIDES, ids=lambda guide: guide.name)
def test_a_guide_starts_with_a_command_that_is_run_and_fits_on_two_screens(guide):
    first = next(block for block in manual.blocks() if block.page == manual.name_of(guide))
    assert first.language == "sh"
    assert first.line == 3, "only the title may stand above the command"
    [words] = manual.commands(first)
    assert not is_only_parsed(words)
    assert len(guide.read_text().splitlines()) <= MOST_GUIDE_LINES


def test_pages_that_the_code_mentions_exist():
    files = [path for folder in ("src", "examples", "benchmarks", "tests") for path in (ROOT / folder).rglob("*.py")]
    mentioned = {page for file in files for page in re.findall(r"\bdocs/[\w/-]+\.\w+", file.read_text())}
    assert {page for page in mentioned if not (ROOT / page).exists()} == set()


@pytest.mark.parametrize("page", manual.PAGES, ids=manual.name_of)
def test_source_paths_exist(page):
    """A path is from the root of the repository or of the package."""
    paths = {path for span in manual.code_spans(page) for path in span.split() if re.fullmatch(SOURCE_PATH, path)}
    assert {path for path in paths if not ((ROOT / path).exists() or (PACKAGE / path).exists())} == set()


@pytest.mark.parametrize("page", manual.CODE_PAGES, ids=manual.name_of)
def test_names_from_the_source_exist(page):
    """A name is in the source, and `Class.member` is in a file that defines that class."""
    missing = []
    for span in manual.code_spans(page):
        name = span.partition("(")[0]
        if re.fullmatch(r"mirada(\.\w+){2,}", name):
            pkgutil.resolve_name(name)
        elif member := re.fullmatch(r"([A-Z]\w+)\.(\w+)", name):
            definition = re.compile(rf"^class {member[1]}\b.*\b{member[2]}\b", re.MULTILINE | re.DOTALL)
            if not any(definition.search(source) for source in sources()):
                missing.append(name)
        elif name.isidentifier() and name not in words_in_sources():
            missing.append(name)
    assert missing == []


@functools.cache
def sources():
    return [path.read_text() for folder in (PACKAGE, ROOT / "tests") for path in folder.rglob("*.py")]


@functools.cache
def words_in_sources():
    return {word for source in sources() for word in re.findall(r"\w+", source)}


def test_commands_in_sentences_have_their_flags(capsys):
    flags = {}
    for command in COMMANDS:
        assert run([command, "--help"]) == 0
        flags[command] = {"--help", *re.findall(r"--[\w-]+", capsys.readouterr().out)}
    for span in (span for page in manual.PAGES for span in manual.code_spans(page)):
        if command := re.match(r"mirada ([a-z]+)\b", span):
            assert set(re.findall(r" (--[\w-]+)", span.replace("--no-", "--"))) <= flags[command[1]], span
