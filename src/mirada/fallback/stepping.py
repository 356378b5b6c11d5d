"""Drives transformers' model one token at a time, in the very steps that its `generate` would take."""

import contextlib
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

from mirada.fallback.processor import Tensors

Call = dict[str, Any]
"""The keywords with which the model calls its language model."""

PLAIN_GENERATION = {
    "do_sample": False,
    "num_beams": 1,
    "num_return_sequences": 1,
    "use_cache": True,
    "cache_implementation": None,
    "prefill_chunk_size": None,
    "stop_strings": None,
}
"""These undo whatever else a checkpoint's generation config asks for."""


class _Stop(BaseException):
    """It leaves transformers' code early, with what was wanted of it."""


def without_media(tensors: Tensors) -> Tensors:
    """Pixels and features are left out. Their sizes stay, since positions may depend on them."""
    return {name: value for name, value in tensors.items() if not _holds_media(value)}


def _holds_media(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_holds_media, value))
    return isinstance(value, Tensor) and value.ndim > 1 and (value.is_floating_point() or value.dtype == torch.uint8)


class TransformersModel:
    """transformers' model, with a way in between its encoders and its language model."""

    def __init__(self, module: Any, device: torch.device, dtype: torch.dtype) -> None:
        self.module = module
        self._device = device
        self._dtype = dtype
        self.path_of_language_model, self.language_model = _language_model_of(module)
        self._listening = _Listening()
        self.language_model.register_forward_pre_hook(self._listening.hear, with_kwargs=True)
        # Some modules keep a number between steps, such as an offset of positions, or a rotary's longest sequence.
        self._stateful = [
            one
            for path, one in module.named_modules()
            if not path or f"{self.path_of_language_model}.".startswith(f"{path}.") or hasattr(one, "rope_type")
        ]
        self.first_state = self.state()

    @contextlib.contextmanager
    def listening(self, listener: Callable[[Call], None]) -> Iterator[None]:
        """In this thread, `listener` sees each call of the language model first, and may change it."""
        self._listening.listener = listener
        try:
            yield
        finally:
            self._listening.listener = None

    def call_for(self, tensors: Tensors) -> Call:
        """Runs the encoders alone: it stops where the language model would be called."""

        def stop(call: Call) -> NoReturn:
            raise _Stop(call)

        try:
            with self.listening(stop):
                Continuation(self).prefill(tensors)
        except _Stop as stopped:
            call: Call = stopped.args[0]
            return call
        raise RuntimeError("the model did not call its language model")

    def on_device(self, tensors: Tensors) -> dict[str, Any]:
        return {name: self._moved(value) for name, value in tensors.items()}

    def state(self) -> list[tuple[dict[str, Any], dict[str, Any]]]:
        return [(_numbers_of(module), dict(module._buffers)) for module in self._stateful]

    def restore(self, state: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
        for module, (numbers, buffers) in zip(self._stateful, state, strict=True):
            for name in _numbers_of(module).keys() - numbers.keys():
                delattr(module, name)
            vars(module).update(numbers)
            module._buffers.update(buffers)

    def _moved(self, value: Any) -> Any:
        """A copy, since a module may change its input, and a prompt may have to be computed again."""
        if isinstance(value, list):
            return [self._moved(entry) for entry in value]
        if not isinstance(value, Tensor):
            return value
        dtype = self._dtype if value.is_floating_point() and value.ndim > 1 else value.dtype
        return value.to(self._device, dtype, copy=True)


class _Listening(threading.local):
    listener: Callable[[Call], None] | None = None

    def hear(self, module: nn.Module, args: Any, call: Call) -> tuple[Any, Call]:
        if self.listener:
            self.listener(call)
        return args, call


def _numbers_of(module: nn.Module) -> dict[str, Any]:
    own = vars(module).items()
    return {name: value for name, value in own if name[0] != "_" and isinstance(value, Tensor | int | float | None)}


def _language_model_of(model: Any) -> tuple[str, Any]:
    """The innermost model that holds the token embeddings and takes embeddings, with its path."""
    table = model.get_input_embeddings()
    found = "", model
    for path, module in model.named_modules():
        if isinstance(module, transformers.PreTrainedModel) and any(one is table for one in module.modules()):  # noqa: SIM102
            if "inputs_embeds" in inspect.signature(module.forward).parameters:
                found = path, module
    return found


class Continuation:
    """One sequence, with transformers' own cache. Several may take turns on one model."""

    def __init__(self, model: TransformersModel) -> None:
        self._model = model
        self._state = model.first_state
        self._generating: Any = None
        """The model whose `generate` does the work. Some hand that on to their language model."""
        self._token_ids = torch.empty(0)
        self._keywords: dict[str, Any] = {}

    def prefill(self, tensors: Tensors, all_logits: bool = False) -> Tensor:
        """[rows, vocabulary]: the logits after the prompt's last token, or with `all_logits` after each."""
        self._model.restore(self._state)
        try:
            inputs = self._model.on_device(tensors)
            self._model.module.generate(**inputs, **PLAIN_GENERATION, max_new_tokens=1, custom_generate=_take_over)
        except _Stop as stopped:
            self._generating, self._token_ids, self._keywords = stopped.args
        else:
            raise RuntimeError("the model does not generate one token after another")
        once = {"logits_to_keep": 0} if all_logits and "logits_to_keep" in self._keywords else {}
        logits = self._forward(is_first_iteration=True, **once)
        return logits if all_logits else logits[-1:]

    def step(self, token: int) -> Tensor:
        """[1, vocabulary]: the logits after one more token."""
        self._model.restore(self._state)
        self._token_ids = torch.cat([self._token_ids, self._token_ids.new_tensor([[token]])], dim=1)
        return self._forward(next_sequence_length=1)[-1:]

    def _forward(self, **changes: Any) -> Tensor:
        model = self._generating
        inputs = model.prepare_inputs_for_generation(self._token_ids, **self._keywords | changes)
        outputs = model(**inputs, return_dict=True)
        self._keywords = model._update_model_kwargs_for_generation(outputs, self._keywords, is_encoder_decoder=False)
        self._state = self._model.state()
        if len(outputs.logits) != 1:
            raise ValueError("it takes the prompt's items for as many prompts")
        logits: Tensor = outputs.logits[0].float()
        return logits


def _take_over(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **keywords: Any,
) -> NoReturn:
    """`generate` calls this in place of its own loop, once it has made the positions, the masks and the cache."""
    raise _Stop(model, input_ids, keywords)
