"""Checkpoints that many tests share. They are built once: copy one before changing it."""

import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # or the idle threads of one test process slow the other

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import, which transformers and torch.compile may cause


def pytest_ignore_collect(collection_path, config):
    """`-m gpu` imports no other test files, since a machine with a GPU may lack their packages."""
    if config.option.markexpr == "gpu" and collection_path.match("test_*.py"):
        return "mark.gpu" not in collection_path.read_text() or None
    return None


def _tiny(name, factory) -> Path:
    from tests import tiny  # imports transformers, which takes seconds that many tests do not need

    return tiny.build(name, factory.mktemp(f"tiny_{name}"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory) -> Path:
    return _tiny("llama", tmp_path_factory)


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory) -> Path:
    return _tiny("smolvlm", tmp_path_factory)


@pytest.fixture
def say(served, monkeypatch):
    """Makes the model give that text, every time. A token is a byte or a marker."""

    from mirada.runner import sampler

    real = sampler.sample

    def script(text, end="<|im_end|>"):
        tokens, state = served.engine.tokenizer.encode(text + end), {"at": 0}

        def sample(ops, logits, draws):
            logits[:, tokens[state["at"] % len(tokens)]] += 1000
            state["at"] += 1
            return real(ops, logits, draws)

        monkeypatch.setattr(sampler, "sample", sample)

    return script
