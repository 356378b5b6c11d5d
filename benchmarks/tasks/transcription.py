"""Races faster-whisper on one recording, greedily and with word times, and checks the words against what is said.

Each entry runs in a process of its own, on the same samples and as many threads, after a short untimed clip. They take
turns for --repeats rounds. Run it on a quiet machine. faster-whisper needs a converted copy of the model:

    ct2-transformers-converter --model openai/whisper-base --copy_files tokenizer.json --output_dir FOLDER

The script is a JSON list of the recording's parts, each with `start` and `end` in seconds. A part with a `text` is
speech. One without is music, noise or silence, and a word within it counts as invented. The entry `transformers` is
the slow reference for the words' starts.
"""

import argparse
import difflib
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

RATE = 16_000
BATCH = 8
EDGE = 0.5
"""A word so near to the end of a part without speech may be a real one, whose time is off."""

Words = list[tuple[str, float, float]]
Transcribe = Callable[[Any], Words]


def load_mirada(arguments: argparse.Namespace, quantization: str | None) -> Transcribe:
    from mirada import LLM

    llm = LLM(arguments.model, threads=arguments.threads, quantization=quantization)

    def transcribe(samples: Any) -> Words:
        result = llm.transcribe((samples, RATE), language=arguments.language, word_timestamps=True)
        return [(word.word, word.start, word.end) for segment in result.segments for word in segment.words]

    return transcribe


def load_transformers(arguments: argparse.Namespace) -> Transcribe:
    """It has no detector, so it gets the speech that Mirada finds, in windows that leave nothing out."""
    import torch
    import transformers

    from mirada.tasks.transcription.detector import detect_speech
    from mirada.tasks.transcription.stretch import SpeechTrack, windows

    torch.set_num_threads(arguments.threads)
    pipeline = transformers.pipeline("automatic-speech-recognition", arguments.model, dtype="float32", device="cpu")
    options = {"language": arguments.language, "num_beams": 1, "do_sample": False}

    def transcribe(samples: Any) -> Words:
        words = []
        for piece in SpeechTrack.of_speech(samples, detect_speech(samples)).whole().pieces():
            for window in windows(piece, 30):
                offset, _ = window.times
                for word in pipeline(window.samples, return_timestamps="word", generate_kwargs=options)["chunks"]:
                    start, end = word["timestamp"]
                    words.append((word["text"], offset + start, offset + (end or start)))
        return words

    return transcribe


def load_faster_whisper(arguments: argparse.Namespace, compute_type: str, **options: Any) -> Transcribe:
    """With a `batch_size` it is the batched pipeline, which by default has the model write no timestamps."""
    from faster_whisper import BatchedInferencePipeline, WhisperModel

    model = WhisperModel(arguments.converted, "cpu", compute_type=compute_type, cpu_threads=arguments.threads)
    options |= {"language": arguments.language, "beam_size": 1, "word_timestamps": True, "vad_filter": True}
    if "batch_size" in options:
        model = BatchedInferencePipeline(model)

    def transcribe(samples: Any) -> Words:
        segments, _ = model.transcribe(samples, **options)
        return [(word.word, word.start, word.end) for segment in segments for word in segment.words]

    return transcribe


ENTRIES: dict[str, Callable[[argparse.Namespace], Transcribe]] = {
    "mirada": lambda arguments: load_mirada(arguments, None),
    "mirada-int8": lambda arguments: load_mirada(arguments, "int8"),
    "faster-whisper-int8": lambda arguments: load_faster_whisper(arguments, "int8", batch_size=BATCH),
    "faster-whisper-int8-timestamps": lambda arguments: load_faster_whisper(
        arguments, "int8", batch_size=BATCH, without_timestamps=False
    ),
    "faster-whisper-float32": lambda arguments: load_faster_whisper(arguments, "float32", batch_size=BATCH),
    "faster-whisper-int8-unbatched": lambda arguments: load_faster_whisper(arguments, "int8"),
    "transformers": load_transformers,
}


def plain_words(text: str) -> list[str]:
    """Case and punctuation do not count."""
    return re.findall(r"\w+(?:'\w+)*", text.lower())


def word_error_rate(said: str, heard: str) -> float:
    truth = plain_words(said)
    guess = np.array(plain_words(heard), str)
    steps = np.arange(len(guess) + 1)
    costs = steps
    for word in truth:
        without_insertions = np.append(costs[0] + 1, np.minimum(costs[:-1] + (guess != word), costs[1:] + 1))
        costs = np.minimum.accumulate(without_insertions - steps) + steps
    return costs[-1] / len(truth)


