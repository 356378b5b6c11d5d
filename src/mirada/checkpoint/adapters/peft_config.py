"""PEFT's adapter_config.json: the scale of each module's update, and the refusal of all that is not applied."""

import math
import re
from collections.abc import Mapping
from typing import Any

from mirada.core.checks import is_int, show
from mirada.core.errors import CheckpointError

CONFIG_FILE = "adapter_config.json"
_DEFAULT = 8  # This is PEFT's default for both r and lora_alpha.

# These are read here, or the tensors show all that they did, or they matter only while training.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "modules_to_save", "bias"),
    *("lora_bias", "trainable_token_indices", "ensure_weight_tying", "fan_in_fan_out", "lora_dropout", "eva_config"),
    *("task_type", "base_model_name_or_path", "revision", "auto_mapping", "peft_version", "inference_mode"),
    *("megatron_core", "runtime_config", "qalora_group_size", "lora_dtype", "lorap_lr_ratio", "lorap_emb_lr"),
    # The next four matter only with their value of init_lora_weights, and stay in a file that PEFT has converted.
    *("loftq_config", "corda_config", "astra_config", "lora_ga_config"),
}
_INITS_THAT_KEEP_THE_BASE = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


class PeftConfig:
    def __init__(self, values: Mapping[str, Any]) -> None:
        _refuse_what_is_not_applied(values)
        self._values = values
        self.base_model = str(values.get("base_model_name_or_path") or "")
        self.uses_dora = bool(values.get("use_dora"))
        self.keeps_tying = bool(values.get("ensure_weight_tying"))

    @property
    def highest_rank(self) -> int:
        patterns = self._values.get("rank_pattern")
        ranks = [self._values.get("r", _DEFAULT), *(patterns.values() if isinstance(patterns, Mapping) else ())]
        return max((rank for rank in ranks if is_int(rank) and rank > 0), default=1)

    def rank(self, module: str) -> int:
        """`module` is named as in the adapter, as it is for the methods below."""
        rank = self._for_module("rank_pattern", "r", module)
        if not is_int(rank) or rank < 1:
            raise _bad("r", "a positive integer", rank)
        return int(rank)

    def scale(self, module: str) -> float:
        alpha = self._for_module("alpha_pattern", "lora_alpha", module)
        if not (is_int(alpha) or isinstance(alpha, float)) or not abs(alpha) < 1e9:
            raise _bad("lora_alpha", "a number", alpha)
        rank = self.rank(module)
        return float(alpha / (math.sqrt(rank) if self._values.get("use_rslora") else rank))

    def trained_tokens(self, module: str) -> list[int]:
        tokens = self._values.get("trainable_token_indices")
        if isinstance(tokens, Mapping):
            tokens = next((own for name, own in tokens.items() if module.endswith(name)), None)
        if not isinstance(tokens, list) or not all(map(is_int, tokens)):
            raise _bad("trainable_token_indices", f"a list of tokens for {show(module)}", tokens)
        return tokens

    def targets_every_layer(self, module: str) -> bool:
        """Whether the modules with this one's last name were all to be adapted. A pattern is not looked into."""
        targets = self._values.get("target_modules")
        is_limited = any(self._values.get(key) not in (None, []) for key in ("layers_to_transform", "exclude_modules"))
        return isinstance(targets, list) and module.rpartition(".")[2] in targets and not is_limited

    def _for_module(self, patterns_key: str, default_key: str, module: str) -> Any:
        """The first pattern counts that matches the end of the name, from a dot on."""
        patterns = self._values.get(patterns_key) or {}
        try:
            for pattern, value in patterns.items():
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
        except (re.error, AttributeError):
            raise _bad(patterns_key, "an object whose keys are regular expressions", patterns) from None
        return self._values.get(default_key, _DEFAULT)


def _refuse_what_is_not_applied(values: Mapping[str, Any]) -> None:
    """A key that is set and unknown is refused too, since PEFT keeps adding variants that change the arithmetic."""
    if values.get("peft_type") != "LORA":
        raise _bad("peft_type", "LORA", values.get("peft_type"))
    for key, value in values.items():
        if key not in _UNDERSTOOD and value:
            raise CheckpointError(f"{CONFIG_FILE} sets {show(key)}, which is not supported")
    init = values.get("init_lora_weights")
    if (init.lower() if isinstance(init, str) else init) not in _INITS_THAT_KEEP_THE_BASE:
        problem = f"init_lora_weights is {show(init)}, so it was trained on changed base weights"
        raise CheckpointError(f"{problem}; merge it, or save it with PEFT's path_initial_model_for_weight_conversion")


def _bad(key: str, wanted: str, value: object) -> CheckpointError:
    return CheckpointError(f"{CONFIG_FILE}: {key} must be {wanted}, not {show(value)}")
