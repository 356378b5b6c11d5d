"""The commands: in this process where that will do, since a new one has to import torch."""

import dataclasses
import importlib.util
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest
from PIL import Image

from mirada import LLM, SamplingParams
from mirada.cli.dotted import undotted
from mirada.cli.main import run
from mirada.cli.picture import draw_picture
from mirada.core.config.settings import Settings
from mirada.families.registry import families
from tests.samples.clips import clip
from tests.surface import flags_of

MIRADA = [sys.executable, "-m", "mirada.cli"]
RECORD = Path(__file__).parents[1] / "recorded" / "expert_record_v1.json"

needs_a_full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")


@pytest.fixture
def picture(tmp_path):
    draw_picture().save(tmp_path / "house.png")
    return tmp_path / "house.png"


@pytest.fixture
def mirada(capsys):
    def call(*arguments):
        capsys.readouterr()
        return run(list(map(str, arguments))), *capsys.readouterr()

    return call


@pytest.fixture
def start():
    started = []

    def call(*arguments, stdout=subprocess.PIPE):
        command = [*MIRADA, *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield call
    for process in started:
        with process:
            process.kill()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", *MIRADA[1:], "ask", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "cyclopts" in imported and "QUESTION" in done.stdout
    assert not imported & {"torch", "numpy", "fastapi", "PIL", "httpx"}


@pytest.mark.parametrize("command", ["ask", "serve", "bench"])
def test_every_setting_is_a_flag_with_its_docstring(mirada, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "300")
    status, out, _ = mirada(command, "--help")
    assert status == 0 and "Most sequences that run at once." in out
    words = re.split(r"[,\s]", out)
    assert all(f"--{field.name.replace('_', '-')}" in words for field in dataclasses.fields(Settings))


def test_ask_prints_only_the_greedy_answer(mirada, tiny_smolvlm, picture):
    content = [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": content}]
    with LLM(tiny_smolvlm, mm_processor_kwargs={"do_image_splitting": False}) as llm:
        [expected] = llm.chat(messages, SamplingParams(temperature=0, max_tokens=20, ignore_eos=True))
    flags = ["--system", "Be brief.", "--max-tokens", 20, "--ignore-eos", "--tensor-parallel-size", 1]
    flags += ["--mm-processor-kwargs", '{"do_image_splitting": false}']
    status, out, err = mirada("ask", "What?", picture, "--model", tiny_smolvlm, *flags)
    assert (status, out) == (0, expected.outputs[0].text.removeprefix(" ").removesuffix("\n") + "\n")
    assert "cut at 20 tokens" in err and f"Prompt: {len(expected.prompt_token_ids)} tokens" in err


def test_ask_samples_if_the_user_or_the_checkpoint_says_so(mirada, tiny_llama, tmp_path):
    def answer(model, *flags):
        status, out, _ = mirada("ask", "Hi", "--model", model, "--max-tokens", 40, "--ignore-eos", *flags)
        assert status == 0
        return out

    sampling = shutil.copytree(tiny_llama, tmp_path / "model")
    (sampling / "generation_config.json").write_text('{"do_sample": true, "temperature": 2.0}')
    greedy = answer(tiny_llama)
    assert greedy != answer(tiny_llama, "--seed", 1) == answer(tiny_llama, "--seed", 1)
    assert len({greedy, answer(sampling), answer(sampling)}) == 3
    assert answer(sampling, "--temperature", 0) == greedy


@pytest.mark.parametrize(
    ("character", "terminal", "expected"),
    [("\x1b", True, "\ufffd\ufffd\n"), ("\x1b", False, "\x1b\x1b\n"), (" ", False, " \n")],
)
def test_what_reaches_stdout(mirada, tiny_llama, monkeypatch, character, terminal, expected):
    with LLM(tiny_llama) as llm:
        [token] = llm.get_tokenizer().encode(character, add_special_tokens=False)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    assert mirada("ask", "Hi", "--model", tiny_llama, "--max-tokens", 2, "--allowed-token-ids", token)[1] == expected


def test_ask_passes_on_media_warnings(mirada, tiny_smolvlm, tmp_path):
    draw_picture(0).save(tmp_path / "two.gif", save_all=True, append_images=[draw_picture(1).rotate(90)])
    status, _, err = mirada("ask", "What?", tmp_path / "two.gif", "--model", tiny_smolvlm, "--max-tokens", 1)
    assert status == 0 and "two.gif': the file has several frames" in err


def test_ask_tells_files_apart_by_content(mirada, tiny_smolvlm, picture, monkeypatch):
    video, picture = picture.with_name("clip.png"), picture.rename(picture.with_name("house.mp4"))
    video.write_bytes(clip(30) + bytes(picture.stat().st_size))
    content = [{"type": "video", "video": video}, {"type": "image", "image": picture}, "What?"]
    with LLM(tiny_smolvlm) as llm:
        [expected] = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=9))
    status, out, err = mirada("ask", "What?", video, picture, "--model", tiny_smolvlm, "--max-tokens", 9)
    assert (status, out) == (0, expected.outputs[0].text.removeprefix(" ").removesuffix("\n") + "\n")
    assert f"Prompt: {len(expected.prompt_token_ids)} tokens" in err


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (["absent.png"], 1, "cannot read 'absent.png'"),
        (["notes.txt"], 1, "'notes.txt': not an image"),
        (["cut.png"], 1, "'cut.png': the image is damaged"),
        (["cut.mp4"], 1, "or its header is lost"),
        (["--temperature", "-1"], 1, "temperature must be"),
        (["--block-size", "17"], 1, "multiple of 16"),
        (["--hf-overrides", "{"], 1, "--hf-overrides is not valid JSON"),
        (["--hf-overrides", "[]"], 1, "hf_overrides must be a dict"),
        (["--tensor-parallel-size", "0"], 1, "tensor_parallel_size must be an integer from 1"),
        (["--limit-mm-per-prompt.image", "-1"], 1, "limit_mm_per_prompt.image must be"),
        (["--hf-overrides.a"], 1, "'--hf-overrides.a' needs a value"),
        (["--hf-overrides.a=1", "--hf-overrides.a.b=1"], 1, "'--hf-overrides.a.b' is given twice"),
        (["--threads", "many"], 2, "--threads"),
        (["--max-token", "3"], 2, "--max-tokens"),
        ([], 1, "architecture"),
    ],
)
def test_bad_input_is_one_line_before_the_model_loads(mirada, picture, monkeypatch, arguments, status, words):
    monkeypatch.chdir(picture.parent)
    Path("notes.txt").write_text("words")
    Path("cut.png").write_bytes(picture.read_bytes()[:1000])
    Path("cut.mp4").write_bytes(clip()[:600])
    Path("config.json").write_text('{"architectures": ["Unheard"], "model_type": "unheard"}')
    found, out, err = mirada("ask", "What?", "--model", ".", *arguments)
    assert (found, out, err.count("\n")) == (status, "", 1)
    assert words in err


