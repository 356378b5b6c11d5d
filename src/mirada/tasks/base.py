"""The public methods that `LLM` and `AsyncLLM` have in common."""

import os
from typing import Any, Self

from mirada.core.config.engine_args import EngineArgs
from mirada.core.sampling import SamplingParams
from mirada.engine.engine import Engine
from mirada.engine.metrics import Metric
from mirada.prompt.text.tokenizer import Tokenizer
from mirada.tasks.transcription.transcriber import Transcriber


class BaseLLM:
    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        """`model` is a hub name or a folder. The settings are those of `mirada.core.config.settings.Settings`."""
        self.engine = Engine(model, **settings)
        """This is for Mirada's own modules and tests, and may change in any release."""
        self.settings = self.engine.settings
        self._transcriber = Transcriber(self.engine)

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**vars(engine_args))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Fails the requests that are still running, and frees the weights and caches."""
        self.engine.close()

    def get_tokenizer(self) -> Tokenizer:
        return self.engine.tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """What a request without sampling parameters gets: the checkpoint's values over the usual ones."""
        return self.engine.defaults.sampling_params()

    def get_metrics(self) -> list[Metric]:
        return self.engine.get_metrics()
