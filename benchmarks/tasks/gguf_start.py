"""How long a GGUF model takes to start, and the memory that loading needs, beside the gguf package's own reader.

python benchmarks/tasks/gguf_start.py Qwen3-VL-2B-Q4_K_M.gguf
"""

import argparse
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gguf
import psutil

from mirada import LLM
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.core.config.settings import Settings
from mirada.prompt.frontend import Frontend


def timed(label: str, work: Callable[[], Any]) -> Any:
    start = time.perf_counter()
    result = work()
    print(f"{label}: {time.perf_counter() - start:.2f} s")
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    file = parser.parse_args().file
    timed("The header", lambda: GgufFile(file))
    front = timed("The header, configs and tokenizer", lambda: Frontend(str(file), Settings()))
    stored = sum(path.stat().st_size for path in front.checkpoint.weight_paths)
    del front

    import torch  # noqa: F401 (it is part of the runtime, whose memory is not the model's)

    runtime = psutil.Process().memory_info().rss
    with timed("The whole start", lambda: LLM(file, max_model_len=2048)):
        held = psutil.Process().memory_info().rss - runtime
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - runtime
    print(f"Files: {stored / 1e9:.2f} GB. Beyond the runtime: {held / 1e9:.2f} GB, and {peak / 1e9:.2f} GB at most")
    timed("The header, by gguf.GGUFReader", lambda: gguf.GGUFReader(file))


if __name__ == "__main__":
    main()
