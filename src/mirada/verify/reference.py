"""The reference's model, in float32 on the CPU."""

import copy
from collections.abc import Sequence
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from mirada.checkpoint.files import Checkpoint
from mirada.checkpoint.quantization import Awq, Block, scheme_of
from mirada.checkpoint.weights import SCALES
from mirada.core.errors import CheckpointError
from mirada.families.registry import family_of

_PER_TOKEN = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")  # in each, 0 is text
_VIDEO = 2


def reference_class(checkpoint: Checkpoint) -> Any:
    """Of a model that also speaks, only the part that writes."""
    architecture = family_of(checkpoint).architecture
    for name in (architecture.replace("For", "ThinkerFor", 1), architecture):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise CheckpointError(f"transformers {transformers.__version__} has no {architecture} to compare with")


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        model_class, values = reference_class(checkpoint), copy.deepcopy(dict(checkpoint.config.values))
        values = values.get("thinker_config", values)
        for section in (values, values.get("text_config") or {}):
            section.pop("quantization_config", None)
        if "text_config" in model_class.config_class.sub_configs and "text_config" not in values:
            # Some classes ignore the text's keys in a flat file.
            values["text_config"] = {key: values[key] for key in values.keys() - {"model_type", "vision_config"}}
            values = {key: value for key, value in values.items() if not key.startswith("rope_")}
        checkpoint.weight_files()
        scheme = scheme_of(checkpoint, None)
        self._model, loading = model_class.from_pretrained(
            None if scheme else checkpoint.folder,
            config=model_class.config_class.from_dict(values),
            state_dict=_dequantised(checkpoint, scheme) if scheme else None,
            dtype=torch.float32,
            output_loading_info=True,
        )
        if missing := loading["missing_keys"]:
            raise CheckpointError(f"transformers finds no tensor {min(missing)}, and would make it up")

    @torch.inference_mode()
    def run(self, inputs: dict[str, Any], forced: Sequence[int]) -> tuple[Tensor, Tensor | None]:
        """For the prompt and the tokens `forced` after it: logits [tokens, vocabulary], and the positions
        [axes, tokens] that its rotary was given, if it has one in the usual place."""
        longer = {name: F.pad(inputs[name], (0, len(forced))) for name in _PER_TOKEN if name in inputs}
        ids = torch.cat([inputs["input_ids"], torch.tensor([forced], dtype=torch.int64)], dim=1)
        if self._model.config.is_encoder_decoder:
            given = {"input_features": inputs["input_features"], "decoder_input_ids": ids}
        else:
            given = inputs | longer | {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if {"pixel_values", "pixel_values_videos", "mm_token_type_ids"} <= given.keys():
            given = self._with_frames_apart(given)
        seen: list[Tensor] = []

        def watch(_: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
            seen.append(keywords["position_ids"] if "position_ids" in keywords else arguments[1])

        rotary = getattr(self._model.get_decoder(), "rotary_emb", torch.nn.Identity())
        with rotary.register_forward_pre_hook(watch, with_kwargs=True):
            logits = self._model(**given, use_cache=False).logits[0]
        return logits, seen[0].reshape(-1, len(logits)).float() if seen else None

    def _with_frames_apart(self, given: dict[str, Any]) -> dict[str, Any]:
        """Where frames are spelled with the image's token, the model tells them from images only by embeddings."""
        ids, video = given["input_ids"], self._model.config.video_token_id
        if video in ids:
            return given
        positions, _ = self._model.model.get_rope_index(**given)
        embedded = self._model.get_input_embeddings()(ids.masked_fill(given["mm_token_type_ids"] == _VIDEO, video))
        return given | {"input_ids": None, "inputs_embeds": embedded, "position_ids": positions}


def _dequantised(checkpoint: Checkpoint, scheme: Block | Awq) -> dict[str, Tensor]:
    """transformers needs more packages to do this itself, and blocks that divide every matrix. The engine's own
    dequantisers are not used, since they are among what is checked."""
    files = [safetensors.safe_open(path, "pt", backend="pread") for path in checkpoint.weight_files()]
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
    weights = {name: file.get_tensor(name) for name, file in file_of.items()}
    if isinstance(scheme, Awq):
        for layer in [name.removesuffix("qweight") for name in weights if name.endswith(".qweight")]:
            codes, zeros = (_nibbles(weights.pop(layer + name)) for name in ("qweight", "qzeros"))
            groups = torch.arange(len(codes)) // scheme.group
            weights[layer + "weight"] = (
                (codes - zeros[groups]) * weights.pop(layer + "scales").float()[groups]
            ).T.contiguous()
    else:
        for name in [name.removesuffix(SCALES) for name in weights if name.endswith(SCALES)]:
            rows, columns = (
                torch.arange(size) // step for size, step in zip(weights[name].shape[-2:], scheme, strict=True)
            )
            weights[name] = weights[name].float() * weights.pop(name + SCALES).float()[..., rows[:, None], columns]
    return {name: weight.float() for name, weight in weights.items()}


def _nibbles(words: Tensor) -> Tensor:
    """AWQ keeps a word's even columns in its low half, and the odd ones in its high half."""
    return (words[..., None] >> torch.tensor([0, 16, 4, 20, 8, 24, 12, 28]) & 15).flatten(1)
