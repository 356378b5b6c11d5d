"""Times Mirada, transformers and faster-whisper on one recording, greedily and with segment timestamps.

Each runs in a process of its own, on the same samples and as many threads, after a short untimed clip. They take turns
for --repeats rounds. Run it on a quiet machine. faster-whisper needs a converted copy of the model:

    ct2-transformers-converter --model openai/whisper-base --copy_files tokenizer.json --output_dir FOLDER
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

RATE, BATCH = 16_000, 8
Transcribe = Callable[[Any], str]

# The engine, its precision, and the entry of Mirada's that it is compared with.
ENTRIES = {
    "mirada": ("mirada", "default", "mirada"),
    "transformers": ("transformers", "float32", "mirada"),
    "faster-whisper": ("faster_whisper", "float32", "mirada"),
    "mirada-int8": ("mirada", "int8", "mirada-int8"),
    "faster-whisper-int8": ("faster_whisper", "int8", "mirada-int8"),
}


def load_mirada(arguments: argparse.Namespace, precision: str) -> Transcribe:
    from mirada import LLM

    llm = LLM(arguments.model, threads=arguments.threads, quantization="int8" if precision == "int8" else None)
    return lambda samples: llm.transcribe((samples, RATE), language=arguments.language).text


def load_transformers(arguments: argparse.Namespace, precision: str) -> Transcribe:
    """Its least work: a batch of windows, cut as Mirada cuts them, without the overlap of its chunking pipeline."""
    import torch
    import transformers

    from mirada.tasks.transcription.stretch import windows

    torch.set_num_threads(arguments.threads)
    processor = transformers.WhisperProcessor.from_pretrained(arguments.model)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(arguments.model, dtype=precision)
    options = {"language": arguments.language, "return_timestamps": True, "num_beams": 1, "do_sample": False}

    def transcribe(samples: Any) -> str:
        clips, texts = [window.samples for window in windows(samples, RATE, 30)], []
        for start in range(0, len(clips), BATCH):
            batch = clips[start : start + BATCH]
            inputs = processor(batch, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True)
            tokens = model.generate(**inputs, **options, force_unique_generate_call=True)
            texts += processor.batch_decode(tokens, skip_special_tokens=True)
        return " ".join(texts)

    return transcribe


def load_faster_whisper(arguments: argparse.Namespace, precision: str) -> Transcribe:
    """Its batched pipeline, which cuts where its voice detector hears a pause."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(arguments.converted, "cpu", compute_type=precision, cpu_threads=arguments.threads)
    options = {"language": arguments.language, "beam_size": 1, "temperature": 0, "without_timestamps": False}

    def transcribe(samples: Any) -> str:
        segments, _ = BatchedInferencePipeline(model).transcribe(samples, batch_size=BATCH, **options)
        return " ".join(segment.text for segment in segments)

    return transcribe


def word_error_rate(said: str, heard: str) -> float:
    """Case and punctuation do not count."""
    truth, guess = (re.findall(r"\w+(?:'\w+)*", text.lower()) for text in (said, heard))
    costs = list(range(len(guess) + 1))
    for word in truth:
        above, costs = costs, [costs[0] + 1]
        for index, other in enumerate(guess):
            costs.append(min(above[index] + (word != other), above[index + 1] + 1, costs[-1] + 1))
    return costs[-1] / len(truth)


def work(arguments: argparse.Namespace) -> None:
    engine, precision, _ = ENTRIES[arguments.worker]
    transcribe, samples = globals()[f"load_{engine}"](arguments, precision), np.load(arguments.recording)
    transcribe(samples[RATE : 6 * RATE])
    started = time.perf_counter()
    text = transcribe(samples)
    print(json.dumps([time.perf_counter() - started, text]))


def race(arguments: argparse.Namespace) -> None:
    from mirada.core.utils.machine import usable_cores
    from mirada.media.audio.opening import read_audio

    samples, threads = read_audio(arguments.recording, RATE)[0], arguments.threads or usable_cores()
    names = [name for name in arguments.entries if arguments.converted or "faster" not in name]
    runs: dict[str, list[tuple[float, str]]] = {name: [] for name in names}
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("model", "language", "converted")]
    with tempfile.TemporaryDirectory() as folder:
        np.save(stored := f"{folder}/samples.npy", samples)
        for number in range(arguments.repeats):
            for name in names[:: (-1) ** number]:
                python = arguments.peer_python if "faster" in name else sys.executable
                command = [python, __file__, stored, arguments.text, f"--worker={name}", f"--threads={threads}", *flags]
                runs[name].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    print(f"{arguments.model}, {len(samples) / RATE:.0f} s of sound, {threads} threads\n")
    print("| Engine | Precision | Seconds | Range | Over Mirada's | Word error rate |\n|---|---|---|---|---|---|")
    seconds, said = {name: [taken for taken, _ in runs[name]] for name in names}, Path(arguments.text).read_text()
    for name, times in seconds.items():
        _, precision, ours = ENTRIES[name]
        ratio = f"{median(times) / median(seconds[ours]):.2f}" if ours in seconds else ""
        figures = f"{median(times):.1f} | {min(times):.1f} to {max(times):.1f} | {ratio}"
        errors = word_error_rate(said, runs[name][0][1])
        print(f"| {name.removesuffix('-int8')} | {precision} | {figures} | {errors:.1%} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("text", help="a file with what is said")
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--language", default="en")
    parser.add_argument("--converted", help="the model's folder for faster-whisper, which is left out without it")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has faster-whisper")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES))
    parser.add_argument("--threads", type=int, help="by default, one for each core")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", choices=ENTRIES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    work(arguments) if arguments.worker else race(arguments)


if __name__ == "__main__":
    main()
