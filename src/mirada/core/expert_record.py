"""How many tokens chose each expert, as it is dumped and saved."""

import json
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mirada.core.checks import check_setting as check
from mirada.core.checks import show
from mirada.core.errors import SettingError

FORMAT = "mirada.expert_record"
VERSION = 1
MOST_BYTES = 16 << 20
MOST_EXPERTS = 4096
_MOST_LAYERS = 1024
_MOST_POOLS = 4
_MOST_TOKENS = 2**63 - 1


@dataclass(frozen=True)
class ExpertRecord:
    model: str
    loads: dict[tuple[int, int], list[int]]
    """By decoder layer and pool: the tokens of each expert, in the checkpoint's order."""

    def to_json(self) -> dict[str, Any]:
        pools = [{"layer": layer, "pool": pool, "tokens": load} for (layer, pool), load in sorted(self.loads.items())]
        return {"format": FORMAT, "version": VERSION, "model": self.model, "pools": pools}

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            return cls._from_json(_parsed(path))
        except SettingError as error:
            raise SettingError(f"cannot read the expert record {show(os.fspath(path))}: {error}") from None

    def check_fits(self, pools: Iterable[tuple[int, int]], experts: int) -> None:
        """`pools` are those of the whole model. Its name may differ, since a record also suits a quantised copy."""
        own = set(pools)
        misfit = f"the expert record of {show(self.model)} does not fit this model"
        for layer, pool in sorted(own ^ self.loads.keys()):
            owner = "the model" if (layer, pool) in own else "the record"
            place = f"layer {layer}, pool {pool}" if pool else f"layer {layer}"
            raise SettingError(f"{misfit}: only {owner} has experts in {place}")
        for load in self.loads.values():
            if len(load) != experts:
                raise SettingError(f"{misfit}: it has {len(load)} experts in a layer, and the model has {experts}")

    @classmethod
    def _from_json(cls, root: Any) -> Self:
        if not isinstance(root, dict) or root.get("format") != FORMAT:
            raise SettingError("it is not a reply of /dump_expert_distribution_record")
        version = root.get("version")
        model = root.get("model")
        pools = root.get("pools")
        check.integer("version", version, 1)
        if version != VERSION:
            raise SettingError(f"it has version {show(version)} and this release reads {VERSION}; upgrade Mirada")
        check.string("model", model)
        check.that(isinstance(pools, list) and pools, "pools", "a list that is not empty", pools)
        loads: dict[tuple[int, int], list[int]] = {}
        for index, entry in enumerate(root["pools"]):
            pool, load = _pool(f"pools[{index}]", entry)
            if pool in loads:
                raise SettingError(f"layer {pool[0]}, pool {pool[1]} is there twice")
            loads[pool] = load
            experts = len(root["pools"][0]["tokens"])
            check.that(len(load) == experts, f"the length of pools[{index}].tokens", str(experts), len(load))
        return cls(root["model"], loads)


def _parsed(path: str | os.PathLike[str]) -> Any:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except (OSError, ValueError, RuntimeError) as error:
        raise SettingError(getattr(error, "strerror", None) or "that is not a path") from None
    if len(data) > MOST_BYTES:
        raise SettingError(f"it is larger than {MOST_BYTES >> 20} MiB")
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        raise SettingError(f"it is not JSON, or is cut short (line {error.lineno}, column {error.colno})") from None
    except (ValueError, RecursionError):
        raise SettingError("it is not JSON of a record's shape") from None


def _pool(name: str, entry: Any) -> tuple[tuple[int, int], list[int]]:
    check.that(isinstance(entry, dict), name, "an object", entry)
    check.integer(f"{name}.layer", entry.get("layer"), 0, _MOST_LAYERS - 1)
    check.integer(f"{name}.pool", entry.get("pool"), 0, _MOST_POOLS - 1)
    load = entry.get("tokens")
    listed = isinstance(load, list) and 0 < len(load) <= MOST_EXPERTS
    check.that(listed, f"{name}.tokens", f"a list of 1 to {MOST_EXPERTS} counts", load)
    for count in load:
        check.integer(f"each of {name}.tokens", count, 0, _MOST_TOKENS)
    return (entry["layer"], entry["pool"]), load
