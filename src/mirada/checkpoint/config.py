"""Typed reading of a checkpoint's JSON files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mirada.core.checks import Checks, is_int
from mirada.core.errors import CheckpointError

check = Checks(CheckpointError)


@dataclass(frozen=True)
class Config:
    """A JSON object. A key that is absent or null takes the default; with no default that is an error."""

    values: Mapping[str, Any]
    path: str
    """For messages: the file, then the keys that lead here."""

    def __contains__(self, key: str) -> bool:
        return self.values.get(key) is not None

    def get(self, key: str, default: Any = None) -> Any:
        return self.values[key] if key in self else default

    def section(self, key: str) -> "Config":
        value = self.get(key, {})
        check.that(isinstance(value, dict), self.path + key, "an object", value)
        return Config(value, f"{self.path}{key}.")

    def over(self, defaults: Mapping[str, Any]) -> "Config":
        """With these values wherever the file has none."""
        present = {key: value for key, value in self.values.items() if key in self}
        return Config({**defaults, **present}, self.path)

    def replace(self, changes: Mapping[str, Any]) -> "Config":
        """With these values, whatever the file says."""
        return Config({**self.values, **changes}, self.path)

    def count(self, key: str, default: int | None = None) -> int:
        value = self.get(key, default)
        check.integer(self.path + key, value, 1, 2**31)
        return int(value)

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        check.number(self.path + key, value)
        return float(value)

    def positive(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        check.positive(self.path + key, value)
        return float(value)

    def flag(self, key: str, default: bool | None = None) -> bool:
        value = self.get(key, default)
        check.flag(self.path + key, value)
        return bool(value)

    def choice(self, key: str, meanings: Mapping[str, Any], default: str | None = None) -> Any:
        value = self.get(key, default)
        check.choice(self.path + key, value, meanings)
        return meanings[value]

    def integers(self, key: str, default: list[int] | None = None) -> tuple[int, ...]:
        """One integer stands for a list of one."""
        value = self.get(key, default)
        items = value if isinstance(value, list) else [value]
        check.that(all(is_int(item) for item in items), self.path + key, "a list of integers", value)
        return tuple(items)

    def per_channel(self, key: str, default: list[float]) -> tuple[float, ...]:
        """A number for each of red, green and blue; one number stands for all three."""
        value = self.get(key, default)
        items = value if isinstance(value, list) else [value] * 3
        check.that(len(items) == 3, self.path + key, "three numbers", value)
        for item in items:
            check.number(self.path + key, item)
        return tuple(items)

    def require(self, holds: bool, key: str, wanted: str) -> None:
        check.that(holds, self.path + key, wanted, self.get(key))
