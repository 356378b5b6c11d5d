"""Lets a chat model talk to itself, and keeps what an EAGLE3 head learns from: its tokens and hidden states.

    python examples/eagle3/collect.py HuggingFaceTB/SmolLM2-135M-Instruct talks --minutes 20

The model writes the user's question too, so no data set is needed. This drives Mirada's decoder directly, which is
not a public interface.
"""

import argparse
import itertools
import random
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mirada.core.config.settings import Settings
from mirada.ops.interface import Batch
from mirada.ops.select import select_ops
from mirada.prompt.frontend import Frontend
from mirada.runner.loading import load_model

STREAMS, LENGTH, LONGEST_QUESTION, TALKS_PER_FILE = 64, 240, 40, 100
MARK = "\0"
OPENERS = [
    "What",
    "How",
    "Why",
    "Who",
    "Which",
    "Can you",
    "Explain",
    "Describe",
    "Write a",
    "Give me",
    "List",
    "Tell me",
]
OPENERS += ["I need", "I'm", "Suggest", "Compare", "Summarize", "Create a", "Is it", "Please", "My", "When", "Should I"]


def talks(name: str) -> Iterator[tuple[Tensor, Tensor]]:
    """Tokens, and for each but the last its states: the three that the head reads, and the decoder's output."""
    front, ops = Frontend(name, Settings()), select_ops(Settings(device="cpu"))
    ops.claim_thread()
    decoder, tokenizer = load_model(front, Settings(), ops)[0].decoder, front.tokenizer
    count = len(decoder.config.layers)
    states = decoder.tap((2, count // 2, count - 3, count), STREAMS)
    caches = [ops.new_cache(kind, STREAMS * LENGTH) for kind in decoder.cache_kinds]
    turn = tokenizer.apply_chat_template(
        [{"role": "user", "content": MARK}], tokenize=False, add_generation_prompt=True
    )
    opening, bridge = (tokenizer.encode(text, add_special_tokens=False) for text in turn.split(MARK))

    def begin() -> list[int]:
        return opening + tokenizer.encode(random.choice(OPENERS), add_special_tokens=False)

    tokens, kept = (
        [begin() for _ in range(STREAMS)],
        torch.zeros(STREAMS, LENGTH, states.shape[1], dtype=torch.bfloat16),
    )
    at, rows, answering = torch.zeros(STREAMS, dtype=torch.int32), torch.arange(STREAMS + 1).int(), [False] * STREAMS
    while True:
        ids = torch.tensor([own[index] for own, index in zip(tokens, at.tolist(), strict=True)], dtype=torch.int32)
        batch = Batch(at[None].float(), rows[:-1] * LENGTH + at, rows, at + 1, rows[:-1, None], LENGTH)
        logits = decoder.logits(decoder(decoder.embed(ids), caches, batch))
        settings = [[0.3 if flag else 1.0, 40, 1, 0, random.random()] for flag in answering]
        kept[rows[:-1], at] = states.bfloat16()
        at += 1
        for row, token in enumerate(ops.sample(logits, torch.tensor(settings, dtype=torch.float64)).tolist()):
            own, ends = tokens[row], token == tokenizer.eos_token_id
            if at[row] < len(own):
                continue
            if answering[row]:
                own.append(token)
                if ends or len(own) > LENGTH:
                    yield torch.tensor(own), kept[row, : len(own) - 1].clone()
                    tokens[row], at[row], answering[row] = begin(), len(opening), False  # the opening's KV stays
            else:
                own += [] if ends else [token]
                last = tokenizer.decode(own[-1:])
                if ends or last.endswith(("?", ".")) or len(own) > len(opening) + LONGEST_QUESTION:
                    own += bridge
                    answering[row] = True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path, help="a second run adds to it")
    parser.add_argument("--minutes", type=float, default=20)
    arguments = parser.parse_args()
    arguments.folder.mkdir(exist_ok=True)
    source, deadline = talks(arguments.model), time.monotonic() + 60 * arguments.minutes
    while time.monotonic() < deadline:
        ids, states = zip(*itertools.islice(source, TALKS_PER_FILE), strict=True)
        tensors = {"ids": torch.cat(ids), "states": torch.cat(states), "lengths": torch.tensor(list(map(len, states)))}
        save_file(tensors, arguments.folder / f"{time.time_ns()}.safetensors")
        print(f"{len(tensors['states'])} more tokens", flush=True)


if __name__ == "__main__":
    main()
