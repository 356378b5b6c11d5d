"""A GGUF model, shown to the rest of the code as the folder that it was converted from."""

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

from mirada.checkpoint.config import Config
from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.formats.gguf.conversion import Conversion, JsonObject
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.projector import choose_projector
from mirada.checkpoint.formats.gguf.sources import SourceTable, TensorSource
from mirada.checkpoint.overrides import overridden
from mirada.core.checks import is_int, show
from mirada.core.errors import CheckpointError

logger = logging.getLogger(__name__)

_TOKEN_ROLES = {"bos_token": "bos", "eos_token": "eos", "unk_token": "unknown", "pad_token": "padding"}
_SAMPLING_KEYS = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
_COMPARED_SIZES = (
    *("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "head_dim"),
    *("intermediate_size", "moe_intermediate_size", "depth", "num_heads", "embed_dim", "patch_size"),
)


class GgufCheckpoint(Checkpoint):
    """Its small files are the `original`'s where that has them, and are otherwise made from the metadata."""

    def __init__(
        self,
        name: str,
        model: GgufFile,
        conversion: type[Conversion],
        original: Checkpoint | None,
        overrides: Mapping[str, Any] | None,
    ) -> None:
        self.name = name
        self.model = model
        self.original = original
        self.folder = original.folder if original else model.paths[0].parent
        self.from_hub = False
        self._conversion = conversion(model)
        self.tokens = self._conversion.tokens
        self.stored_tokens = self._conversion.stored_tokens
        self.projector, self.why_no_media = choose_projector(self._conversion)
        if self.why_no_media and self._conversion.needs_projector:
            logger.warning("The model takes only text: %s.", self.why_no_media)
        self.weight_paths = [*model.paths, *(self.projector.paths if self.projector else [])]

        self.config = Config(overridden(self._read_config(), overrides or {}), f"the config of {model.name}: ")
        self._made = {"tokenizer_config.json": self._tokenizer_config(), "generation_config.json": self._generation()}
        if self.projector and not (
            original and original.processor("image_processor", "preprocessor_config.json").values
        ):
            self._made |= self._conversion.processors(self.projector)

    def fetch(self, files: list[str], progress: bool = False) -> list[Path]:
        return self.original.fetch(files, progress) if self.original else [self.folder / file for file in files]

    def text(self, file: str) -> str | None:
        given = self.original.text(file) if self.original else None
        if given is None and file in self._made:
            return json.dumps(self._made[file])
        return given

    def json(self, file: str) -> Config:
        config = self.original.json(file) if self.original else Config({}, "")
        if not config.values:
            return Config(self._made.get(file, {}), f"{self.model.name}, as {file}: ")
        if file == "tokenizer_config.json":
            return config.over({"chat_template": self._made[file]["chat_template"]})
        return config

    def processor_settings(self) -> list[Mapping[str, Any]]:
        made = [values for file, values in sorted(self._made.items()) if file.endswith("processor_config.json")]
        return [*(self.original.processor_settings() if self.original else []), *made]

    def tokenizer_files(self, name: str | None, offline: bool) -> Self:
        return self

    def sources(self) -> dict[str, TensorSource]:
        """By the names that the tensors have in the original."""
        table = SourceTable(self.model.tensors)
        self._conversion.name_decoder(table, sees=self.projector is not None)
        if self.projector:
            table.stored |= self.projector.tensors
            self._conversion.name_encoders(table, self.projector, self.config)
        return table.finished()

    def needs_original(self, what: str) -> CheckpointError:
        """The base model that a file names is only a hint, since a fine-tune names its parent there."""
        base = self.model.metadata.get("general.base_model.0.repo_url")
        hint = (
            f" (it derives from {show(base.removeprefix('https://huggingface.co/'))})" if isinstance(base, str) else ""
        )
        return CheckpointError(f"{self.model.name} {what}; give the model that it was made from as tokenizer{hint}")

    def _read_config(self) -> JsonObject:
        text = self._conversion.text_config()
        own = self._conversion.config(self.projector) if self.projector else text
        if not (self.original and self.original.config.values):
            if lacking := self._conversion.lacking():
                raise self.needs_original(f"does not say {lacking}")
            return own

        self._check_original(self.original, text, own.get("vision_config", {}))
        stated = {key: text[key] for key in self._conversion.stated_keys if key in text}
        changes = {"text_config": stated, "tie_word_embeddings": text["tie_word_embeddings"]}
        config = overridden(self.original.config.values, changes)
        decoder = config.get("text_config") or config
        for section in (config, decoder):
            section.pop("quantization_config", None)
        if self.projector or "vision_config" not in config:
            return config
        # This is the decoder alone, whose class may have other defaults than that of the whole model.
        numbers = {key: value for key, value in text.items() if not isinstance(value, dict | list)}
        decoder.pop("vision_config", None)
        return numbers | decoder | {key: text[key] for key in ("architectures", "model_type")}

    def _check_original(self, original: Checkpoint, text: JsonObject, vision: JsonObject) -> None:
        config = original.config
        wrong = f"tokenizer {original.name} is not the model that {self.model.name} was made from"
        if config.get("model_type") not in self._conversion.model_types:
            raise CheckpointError(f"{wrong}: it is a {show(config.get('model_type'))}, not a {self.model.architecture}")
        if self.projector and "vision_config" not in config:
            raise CheckpointError(f"{wrong}: it has no tower, unlike {self.projector.name}")
        decoder = config.section("text_config") if "text_config" in config else config
        for given, own, owner in (
            (decoder, text, self.model),
            (config.section("vision_config"), vision, self.projector),
        ):
            for key in _COMPARED_SIZES:
                if owner and key in given and key in own and given.get(key) != own[key]:
                    raise CheckpointError(
                        f"{wrong}: its {key} is {show(given.get(key))}, but {own[key]} in {owner.name}"
                    )

    def token_id(self, role: str) -> int | None:
        index = self.model.metadata.get(f"tokenizer.ggml.{role}_token_id")
        return index if is_int(index) and 0 <= index < len(self.tokens) else None

    def _tokenizer_config(self) -> JsonObject:
        ids = {key: self.token_id(role) for key, role in _TOKEN_ROLES.items()}
        roles = {key: self.tokens[index] for key, index in ids.items() if index is not None}
        template = self.model.metadata.get("tokenizer.chat_template")
        return {**roles, "chat_template": template if isinstance(template, str) else None}

    def _generation(self) -> JsonObject:
        ends = {self.token_id(role) for role in ("eos", "eot", "eom")}
        ends |= {self._conversion.token_ids.get(token) for token in self._conversion.end_tokens}
        stored = self.model.section("general.sampling")
        sampling = {key: stored.number(name) for name, key in _SAMPLING_KEYS.items() if name in stored}
        if "top_k" in sampling:
            sampling["top_k"] = int(sampling["top_k"])
        return {"eos_token_id": sorted(end for end in ends if end is not None), "do_sample": bool(sampling), **sampling}
