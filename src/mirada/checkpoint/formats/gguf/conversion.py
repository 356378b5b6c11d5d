"""What reading GGUF asks of a family: to undo what llama.cpp's converter does to its models."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from mirada.checkpoint.config import Config
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.sources import SourceTable

JsonObject = dict[str, Any]


class Conversion(ABC):
    """Its module imports no torch, since planning needs the configs."""

    model_types: ClassVar[tuple[str, ...]]
    """One of these is the `model_type` in the original's config."""
    projector_types: ClassVar[tuple[str, ...]] = ()
    """Those of the mmproj files that go with it."""
    image_token: ClassVar[str | None] = None
    """The vocabulary of a model that sees has this token."""
    why_no_projector: ClassVar[str | None] = None
    """For a family whose models see, but not from GGUF."""
    end_tokens: ClassVar[tuple[str, ...]] = ()
    """These end an answer. The originals list several, of which a file keeps one."""
    stated_keys: ClassVar[tuple[str, ...]] = ("vocab_size", "max_position_embeddings", "rope_parameters")
    """For these keys of `text_config` the file is believed, even where the original's config differs."""

    def __init__(self, model: GgufFile) -> None:
        self.model = model
        self.sizes = model.section(model.architecture)
        self.tokens = model.strings("tokenizer.ggml.tokens")
        self.token_ids = {token: index for index, token in enumerate(self.tokens)}
        self.stored_tokens = len(self.tokens)
        for token in self.added_tokens():
            self.token_ids[token] = len(self.tokens)
            self.tokens.append(token)

    def added_tokens(self) -> list[str]:
        """Special tokens of the original that follow the last one in the file."""
        return []

    @property
    def needs_projector(self) -> bool:
        """Whether the file shows that the original sees. Some families have models of both kinds."""
        return False

    @property
    def has_experts(self) -> bool:
        return bool(self.sizes.get("expert_count"))

    def fits(self, projector: GgufFile) -> bool:
        """For an mmproj of the right type and width: whether nothing else tells that it is another model's."""
        return True

    @abstractmethod
    def text_config(self) -> JsonObject:
        """The config.json of the decoder alone."""

    def config(self, projector: GgufFile) -> JsonObject:
        """The config.json of the whole model."""
        raise NotImplementedError

    def processors(self, projector: GgufFile) -> dict[str, JsonObject]:
        """The processors' settings, by the names of their files."""
        raise NotImplementedError

    def lacking(self) -> str | None:
        """What only the original's config can tell, if the model cannot do without it."""
        return None

    @abstractmethod
    def name_decoder(self, table: SourceTable, sees: bool) -> None:
        """Takes the model's tensors. In a model that `sees`, the decoder has another prefix."""

    def name_encoders(self, table: SourceTable, projector: GgufFile, config: Config) -> None:
        """Takes the tensors of the mmproj. `config` is the whole model's, as it is loaded."""
        raise NotImplementedError