def test_a_busy_port_is_reported_before_the_model_loads(mirada, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        status, _, err = mirada("serve", tmp_path, "--port", port)
    assert (status, err.count("\n")) == (1, 1) and f"port {port}: Address already in use" in err


def test_a_missing_extra_names_its_install_command(mirada, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *rest: None if name == "uvicorn" else find(name))
    status, _, err = mirada("serve", tmp_path)
    assert status == 1 and "needs the server extra: pip install 'prometheus-client>=" in err


def test_serve_answers_until_ctrl_c(start, tiny_llama):
    server = start("serve", tiny_llama, "--port", 0, "--served-model-name", "small", "--max-model-len", 50)
    url = server.stdout.readline().split()[-1]
    assert url.startswith("http://127.0.0.1:")
    request = {"model": "small", "messages": [{"role": "user", "content": "Hi"}], "ignore_eos": True}
    assert httpx.post(f"{url}/chat/completions", json=request, timeout=60).json()["usage"]["total_tokens"] == 50
    server.send_signal(signal.SIGINT)
    assert "Traceback" not in server.communicate()[1] and server.returncode == 0


def test_ctrl_c_ends_a_download_that_never_would(start, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        asking = start("ask", "What?", f"http://127.0.0.1:{silent.getsockname()[1]}/a.png", "--model", tmp_path)
        with silent.accept()[0]:
            asking.send_signal(signal.SIGINT)
            assert (asking.communicate(), asking.returncode) == (("", ""), 130)


def test_a_closed_pipe_is_quiet(start, tiny_llama):
    reader, writer = os.pipe()
    os.close(reader)
    asking = start("ask", "Hi", "--model", tiny_llama, "--ignore-eos", stdout=writer)
    os.close(writer)
    err = asking.communicate()[1]
    assert asking.returncode == 141 and err.splitlines()[-1].startswith("Loaded in")


def redirected(redirection, *arguments):
    command = ["sh", "-c", f'exec "$@" {redirection}', "sh", *MIRADA, *map(str, arguments)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    return done.returncode, done.stdout, done.stderr


@needs_a_full_disk
@pytest.mark.parametrize(
    "arguments",
    [
        ["--help"],
        ["--version"],
        ["experts", RECORD],
        *(
            pytest.param(arguments.split(), marks=pytest.mark.long, id=arguments)
            for arguments in (
                "ask Hi --model MODEL --max-tokens 2",
                "ask Hi --model MODEL --max-tokens 2 --json",
                "plan Hi --model MODEL",
                "batch PICTURE --model MODEL --prompt Hi --dry-run",
                "serve MODEL --port 0",
                "bench --model MODEL --workloads ready --repeats 1",
            )
        ),
    ],
)
def test_a_full_disk_under_stdout_is_one_line(arguments, tiny_llama, picture):
    arguments = [{"MODEL": tiny_llama, "PICTURE": picture}.get(argument, argument) for argument in arguments]
    status, _, err = redirected(">/dev/full", *arguments)
    assert status == 1 and err.endswith("mirada: cannot write to stdout: No space left on device\n")
    assert "Traceback" not in err and "Exception" not in err


@pytest.mark.parametrize("redirection", [pytest.param("2>/dev/full", marks=needs_a_full_disk), "2>&-", "<&- >&- 2>&-"])
def test_lost_messages_stop_no_work_and_stay_out_of_stdout(redirection, tmp_path):
    assert redirected(redirection, "experts", RECORD, "--output", tmp_path / "map.png") == (0, "", "")
    with Image.open(tmp_path / "map.png") as drawn:
        drawn.load()


def test_dotted_flags_are_a_dict():
    arguments = ["ask", "--a_b.c", "2", "x", "--a-b.d.e=no", "--a-b.d.f", "False", "--g.h", "[-1]", "--", "--i.j"]
    expected = ["ask", "x", '--a-b={"c": 2, "d": {"e": "no", "f": false}}', '--g={"h": [-1]}', "--", "--i.j"]
    assert undotted(arguments) == expected


@pytest.mark.parametrize("count", [40, pytest.param(600, marks=pytest.mark.long)])
def test_odd_values_of_any_flag_get_no_traceback(mirada, monkeypatch, tmp_path, count):
    monkeypatch.chdir(tmp_path)
    values = ["", " ", "-", "0", "-1", "0.5", "nan", "inf", "1e999", "9" * 5000, "\udcff", "\x1b[2J", "~nobody/x"]
    values += ["null", "true", "[]", "[[]]", "{}", '{"a": NaN}', '{"image": {"count": []}}', "[" * 3000, "x" * 5000]
    pairs = [(name, flag) for name in ("ask", "plan", "transcribe", "batch", "experts") for flag in flags_of(name)]
    draw = random.Random(0)
    for name, flag in draw.choices([pair for pair in pairs if pair[1] not in ("--model", "--base-url")], k=count):
        model = [] if name == "experts" else ["--model", tmp_path]
        status, out, err = mirada(name, "absent", *model, flag + draw.choice(["=", "=", ".a="]) + draw.choice(values))
        assert status in (1, 2) and not out and err.splitlines()[-1].startswith("mirada: ")
        # No value is echoed whole. The list of architectures does not count, since it grows with each family.
        assert "\x1b" not in err and len(err.replace(", ".join(sorted(families())), "")) < 1000


def test_the_example_draws_the_demos_picture(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "draw_picture.py"
    subprocess.run([sys.executable, script, tmp_path / "demo.png"], check=True)
    with Image.open(tmp_path / "demo.png") as drawn:
        assert drawn.tobytes() == draw_picture().tobytes()
