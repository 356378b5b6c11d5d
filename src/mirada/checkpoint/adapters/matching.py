"""Turns an adapter's tensors into updates of the model's modules. Each is applied, changes nothing, or is refused."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mirada.checkpoint.adapters.names import NameIndex, in_any_layer, parse_name
from mirada.checkpoint.adapters.peft_config import PeftConfig
from mirada.checkpoint.weights import Weights
from mirada.core.adapters import Adapter, AdapterHalf, AdapterTarget, ModuleUpdate, digest_of
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

_TABLES = ("embedding", "head")


@dataclass
class _SavedModule:
    """What an adapter has for one module."""

    name: str
    """As the adapter spells it."""
    pieces: dict[str, Tensor] = field(default_factory=dict)

    def take(self, piece: str, *shape: int) -> Tensor | None:
        tensor = self.pieces.pop(piece, None)
        if tensor is not None and tensor.shape != shape:
            sizes = f"is {list(tensor.shape)} where this model needs {list(shape)}"
            raise CheckpointError(f"a tensor of {show(self.name)} {sizes}; it was made for another model or vocabulary")
        return tensor

    def refusal(self, problem: str) -> CheckpointError:
        return CheckpointError(f"it changes {show(self.name)}{problem}")


class AdapterMatcher:
    def __init__(self, targets: Mapping[str, AdapterTarget], open_base: Callable[[], Weights], most_rank: int) -> None:
        """`open_base` gives the model's weights. Only DoRA and tensors that were saved whole need them."""
        self._targets = targets
        self._target_names = NameIndex(targets)
        self._open_base = functools.cache(open_base)
        self._most_rank = most_rank

    def match(self, config: PeftConfig, tensors: Mapping[str, Tensor]) -> Adapter:
        try:
            return self._match(config, tensors)
        finally:
            self._open_base.cache_clear()  # Some kinds of file take much memory while they are open.

    def _match(self, config: PeftConfig, tensors: Mapping[str, Tensor]) -> Adapter:
        saved: dict[str, _SavedModule] = {}
        for name, tensor in tensors.items():
            module, weight, piece = parse_name(name)
            own = saved.setdefault(self._target_names.find(weight) or weight, _SavedModule(module))
            if own.name != module or piece in own.pieces:
                raise own.refusal(" twice, under two names")
            own.pieces[piece] = tensor
        for name in sorted(saved.keys() - self._targets.keys()):
            self._check_unchanged(name, saved.pop(name))
        self._check_layers(config, saved)

        updates = {name: self._update(name, module, config) for name, module in self._with_tied(saved, config).items()}
        changes = {name: update for name, update in updates.items() if any(array is not None for array in update)}
        encoder = {name: update for name, update in changes.items() if self._targets[name].in_encoder}
        head = {name: update for name, update in changes.items() if self._targets[name].kind == "head"}
        body = {name: update for name, update in changes.items() if name not in encoder and name not in head}
        kv_key = digest_of(body)
        return Adapter(
            encoder=AdapterHalf(digest_of(encoder), encoder) if encoder else None,
            decoder=AdapterHalf(kv_key + digest_of(head), body | head) if body or head else None,
            kv_key=kv_key,
        )

    # ---- The adapter as a whole

    def _check_unchanged(self, name: str, module: _SavedModule) -> None:
        """For a module that takes no update. PEFT also saves tensors that training has never moved."""
        stored = self._stored_names.find(name)
        if stored is None:
            raise module.refusal(", which this model lacks or cannot adapt; it may be made for another model")
        pieces = module.pieces
        if "up" in pieces and not pieces["up"].any():
            pieces = {piece: tensor for piece, tensor in pieces.items() if piece not in ("down", "up")}
        stored_as = {"weight": stored, "shared_weight": stored, "bias": _bias_of(stored)}
        for piece, tensor in pieces.items():
            if piece not in stored_as or not self._is_stored(stored_as[piece], tensor):
                raise module.refusal(", and that kind of module cannot be adapted; merge the adapter into the model")

    def _check_layers(self, config: PeftConfig, saved: Mapping[str, _SavedModule]) -> None:
        """An adapter for a shallower model of the same width has nothing else to give it away."""
        expected = {
            in_any_layer(name)
            for name, module in saved.items()
            if "down" in module.pieces and config.targets_every_layer(module.name)
        }
        for name in self._targets:
            if name not in saved and in_any_layer(name) in expected:
                lacking = f"it has nothing for {name.removesuffix('.weight')}, though that is among its target_modules"
                raise CheckpointError(f"{lacking}; it may be made for another model")

    def _with_tied(self, saved: dict[str, _SavedModule], config: PeftConfig) -> dict[str, _SavedModule]:
        """Where the embedding is the head too, PEFT saves some changes to both under one name."""
        tables = [name for name, target in self._targets.items() if target.kind in _TABLES]
        if not any(self._targets[name].tied_to for name in tables):
            return saved
        shared = ("shared_weight", "token_rows", *(["weight"] if config.keeps_tying else []))
        for name, other in (tables, tables[::-1]):
            for piece in shared:
                if name in saved and piece in saved[name].pieces:
                    twin = saved.setdefault(other, _SavedModule(saved[name].name))
                    twin.pieces.setdefault(piece, saved[name].pieces[piece])
        return saved

    # ---- One module

    def _update(self, name: str, module: _SavedModule, config: PeftConfig) -> ModuleUpdate:
        target = self._targets[name]
        weight, bias = self._changed_tensors(name, module)
        fields: dict[str, Tensor | None] = {}
        if weight is not None or (bias is not None and target.kind == "norm"):
            if not (target.in_encoder or target.kind in _TABLES):
                raise module.refusal(" as a whole (modules_to_save), which is not supported in the decoder's layers")
            weight = self._base_weight(name) if weight is None else weight
            bias = self._base_bias(name) if bias is None else bias
            fields["weight"] = weight.T if target.kind == "transposed" else _flat(weight)
            fields["bias"] = bias
        if target.kind in _TABLES:
            fields |= self._token_rows(module, target, config)
        if target.kind in ("linear", *_TABLES):
            fields |= self._low_rank(name, module, config, weight, bias)
        if module.pieces:
            raise module.refusal(f" with a tensor of a kind that it does not take ({min(module.pieces)})")
        arrays = {key: tensor.contiguous().numpy() for key, tensor in fields.items() if tensor is not None}
        if not all(tensor.isfinite().all() for tensor in fields.values() if tensor is not None):
            raise module.refusal(" by values that are not finite")
        return ModuleUpdate(**arrays)

    def _changed_tensors(self, name: str, module: _SavedModule) -> tuple[Tensor | None, Tensor | None]:
        """The weight and the bias, where the adapter has them whole and they differ from the model's."""
        target = self._targets[name]
        shared = module.take("shared_weight", *target.shape)
        own = module.take("weight", *target.shape)
        weight = shared if own is None else own
        bias = module.take("bias", target.shape[0]) if target.has_bias else None
        return (
            None if weight is None or _equal(weight, self._base_weight(name)) else weight.float(),
            None if bias is None or _equal(bias, self._base_bias(name)) else bias.float(),
        )

    def _token_rows(self, module: _SavedModule, target: AdapterTarget, config: PeftConfig) -> dict[str, Tensor]:
        if "token_rows" not in module.pieces:
            return {}
        tokens = config.trained_tokens(module.name)
        if not all(0 <= token < target.shape[0] for token in tokens):
            raise module.refusal(" for tokens that this model's vocabulary lacks (trainable_token_indices)")
        rows = module.take("token_rows", len(tokens), target.shape[1])
        return {"tokens": torch.tensor(tokens), "token_rows": rows.float()} if tokens and rows is not None else {}

    def _low_rank(
        self, name: str, module: _SavedModule, config: PeftConfig, weight: Tensor | None, bias: Tensor | None
    ) -> dict[str, Tensor | None]:
        """`weight` and `bias` are the adapter's, if it has them. A bias without a weight becomes an offset."""
        target = self._targets[name]
        outputs = target.shape[1] if target.kind == "embedding" else target.shape[0]
        gains = torch.ones(outputs)
        offsets = torch.zeros(outputs)
        down, up = self._factors(module, target, config)
        if down is not None and up is not None:
            if (up_bias := module.take("up_bias", outputs)) is not None:
                offsets = up_bias.float() * config.scale(module.name)
            if config.uses_dora:
                base = _flat(self._base_weight(name) if weight is None else weight)
                gains = _dora_gains(module, (base.T if target.kind == "embedding" else base) + up @ down)
                up = up * gains[:, None]
        if target.has_bias and (bias is not None or config.uses_dora):
            # The product has added its bias by then, which the gains must not scale.
            added = self._base_bias(name) if weight is None else bias
            assert added is not None
            offsets += (added if bias is None else bias) - gains * added
        fields: dict[str, Tensor | None] = {}
        if down is not None and up is not None and down.any() and up.any():
            fields |= {"down": down, "up": up}
        if offsets.any() or (gains != 1).any():
            fields |= {"gains": gains, "offsets": offsets}
        return fields

    def _factors(
        self, module: _SavedModule, target: AdapterTarget, config: PeftConfig
    ) -> tuple[Tensor, Tensor] | tuple[None, None]:
        """[rank, inputs], and [outputs, rank] with the scale in it. An embedding's inputs are its tokens."""
        names = ("table_down", "table_up") if target.kind == "embedding" else ("down", "up")
        if not any(name in module.pieces for name in names):
            return None, None
        if not all(name in module.pieces for name in names):
            raise module.refusal(" with only one of lora_A and lora_B")
        rank = config.rank(module.name)
        if module.pieces[names[0]].shape[:1] != (rank,):
            raise module.refusal(f" with tensors of another rank than the {rank} in its config")
        if rank > self._most_rank:
            raise CheckpointError(f"its rank is {rank}, but max_lora_rank is {self._most_rank}")
        outputs, *inputs = target.shape[::-1] if target.kind == "embedding" else target.shape
        down = module.take(names[0], rank, *inputs)
        up = module.take(names[1], outputs, rank, *[1] * (len(inputs) - 1))  # That of a convolution is one too.
        assert down is not None and up is not None
        return _flat(down.float()), _flat(up.float()) * config.scale(module.name)

    # ---- The model's own tensors

    @functools.cached_property
    def _stored_names(self) -> NameIndex:
        return NameIndex(self._open_base().names)

    def _is_stored(self, name: str, tensor: Tensor) -> bool:
        base = self._open_base()
        return base.shape(name) == tensor.shape and _equal(tensor, base.read(name, tuple(tensor.shape)))

    def _base_weight(self, name: str) -> Tensor:
        target = self._targets[name]
        read = self._open_base().read if target.kind in ("norm", "transposed") else self._open_base().read_matrix
        weight = read(target.tied_to or name, target.shape)
        return (weight if isinstance(weight, Tensor) else weight.values).float()

    def _base_bias(self, name: str) -> Tensor | None:
        target = self._targets[name]
        return self._open_base().read(_bias_of(name), target.shape[:1]).float() if target.has_bias else None


def _dora_gains(module: _SavedModule, merged: Tensor) -> Tensor:
    """DoRA gives each row of the merged weight, [outputs, inputs], a length of its own."""
    magnitudes = module.pieces.pop("magnitudes", None)
    if magnitudes is None or math.prod(magnitudes.shape) != len(merged):
        raise module.refusal(" with use_dora, but has no lora_magnitude_vector that fits")
    lengths: Tensor = torch.linalg.vector_norm(merged, dim=1)
    return torch.where(lengths > 0, magnitudes.flatten().float() / lengths, 1.0)


def _equal(saved: Tensor, stored: Tensor | None) -> bool:
    """The trainer may have held the model in another type than the checkpoint has."""
    return stored is not None and torch.equal(saved, stored.to(saved.dtype))


def _flat(weight: Tensor) -> Tensor:
    """A convolution runs as a product of its flattened inputs."""
    return weight.flatten(1) if weight.ndim > 2 else weight


def _bias_of(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"
