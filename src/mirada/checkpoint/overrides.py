"""Lays a user's `hf_overrides` over a config.json."""

from collections.abc import Mapping
from typing import Any

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")
_NO_PART_OF_SCALING = ("rope_theta", "mrope_section", "mrope_interleaved")
_OUTER_KEYS = ("model_type", "architectures")
_THINKER = "thinker_config"  # A model that also speaks keeps the part that writes text in this section.


def overridden(config: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The decoder's keys reach it whether the file, or the override, is flat or has a text_config."""
    if isinstance(config.get(_THINKER), dict):
        outer_keys = (*_OUTER_KEYS, "quantization_config", _THINKER)
        outer = {key: changes[key] for key in outer_keys if key in changes}
        inner = {key: value for key, value in changes.items() if key not in outer_keys}
        return _merged({**config, _THINKER: overridden(config[_THINKER], inner)}, outer)
    text_changes = changes.get("text_config", {})
    if not isinstance(text_changes, dict):
        return _merged(config, changes)
    if isinstance(config.get("text_config"), dict):
        flat = {key: value for key, value in changes.items() if key not in _OUTER_KEYS and not _is_section(key)}
        return _merged(_merged(config, {"text_config": flat}), changes)
    if "hidden_size" in config:
        others = {key: value for key, value in changes.items() if key != "text_config"}
        return _merged(_merged(config, others), text_changes)
    return _merged(config, changes)


def _is_section(key: object) -> bool:
    return str(key).endswith("_config")


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """Sub-configs are changed key by key; any other value is replaced whole."""
    merged = dict(base)
    for key, value in changes.items():
        nested = _is_section(key) and isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merged(base[key], value) if nested else value
    for name in _ROPE_SECTIONS:
        merged.pop(name, None)
    return merged | _rope_sections(base, changes)


def _rope_sections(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A section in either spelling replaces both, but keeps what it omits and is no part of the scaling."""
    theta = {"rope_theta": changes["rope_theta"]} if changes.get("rope_theta") is not None else {}
    stored = {name: base[name] for name in _ROPE_SECTIONS if name in base}
    if not changes.keys() & _ROPE_SECTIONS:
        return {name: section | theta if isinstance(section, dict) else section for name, section in stored.items()}
    kept: dict[str, Any] = {}
    for section in reversed(stored.values()):
        if isinstance(section, dict):
            kept |= {key: section[key] for key in _NO_PART_OF_SCALING if key in section}
    kept |= theta
    given = {name: changes[name] for name in _ROPE_SECTIONS if changes.get(name) is not None}
    if not given:
        return {"rope_parameters": kept}
    return {name: kept | section if isinstance(section, dict) else section for name, section in given.items()}
