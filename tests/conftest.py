"""Checkpoints that many tests share. They are built once: copy one before changing it."""

from pathlib import Path

import pytest


def _tiny(name, factory) -> Path:
    from tests import tiny  # imports transformers, which takes seconds that many tests do not need

    return tiny.build(name, factory.mktemp(f"tiny_{name}"))


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory) -> Path:
    return _tiny("llama", tmp_path_factory)


@pytest.fixture(scope="session")
def tiny_smolvlm(tmp_path_factory) -> Path:
    return _tiny("smolvlm", tmp_path_factory)
