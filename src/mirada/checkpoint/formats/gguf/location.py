"""Finds the GGUF file that a model's name stands for, and downloads it with its mmproj if it is on the hub."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from mirada.checkpoint import hub
from mirada.checkpoint.files import local_folder
from mirada.checkpoint.formats.gguf.header import SPLIT_ENDING
from mirada.core.checks import show
from mirada.core.errors import CheckpointError

_TYPE = r"(?:UD-)?(?:I?Q\d\w*|TQ\d\w*|B?F(?:16|32)|[A-Z]{2}FP4\w*)"
_NAME_AND_TYPE = re.compile(rf"(.+):({_TYPE})", re.IGNORECASE)
_TYPE_IN_FILE_NAME = re.compile(rf"(?<![a-z0-9]){_TYPE}(?![a-z0-9])", re.IGNORECASE)
# Sixteen bits lose nothing that matters, and read faster than F32.
_PROJECTOR_WIDTHS = ("BF16", "F16", "F32")
# Repositories also hold draft heads and calibration data, which are no models.
_OTHER_FILES = ("mtp-", "imatrix")


def locate(name: str, revision: str | None, offline: bool) -> Path | None:
    """None if the name is not that of a GGUF model."""
    folder = local_folder(name)
    if folder:
        return None if os.path.lexists(folder / "config.json") else _in_folder(folder, name, None)
    with contextlib.suppress(OSError, RuntimeError):
        path = Path(name).expanduser()
        if path.is_file():
            return path if path.suffix.lower() == ".gguf" or _begins_as_gguf(path) else None
    if name.lower().endswith(".gguf"):
        raise CheckpointError(f"model {show(name)} is not a file here; name one on the hub as REPOSITORY:Q4_K_M")
    match = _NAME_AND_TYPE.fullmatch(name)
    if not match:
        return None
    place, kind = match.groups()
    folder = local_folder(place)
    if folder is None:
        return _on_the_hub(place, kind, revision, offline)
    found = _in_folder(folder, place, kind)
    if found is None:
        raise CheckpointError(f"{place} has no GGUF model")
    return found


def projectors_beside(path: Path) -> list[Path]:
    """The preferred widths come first. A model whose parts have a folder to themselves has its mmproj above that."""
    folders = [path.parent]
    if type_in(path.parent.name) == path.parent.name.upper():
        folders.append(path.parent.parent)
    files = [file for folder in folders for file in _gguf_files(folder) if is_projector(file.name)]
    return sorted(files, key=lambda file: (_rank_of_width(file.name), file))


def is_projector(file: str) -> bool:
    return "mmproj" in PurePosixPath(file).name.lower()


def type_in(file: str) -> str | None:
    """The type that a file's name states, such as Q4_K_M."""
    found = _TYPE_IN_FILE_NAME.findall(PurePosixPath(file).name)
    return found[-1].upper() if found else None


def plain_name(name: str) -> str:
    """The letters and digits of a file's or a model's name, without the words that tell its form."""
    name = _TYPE_IN_FILE_NAME.sub("", SPLIT_ENDING.sub("", name)).lower()
    return re.sub(r"mmproj|gguf|model|[^a-z0-9]", "", name)


def hint_for_repository(name: str, revision: str | None) -> None:
    """For a name on the hub that has no config.json: raises if it has GGUF models, and says how to name one."""
    models = _models_among(hub.listing(name, revision, offline=False))
    if models:
        raise _unnamed(name, models)


def _begins_as_gguf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


def _gguf_files(folder: Path) -> list[Path]:
    try:
        return [file for file in folder.iterdir() if file.suffix.lower() == ".gguf" and not file.name.startswith(".")]
    except OSError:
        return []


def _rank_of_width(file: str) -> int:
    kind = type_in(file)
    return _PROJECTOR_WIDTHS.index(kind) if kind in _PROJECTOR_WIDTHS else len(_PROJECTOR_WIDTHS)


def _in_folder(folder: Path, name: str, kind: str | None) -> Path | None:
    files = [*_gguf_files(folder), *(_gguf_files(folder / kind) if kind else [])]
    models = _models_among([file.relative_to(folder).as_posix() for file in files])
    return folder / _choose(name, models, kind) if models else None


def _on_the_hub(repository: str, kind: str, revision: str | None, offline: bool) -> Path:
    if offline:
        with contextlib.suppress(CheckpointError):
            return _download(repository, kind, revision, offline=True)
    return _download(repository, kind, revision, offline=False)


def _download(repository: str, kind: str, revision: str | None, offline: bool) -> Path:
    files = hub.listing(repository, revision, offline)
    models = _models_among(files)
    if not models:
        raise CheckpointError(f"{repository} has no GGUF model")
    first = _choose(repository, models, kind)
    stem = SPLIT_ENDING.sub("", first)
    wanted = [file for file in files if SPLIT_ENDING.sub("", file) == stem]
    projectors = [file for file in files if file.lower().endswith(".gguf") and is_projector(file)]
    if projectors:
        own_name = plain_name(PurePosixPath(first).name)

        def preference(file: str) -> tuple[int, int, str]:
            shared = os.path.commonprefix([own_name, plain_name(PurePosixPath(file).name)])  # noqa: RUF071 (no paths)
            return -len(shared), _rank_of_width(file), file

        wanted.append(min(projectors, key=preference))
    return hub.download(repository, revision, wanted, offline) / first


def _models_among(files: Sequence[str]) -> list[str]:
    """Of a split model, only the first part."""
    models = []
    for file in sorted(files):
        name = PurePosixPath(file).name.lower()
        part = SPLIT_ENDING.search(name)
        is_model = name.endswith(".gguf") and not is_projector(name) and not name.startswith(_OTHER_FILES)
        if is_model and not (part and int(part[1]) > 1):
            models.append(file)
    return models


def _choose(name: str, models: list[str], kind: str | None) -> str:
    if kind is None:
        if len(models) > 1:
            raise _unnamed(name, models)
        return models[0]
    kind = kind.upper()
    chosen = [file for file in models if type_in(file) == kind]
    chosen = chosen or [file for file in models if type_in(file) == f"UD-{kind}"]
    if not chosen:
        raise CheckpointError(f"{name} has no {kind}, only {', '.join(_types_of(models))}")
    # Some makers publish a model both whole and split.
    if len({PurePosixPath(SPLIT_ENDING.sub(".gguf", file)).name for file in chosen}) > 1:
        raise CheckpointError(f"{name} has several models in {kind}; give the path of one of {show(chosen)}")
    return min(chosen, key=len)


def _types_of(models: list[str]) -> list[str]:
    return sorted({type_in(file) or show(file) for file in models})


def _unnamed(name: str, models: list[str]) -> CheckpointError:
    return CheckpointError(f"{name} has GGUF files; name one as {name}:TYPE, of {', '.join(_types_of(models))}")