def invented(words: Words, script: list[dict[str, Any]]) -> Words:
    gaps = [(part["start"] + EDGE, part["end"] - EDGE) for part in script if "text" not in part]
    return [word for word in words if any(first < (word[1] + word[2]) / 2 < last for first, last in gaps)]


def start_errors(words: Words, reference: Words) -> list[float]:
    """For the words that both have written."""
    spellings = ([tuple(plain_words(text)) for text, _, _ in one] for one in (words, reference))
    matches = difflib.SequenceMatcher(None, *spellings, autojunk=False).get_matching_blocks()
    return [abs(words[own + n][1] - reference[other + n][1]) for own, other, size in matches for n in range(size)]


def work(arguments: argparse.Namespace) -> None:
    transcribe = ENTRIES[arguments.worker](arguments)
    samples = np.load(arguments.recording)
    speech_start = next(part["start"] for part in json.loads(arguments.script.read_text()) if "text" in part)
    # No cache may hold the timed windows, so this clip is softer.
    transcribe(0.9 * samples[round(speech_start * RATE) :][: 5 * RATE])
    started = time.perf_counter()
    words = transcribe(samples)
    print(json.dumps([time.perf_counter() - started, words]))


def race(arguments: argparse.Namespace, samples: Any) -> dict[str, list[tuple[float, Words]]]:
    runs: dict[str, list[tuple[float, Words]]] = {name: [] for name in arguments.entries}
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("model", "language", "converted", "threads")]
    with tempfile.TemporaryDirectory() as folder:
        stored = f"{folder}/samples.npy"
        np.save(stored, samples)
        for number in range(arguments.repeats):
            for name in arguments.entries[:: (-1) ** number]:
                python = arguments.peer_python if "faster" in name else sys.executable
                command = [python, __file__, stored, arguments.script, f"--worker={name}", *flags]
                runs[name].append(json.loads(subprocess.check_output(command).splitlines()[-1]))
    return runs


def report(runs: dict[str, list[tuple[float, Words]]], script: list[dict[str, Any]]) -> None:
    print("| Engine | Seconds | Range | Over the first's | Word error rate | Invented words |")
    print("|---|---|---|---|---|---|")
    said = " ".join(part.get("text", "") for part in script)
    seconds = {name: [taken for taken, _ in rounds] for name, rounds in runs.items()}
    words = {name: rounds[0][1] for name, rounds in runs.items()}
    first = median(next(iter(seconds.values())))
    for name, times in seconds.items():
        speed = f"{median(times):.1f} | {min(times):.1f} to {max(times):.1f} | {median(times) / first:.2f}"
        errors = word_error_rate(said, "".join(text for text, _, _ in words[name]))
        print(f"| {name} | {speed} | {errors:.2%} | {len(invented(words[name], script))} |")
    for name, own in words.items():
        if found := invented(own, script):
            print(f"\n{name} invented:", *(f"{text.strip()} ({start:.0f} s)" for text, start, _ in found))
    reference = words.pop("transformers", None)
    for name in words if reference else ():
        errors = start_errors(words[name], reference)
        middle, most = np.percentile(errors, [50, 90])
        print(f"\n{name}: {len(errors)} starts are {middle:.3f} s from transformers' (median; 90% within {most:.2f} s)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recording")
    parser.add_argument("script", type=Path)
    parser.add_argument("--model", default="openai/whisper-base")
    parser.add_argument("--language", default="en")
    parser.add_argument("--converted", help="the model's folder for faster-whisper")
    parser.add_argument("--peer-python", default=sys.executable, help="an interpreter that has faster-whisper")
    parser.add_argument("--entries", nargs="+", choices=ENTRIES, default=list(ENTRIES)[:3])
    parser.add_argument("--seconds", type=float, default=np.inf, help="use only the parts that end by then")
    parser.add_argument("--threads", type=int, help="by default, one for each core")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--worker", choices=ENTRIES, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.worker:
        work(arguments)
        return
    if not arguments.converted and any("faster" in name for name in arguments.entries):
        parser.error("faster-whisper needs --converted")

    from mirada.core.utils.machine import usable_cores
    from mirada.media.audio.opening import read_audio

    arguments.threads = arguments.threads or usable_cores()
    script = [part for part in json.loads(arguments.script.read_text()) if part["end"] <= arguments.seconds]
    samples = read_audio(arguments.recording, RATE)[0][: round((script[-1]["end"] + 0.2) * RATE)]
    print(f"{arguments.model}, {len(samples) / RATE:.0f} s of sound, {arguments.threads} threads\n", flush=True)
    report(race(arguments, samples), script)


if __name__ == "__main__":
    main()
