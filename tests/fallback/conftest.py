import functools
import shutil

import pytest

from tests.fallback.support import load
from tests.tiny import edit_json, generic


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The folder of a tiny checkpoint, by its model type. It is shared, so change only a copy."""
    return functools.cache(lambda model_type: generic.build(model_type, tmp_path_factory.mktemp(model_type)))


@pytest.fixture(scope="session")
def loaded(built):
    return functools.cache(lambda model_type: load(built(model_type)))


@pytest.fixture
def changed(built, tmp_path):
    """A copy, with these values in the config of its language model."""

    def copy(model_type, /, **text_config):
        folder = shutil.copytree(built(model_type), tmp_path / model_type)
        edit_json(folder / "config.json", lambda config: config["text_config"].update(text_config))
        return folder

    return copy
