"""The supported families. Their code is named by string, so that only the one in use is imported."""

import pkgutil
from dataclasses import dataclass
from typing import Any

from mirada.checkpoint.files import Checkpoint
from mirada.core.checks import show
from mirada.core.errors import CheckpointError
from mirada.families.base import Layout


@dataclass(frozen=True)
class Family:
    architecture: str
    """As in the `architectures` of config.json."""
    layout: str
    """`module:Class` of a `Layout`, made from the checkpoint."""
    model: str
    """`module:Class` of a `Model`, made from a `Loader` and that layout."""

    def load_layout(self, checkpoint: Checkpoint) -> Layout:
        layout: Layout = pkgutil.resolve_name(self.layout)(checkpoint)
        return layout

    def model_class(self) -> Any:
        return pkgutil.resolve_name(self.model)


def _built_in(architecture: str, package: str, name: str) -> Family:
    package = f"mirada.families.{package}"
    return Family(architecture, f"{package}.layout:{name}Layout", f"{package}.model:{name}")


BUILT_IN = (
    _built_in("LlamaForCausalLM", "llama", "Llama"),
    _built_in("Idefics3ForConditionalGeneration", "smolvlm", "SmolVlm"),
)


def families() -> dict[str, Family]:
    return {family.architecture: family for family in BUILT_IN}


def family_of(checkpoint: Checkpoint) -> Family:
    known = families()
    supported = "supported: " + ", ".join(sorted(known))
    if not checkpoint.config.values:
        raise CheckpointError(f"{checkpoint.name} has no config.json; {supported}")
    named = checkpoint.config.get("architectures")
    for architecture in named if isinstance(named, list) else []:
        if isinstance(architecture, str) and architecture in known:
            return known[architecture]
    raise CheckpointError(f"{checkpoint.name} has the unsupported architecture {show(named)}; {supported}")
