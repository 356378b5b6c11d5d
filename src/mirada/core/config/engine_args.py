"""vLLM's way to gather a model and its settings before an engine is made."""

import dataclasses
from typing import TYPE_CHECKING, Any

from mirada.core.checks import check_setting
from mirada.core.config.fields import field_names
from mirada.core.config.settings import Settings

_NAMES = ("model", *field_names(Settings), *(flag.name for flag in Settings.ignored_flags))

if TYPE_CHECKING:
    from types import SimpleNamespace as _Fields
else:  # It is a dataclass, since scripts read it with `asdict` as well as with `vars`.
    _Fields = dataclasses.make_dataclass("_Fields", [(name, Any, None) for name in _NAMES])


class EngineArgs(_Fields):
    """Has `model` and every setting as attributes. None stands for a default, and the engine checks the values."""

    def __init__(self, model: Any = None, **settings: Any) -> None:
        check_setting.names("setting", settings, _NAMES)
        super().__init__(model=model, **settings)
