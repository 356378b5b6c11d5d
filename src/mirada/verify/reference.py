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
from mirada.checkpoint.formats.awq import Awq
from mirada.checkpoint.formats.base import Quantization
from mirada.checkpoint.formats.fp8 import SCALES, BlockFp8
from mirada.checkpoint.formats.gguf.checkpoint import GgufCheckpoint
from mirada.checkpoint.formats.gguf.weights import WidenedTensors
from mirada.checkpoint.quantization import quantization_config, quantization_of
from mirada.checkpoint.weight_files import weight_files
from mirada.core.errors import CheckpointError
from mirada.families.registry import architectures_of, native_family
from mirada.verify import makers
from mirada.verify.dequantising import UNDOERS

_PER_TOKEN = ("mm_token_type_ids", "moe_mm_token_type_ids", "token_type_ids")  # In each of these, 0 is text.
_VIDEO = 2


def reference_class(checkpoint: Checkpoint) -> Any:
    """Of a model that also speaks, it gives only the part that writes."""
    named = architectures_of(checkpoint)
    native = native_family(named)
    architecture = native.architecture if native else "".join(named[:1])
    for name in (architecture.replace("For", "ThinkerFor", 1), architecture):
        if hasattr(transformers, name):
            return getattr(transformers, name)
    raise CheckpointError(f"transformers {transformers.__version__} has no {architecture} to compare with")


class Reference:
    def __init__(self, checkpoint: Checkpoint) -> None:
        model_class = reference_class(checkpoint)
        values = copy.deepcopy(dict(checkpoint.config.values))
        values = model_class.config_class._decode_special_floats(values)  # Such as the infinity in a Mamba layer's.
        values = values.get("thinker_config", values)
        for section in (values, values.get("text_config") or {}):
            section.pop("quantization_config", None)
        if "text_config" in model_class.config_class.sub_configs and "text_config" not in values:
            # Some classes ignore the text's keys in a flat file.
            values["text_config"] = {key: values[key] for key in values.keys() - {"model_type", "vision_config"}}
            values = {key: value for key, value in values.items() if not key.startswith("rope_")}
        weight_files(checkpoint)
        quantization = quantization_of(checkpoint, None)
        weights = None
        if isinstance(checkpoint, GgufCheckpoint):
            weights = _from_gguf(checkpoint)
        elif quantization:
            weights = _dequantised(checkpoint, quantization)
        if makers.is_makers_asr(checkpoint):
            values = makers.converted_config(values)
            weights = makers.converted_weights(checkpoint, weights)
        self._model, loading = model_class.from_pretrained(
            None if weights else checkpoint.folder,
            config=model_class.config_class.from_dict(values),
            state_dict=weights,
            dtype=torch.float32,
            output_loading_info=True,
        )
        if missing := loading["missing_keys"]:
            raise CheckpointError(f"transformers finds no tensor {min(missing)}, and would make it up")
        self.gets_masks = self._model.config.model_type == "gemma4_unified"
        """Whether it is given its masks for a static cache, in place of those that its forward pass would make."""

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
        if self.gets_masks:
            given = self._with_masks_for_generating(given)
        seen: list[Tensor] = []

        def watch(_: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]) -> None:
            seen.append(keywords["position_ids"] if "position_ids" in keywords else arguments[1])

        rotary = getattr(self._model.get_decoder(), "rotary_emb", torch.nn.Identity())
        with rotary.register_forward_pre_hook(watch, with_kwargs=True):
            logits = self._model(**given, use_cache=False).logits[0]
        return logits, seen[0].reshape(-1, len(logits)).float() if seen else None

    def _with_masks_for_generating(self, given: dict[str, Any]) -> dict[str, Any]:
        """Gemma 4's 12B has two sets of masks. In those that it makes for a static cache, an image's tokens see each
        other only in sliding layers and within the window, as in the makers' code and in the other sizes. Left to
        itself, its forward pass lets them do so everywhere."""
        model = self._model
        embedded = model.get_input_embeddings()(given["input_ids"])
        types = given.get("mm_token_type_ids")
        masks = model.create_masks_for_generate(model.config, embedded, given["attention_mask"], None, None, types)
        return given | {"attention_mask": masks}

    def _with_frames_apart(self, given: dict[str, Any]) -> dict[str, Any]:
        """Where frames are spelled with the image's token, the model tells them from images only by embeddings."""
        ids = given["input_ids"]
        video = self._model.config.video_token_id
        if video in ids:
            return given
        positions, _ = self._model.model.get_rope_index(**given)
        embedded = self._model.get_input_embeddings()(ids.masked_fill(given["mm_token_type_ids"] == _VIDEO, video))
        return given | {"input_ids": None, "inputs_embeds": embedded, "position_ids": positions}


def _from_gguf(checkpoint: GgufCheckpoint) -> dict[str, Tensor]:
    """The gguf package widens the blocks, in place of the engine's code. Their names and order are the engine's."""
    file = WidenedTensors(checkpoint.sources())
    return _with_experts_stacked({name: file.read(name).float() for name in file.names()})


def _with_experts_stacked(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    for experts in [name.removesuffix("0.up_proj.weight") for name in weights if ".experts.0.up_proj." in name]:
        count = sum(name.startswith(experts) for name in weights) // 3
        gate, up, down = (
            torch.stack([weights.pop(f"{experts}{index}.{part}_proj.weight") for index in range(count)])
            for part in ("gate", "up", "down")
        )
        weights |= {f"{experts}gate_up_proj": torch.cat([gate, up], dim=1), f"{experts}down_proj": down}
    return weights


def _dequantised(checkpoint: Checkpoint, quantization: Quantization) -> dict[str, Tensor]:
    """transformers needs more packages to do this itself, and blocks that divide every matrix. The engine's own
    dequantisers are not used, since they are among what is checked."""
    files = [safetensors.safe_open(path, "pt", backend="pread") for path in weight_files(checkpoint)]
    file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118 (not a dict)
    weights = {name: file.get_tensor(name) for name, file in file_of.items()}
    if isinstance(quantization, Awq):
        for layer in [name.removesuffix("qweight") for name in weights if name.endswith(".qweight")]:
            codes, zeros = (_nibbles(weights.pop(layer + name)) for name in ("qweight", "qzeros"))
            groups = torch.arange(len(codes)) // quantization.group
            scales = weights.pop(layer + "scales").float()
            weights[layer + "weight"] = ((codes - zeros[groups]) * scales[groups]).T.contiguous()
    elif isinstance(quantization, BlockFp8):
        for name in [name.removesuffix(SCALES) for name in weights if name.endswith(SCALES)]:
            rows = torch.arange(weights[name].shape[-2]) // quantization.rows
            columns = torch.arange(weights[name].shape[-1]) // quantization.columns
            weights[name] = weights[name].float() * weights.pop(name + SCALES).float()[..., rows[:, None], columns]
    elif undo := UNDOERS.get(quantization.methods[0]):
        undo(weights, quantization_config(checkpoint).values)
        weights = _with_experts_stacked(weights)
    else:
        raise CheckpointError(f"there is no reference for {quantization.kind_of_checkpoint}")
    return {name: weight.float() for name, weight in weights.items()}


def _nibbles(words: Tensor) -> Tensor:
    """[rows, words] to [rows, 8 * words]. AWQ keeps even columns in a word's low half, and odd ones above."""
    return (words[..., None] >> torch.tensor([0, 16, 4, 20, 8, 24, 12, 28]) & 15).flatten(1)
