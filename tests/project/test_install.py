"""The last commit, installed as users install it: each time into a new environment outside the checkout.

The kernels are compiled twice. One environment is wholly new, on Python 3.12 with the oldest dependencies that are
declared. The others borrow theirs, since torch is large.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tomllib
import zipfile
from pathlib import Path

import httpx
import pillow_heif
import pytest

from mirada.cli.picture import draw_picture
from tests.samples.clips import clip
from tests.samples.documents import coloured
from tests.samples.recordings import tones, wav

pytestmark = [pytest.mark.long, pytest.mark.timeout(3600)]

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
UNTILED = ("--mm-processor-kwargs", '{"do_image_splitting": false}')
SLOWLY = "The native kernels were not built"
CLEAN = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHON", "MIRADA_", "TRITON_"))}


def call(*command, status=0, cwd=None, **variables):
    given = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=CLEAN | variables, **given)
    assert done.returncode == status, done.stdout + done.stderr
    return done


class Environment:
    def __init__(self, folder, python=sys.executable):
        call(python, "-m", "venv", "--without-pip", folder)
        self.folder, self.python = folder, folder / "bin" / "python"
        [self.packages] = folder.glob("lib/python*/site-packages")
        draw_picture().save(folder / "house.png")

    def pip(self, *arguments, **variables):
        call(sys.executable, "-m", "pip", "--python", self.python, *arguments, **variables)

    def borrow(self, packages):
        (self.packages / "borrowed.pth").write_text(str(packages))

    def mirada(self, *arguments, **options):
        return call(self.folder / "bin" / "mirada", *arguments, cwd=self.folder, **options)

    def check_it_answers(self, native=True):
        done = self.mirada("ask", "What is this?", "house.png", "--max-tokens", 24, "--device", "cpu", *UNTILED)
        assert "house" in done.stdout.lower() and (SLOWLY in done.stderr) != native
        script = "import mirada.ops.cpu as cpu; print(cpu.__file__, *cpu.instruction_sets())"
        file, *kernels = call(self.python, "-c", script, cwd=self.folder).stdout.split()
        assert Path(file).is_relative_to(self.packages) and bool(kernels) == native


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    yield folder
    shutil.rmtree(folder)  # several GB


@pytest.fixture(scope="module")
def clone(root):
    call("git", "clone", Path(__file__).parents[2], root / "clone")
    return root / "clone"


@pytest.fixture(scope="module")
def uv(root):
    """It keeps packages unpacked in its cache, so a second run does not wait for torch."""
    call(sys.executable, "-m", "pip", "install", "--target", root / "tools", "uv")
    return root / "tools" / "bin" / "uv"


@pytest.fixture(scope="module")
def newer_python():
    for python in (shutil.which("python3.12"), *Path.home().glob(".pyenv/versions/3.12*/bin/python")):
        if python and not subprocess.run([python, "--version"], capture_output=True).returncode:
            return python
    pytest.skip("needs Python 3.12")


@pytest.fixture(scope="module")
def sdist(root, clone, uv):
    call(uv, "build", "--sdist", "--python", sys.executable, "--out-dir", root / "dist", clone)
    [path] = (root / "dist").glob("*.tar.gz")
    return path


@pytest.fixture(scope="module")
def from_source(root, sdist, newer_python):
    environment = Environment(root / "source", newer_python)
    environment.pip("install", "--no-deps", "--cache-dir", root / "cache", sdist)
    return environment


@pytest.fixture(scope="module")
def wheel(root, from_source):
    """The one that pip built from the source package, and kept."""
    [path] = (root / "cache").rglob("mirada-*.whl")
    return path


@pytest.fixture(scope="module")
def oldest(root, clone, uv, wheel, newer_python):
    environment = Environment(root / "oldest", newer_python)
    call(uv, "pip", "install", "--python", environment.python, wheel, *lowest(project(clone)["dependencies"]))
    return environment


def project(clone):
    return tomllib.loads((clone / "pyproject.toml").read_text())["project"]


def lowest(requirements):
    return [requirement.partition(",")[0].replace(">=", "==") for requirement in requirements]


def test_the_packages_hold_what_they_should_and_no_more(clone, sdist, wheel):
    tracked = set(call("git", "ls-files", cwd=clone).stdout.splitlines())
    with tarfile.open(sdist) as archive:
        assert {member.name.partition("/")[2] for member in archive if member.isfile()} == tracked | {"PKG-INFO"}
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if not name.endswith("/")}
    kernels = {name for name in names if re.fullmatch(r"mirada/ops/cpu/_kernels_\w+\.[\w-]+\.so", name)}
    described = {name for name in names if ".dist-info/" in name}
    assert names - kernels - described == {name.removeprefix("src/") for name in tracked if name.startswith("src/")}
    assert kernels and {"mirada/py.typed", "mirada/server/playground/static/index.html"} <= names
    assert any(name.endswith("/LICENSE") for name in described)


def test_from_a_wheel_with_the_oldest_dependencies(oldest):
    oldest.check_it_answers()


def test_from_the_source_package(from_source, oldest):
    from_source.borrow(oldest.packages)
    from_source.check_it_answers()


def test_every_module_imports_with_the_dependencies_that_it_may_count_on(oldest):
    optional = ("server.", "verify.", "batch.ray.", "distributed.ray.actors", "ops.cuda.", "cli.__main__")
    paths = [path.relative_to(oldest.packages / "mirada") for path in (oldest.packages / "mirada").rglob("*.py")]
    modules = [".".join(path.with_suffix("").parts) for path in paths if path.stem != "__init__"]
    script = "\n".join(f"import mirada.{module}" for module in modules if not module.startswith(optional))
    call(oldest.python, "-W", "error::SyntaxWarning", "-c", script, cwd=oldest.folder)


def test_the_oldest_dependencies_read_each_kind_of_media_and_follow_a_schema(oldest):
    for name, data in {"clip.mp4": clip(10), "page.pdf": coloured(1), "tones.wav": wav(tones(2))}.items():
        (oldest.folder / name).write_bytes(data)
    schema = {"type": "object", "properties": {"red": {"type": "boolean"}}, "required": ["red"]}
    flags = ["--prompt", "Red?", "--schema", json.dumps(schema | {"additionalProperties": False}), *UNTILED]
    oldest.mirada("batch", "clip.mp4", "page.pdf", "--output", "rows.jsonl", *flags)
    rows = map(json.loads, (oldest.folder / "rows.jsonl").read_text().splitlines())
    assert [list(json.loads(row["text"])) for row in rows] == [["red"]] * 2
    heard = oldest.mirada("transcribe", "tones.wav", "--model", "openai/whisper-tiny", "--format", "json")
    assert json.loads(heard.stdout)["duration"] == 2
    assert "--max-model-len" in oldest.mirada("serve", "--help").stdout


def test_a_missing_extra_names_a_command_that_mends_it(root, clone, uv, wheel, oldest, newer_python):
    environment = Environment(root / "extras", newer_python)
    call(uv, "pip", "install", "--python", environment.python, "--no-deps", wheel)
    environment.borrow(oldest.packages)
    pillow_heif.from_pillow(draw_picture()).save(environment.folder / "house.heic")
    declared, named = project(clone)["optional-dependencies"], {}
    for extra, arguments in {
        "server": ("serve", MODEL),
        "verify": ("verify", MODEL),
        "heif": ("plan", "What?", "house.heic"),
        "ray": ("ask", "Hi", "--distributed-executor-backend", "ray"),
    }.items():
        [line] = environment.mirada(*arguments, status=1).stderr.splitlines()
        named[extra] = shlex.split(line.partition(f"needs the {extra} extra: pip install ")[2])
        assert [set(re.findall(r"[\w.-]+", one)) for one in named[extra]] == [
            set(re.findall(r"[\w.-]+", one)) for one in declared[extra]
        ]
    base = [pin for pin in lowest(project(clone)["dependencies"]) if pin.startswith("pillow")]
    call(uv, "pip", "install", "--python", environment.python, *base, *lowest(named["server"] + named["heif"]))
    assert "600x400" in environment.mirada("plan", "What?", "house.heic").stdout
    check_it_serves(environment)


def check_it_serves(environment):
    command = [environment.folder / "bin" / "mirada", "serve", MODEL, "--port", "0"]
    with subprocess.Popen(command, cwd=environment.folder, env=CLEAN, stdout=subprocess.PIPE, text=True) as server:
        try:
            url = server.stdout.readline().split()[-1].removesuffix("/v1")
            request = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2}
            with httpx.Client(base_url=url, timeout=300) as client:
                assert client.post("/v1/chat/completions", json=request).json()["usage"]["completion_tokens"]
                assert client.post("/v1/chat/completions", json=request | {"stream": True}).text.endswith("[DONE]\n\n")
                assert client.post("/v1/chat/completions", json={"messages": 3}).status_code == 400
                assert client.post("/v1/audio/transcriptions", files={"file": b"no sound"}).status_code == 400
                assert "<html" in client.get("/").text and "/v1/plan" in client.get("/openapi.json").json()["paths"]
                assert "mirada:prompt_tokens_total" in client.get("/metrics").text
            server.terminate()
            assert server.wait() == 0
        finally:
            server.kill()


def test_from_a_git_url(root, clone):
    environment = Environment(root / "git")
    environment.pip("install", "--no-deps", "--no-compile", "--cache-dir", root / "git-cache", f"git+{clone.as_uri()}")
    environment.borrow(sysconfig.get_path("purelib"))
    environment.check_it_answers()


def test_without_a_compiler_it_installs_runs_and_says_so(root, sdist):
    environment = Environment(root / "plain")
    absent = root / "absent"  # so no CMake either
    environment.pip("install", "--no-deps", "--no-cache-dir", sdist, PATH=str(absent), CXX=str(absent / "c++"))
    environment.borrow(sysconfig.get_path("purelib"))
    environment.check_it_answers(native=False)


def test_without_pythons_headers_it_builds_too(root, uv, sdist):
    absent = f"--config-setting=cmake.define.Python_INCLUDE_DIR={root / 'absent'}"
    done = call(uv, "build", "--wheel", "--python", sys.executable, absent, "--out-dir", root / "headless", sdist)
    [wheel] = (root / "headless").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "native kernels need" in done.stderr and not any(name.endswith(".so") for name in archive.namelist())
