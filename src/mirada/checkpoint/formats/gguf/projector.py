"""Chooses the mmproj that belongs to a model. A folder may hold those of other models too, each in several widths."""

import logging
from pathlib import Path
from typing import NamedTuple

from mirada.checkpoint.formats.gguf.conversion import Conversion
from mirada.checkpoint.formats.gguf.header import GgufFile
from mirada.checkpoint.formats.gguf.location import plain_name, projectors_beside
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

logger = logging.getLogger(__name__)


class ProjectorChoice(NamedTuple):
    file: GgufFile | None
    why_none: str | None = None
    """For a model that may have one."""


def projector_type(projector: GgufFile) -> str:
    """A file that also hears states a type for each sense."""
    return str(projector.metadata.get("clip.vision.projector_type") or projector.metadata.get("clip.projector_type"))


def choose_projector(conversion: Conversion) -> ProjectorChoice:
    model = conversion.model
    if conversion.image_token not in conversion.token_ids:
        return ProjectorChoice(None, conversion.why_no_projector)
    paths = projectors_beside(model.paths[0])
    if not paths:
        return ProjectorChoice(None, f"there is no mmproj*.gguf beside {model.name}")
    fitting = []
    problems = []
    for path in paths:
        try:
            fitting.append(_open_if_it_fits(path, conversion))
        except CheckpointError as problem:
            problems.append((path, str(problem)))
    if fitting:
        return ProjectorChoice(_by_name(fitting, model))
    own = [problem for path, problem in problems if plain_name(path.name) in ("", plain_name(model.name))]
    if own or conversion.needs_projector:
        raise CheckpointError(own[0] if own else problems[0][1])
    return ProjectorChoice(None, problems[0][1])


def _open_if_it_fits(path: Path, conversion: Conversion) -> GgufFile:
    projector = GgufFile(path)
    wrong = f"{projector.name} is not the mmproj of {conversion.model.name}"
    kind = projector_type(projector)
    if kind not in conversion.projector_types:
        raise CheckpointError(f"{wrong}: its type is {show(kind)}, not {' or '.join(conversion.projector_types)}")
    outputs = projector.metadata.count("clip.vision.projection_dim")
    width = conversion.sizes.count("embedding_length")
    if outputs != width:
        raise CheckpointError(f"{wrong}: it is for a model {outputs} wide, not {width}")
    if not conversion.fits(projector):
        raise CheckpointError(f"{wrong}: it is for another model of the same width")
    return projector


def _by_name(fitting: list[GgufFile], model: GgufFile) -> GgufFile:
    """Models of one shape, such as a fine-tune and its base, differ in nothing but their names."""
    for name_of in (_file_name, _stated_name):
        for projector in fitting:
            if name_of(projector) and name_of(projector) == name_of(model):
                return projector
    first = fitting[0]
    for other in fitting:
        if _file_name(other) != _file_name(first):
            problem = f"{first.name} and {other.name} both fit {model.name}, and neither has its name"
            raise CheckpointError(f"{problem}; rename the right one to mmproj-{model.name}")
    if _file_name(first) or (_stated_name(first) and _stated_name(model)):
        logger.warning("%s is taken for the mmproj of %s: it fits, but has another name.", first.name, model.name)
    return first


def _file_name(file: GgufFile) -> str:
    return plain_name(file.name)


def _stated_name(file: GgufFile) -> str:
    return plain_name(str(file.metadata.get("general.name", "")))
