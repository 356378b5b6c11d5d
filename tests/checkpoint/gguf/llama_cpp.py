"""Makes GGUF files with llama.cpp's own tools. `LLAMA_CPP` names its source folder, which has them in build/bin."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

# The converter takes seconds to import, so one process runs it for several files.
_RUN_EACH = """
import json, runpy, sys
script = sys.argv[1]
sys.path.insert(0, script.rpartition("/")[0])
for arguments in json.loads(sys.argv[2]):
    sys.argv = [script, *arguments]
    runpy.run_path(script, run_name="__main__")
"""


def source_folder() -> Path:
    folder = Path(os.environ.get("LLAMA_CPP", "/nowhere"))
    if not (folder / "build/bin/llama-quantize").is_file():
        pytest.skip("LLAMA_CPP does not name a folder of llama.cpp in which llama-quantize is built")
    return folder


def convert(*runs):
    """Each run is the converter's arguments."""
    arguments = json.dumps([list(map(str, run)) for run in runs])
    _run(sys.executable, "-c", _RUN_EACH, source_folder() / "convert_hf_to_gguf.py", arguments)


def quantise(source, target, kind):
    _run(source_folder() / "build/bin/llama-quantize", source, target, kind, "1")
    return target


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert done.returncode == 0, done.stderr[-3000:]
