"""Brings a model's files from the hub, or from its local cache when the hub cannot be reached."""

import contextlib
import errno
import fnmatch
import glob
import json
import os
import sys
import time
from pathlib import Path
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import CheckpointError

# The Xet client gives no error number, only these words.
_NO_ROOM = tuple(os.strerror(number) for number in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
_STARTED = time.time()


def cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """The snapshot folder, without asking the hub, if the cache is known to have all that matches `patterns`.

    It reads the client's cache itself, since importing the client takes as long as the rest of a plan.
    """
    with contextlib.suppress(OSError, ValueError):
        folder = _snapshot(name, revision)
        wanted = _matches(folder, patterns)
        return folder if wanted and all((folder / file).is_file() for file in wanted) else None
    return None


def newest(name: str, revision: str | None, patterns: list[str]) -> Path:
    """The snapshot folder, with the files at its top level that match `patterns`."""
    _remove_partial_files(name)
    folder = cached(name, revision, patterns)
    if folder and folder.name == revision:
        return folder
    commit, silent = _ask(name, revision)
    if folder and folder.name == commit:
        return folder
    return _download(name, revision, patterns, silent)


def complete(name: str, folder: Path, files: list[str], progress: bool) -> None:
    """Adds to a snapshot those of the files that the hub has."""
    sizes = _matches(folder, files)
    on_the_hub = files if sizes is None else list(sizes)
    lacking = [file for file in on_the_hub if not (folder / file).exists()]
    if not lacking:
        return
    if progress:
        size = f" ({sum(sizes[file] for file in lacking) / 1e9:.2f} GB)" if sizes else ""
        print(f"Downloading the weights of {name}{size}", file=sys.stderr)
    commit = folder.name
    _, silent = _ask(name, commit)
    _download(name, commit, lacking, silent, bar=progress and sys.stderr.isatty())


def listing(name: str, revision: str | None, offline: bool) -> list[str]:
    """All the files of a repository. With `offline`, or without the hub, only those that are in the cache."""
    try:
        folder = _snapshot(name, revision)
        in_cache = [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]
    except (OSError, ValueError):
        in_cache = []
    if offline:
        return in_cache
    info, silent = _info(name, revision)
    if info is None and not in_cache:
        _download(name, revision, ["config.json"], silent)  # This raises the error that names the cause.
    return in_cache if info is None else [file.rfilename for file in info.siblings or ()]


def download(name: str, revision: str | None, files: list[str], offline: bool) -> Path:
    """The snapshot folder, with these files of the repository, which may lie in folders."""
    commit, silent = (None, True) if offline else _ask(name, revision)
    folder = _snapshot(name, revision)
    if commit in (None, folder.name) and all((folder / file).is_file() for file in files):
        return folder
    _remove_partial_files(name)
    print(f"Downloading {', '.join(files)} of {name}", file=sys.stderr)
    return _download(name, revision, list(map(glob.escape, files)), silent, bar=sys.stderr.isatty(), nested=True)


def remedy(path: Path) -> str:
    """To follow a message about a damaged file. The client never looks again at one that is in its cache."""
    in_cache = path.parent.parent.name == "snapshots" and path.parents[2].name.startswith("models--")
    return f"; delete {path.resolve()}, and it is downloaded again" if in_cache else ""


def _remove_partial_files(name: str) -> None:
    """The client gives each attempt a file of its own, which it never finds again if its process was ended.

    A download that is under way holds a lock. On a shared disk whose locks do not work, it has written lately.
    """
    repository = _repository(name)
    for partial in repository.glob("blobs/*.*.incomplete"):
        from huggingface_hub.utils import WeakFileLock  # type: ignore[attr-defined]

        lock = repository.parent / ".locks" / repository.name / f"{partial.name.partition('.')[0]}.lock"
        with contextlib.suppress(OSError), WeakFileLock(lock, timeout=0.1):  # A timeout is an OSError too.
            if partial.stat().st_mtime < _STARTED:
                partial.unlink()


def _repository(name: str) -> Path:
    return _cache_folder() / ("models--" + name.replace("/", "--"))


def _snapshot(name: str, revision: str | None) -> Path:
    """Where the cache has that revision, if it does."""
    repository = _repository(name)
    revision = revision or "main"
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _cache_folder() -> Path:
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    folder = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE") or Path(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(folder))).resolve()  # noqa: PTH111


def _matches(folder: Path, patterns: list[str]) -> dict[str, int] | None:
    """With their sizes, from the client's list of a snapshot's files. None if it has made none."""
    try:
        listed = json.loads((folder.parents[1] / "trees" / f"{folder.name}.json").read_bytes())["files"]
        at_the_top = [file for file in listed if "/" not in file]
        files = (file for pattern in patterns for file in fnmatch.filter(at_the_top, pattern))
        return {file: int(listed[file]["size"]) for file in files}
    except (OSError, ValueError, LookupError, TypeError):
        return None


def _ask(name: str, revision: str | None) -> tuple[str | None, bool]:
    """The revision's commit, and whether the hub is silent. `snapshot_download` would wait for ever for its answer."""
    info, silent = _info(name, revision)
    return info and info.sha, silent


def _info(name: str, revision: str | None) -> tuple[Any, bool]:
    # The client is slow to import, and a local folder does not need it.
    from huggingface_hub import constants, model_info

    try:
        return model_info(name, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT), False
    except Exception as error:  # The client's HTTP library differs between its versions.
        return None, "Timeout" in type(error).__name__


def _download(
    name: str, revision: str | None, patterns: list[str], silent: bool, bar: bool = False, nested: bool = False
) -> Path:
    """If the hub is `silent`, only the cache is tried. Files in folders match only if `nested`."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """The client's own switch is for the whole process."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            if not bar:
                options["disable"] = True
            super().__init__(*arguments, **options)  # type: ignore[no-untyped-call]

    missing = f"model {show(name)} is not a folder here"
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=None if nested else "*/*",
            local_files_only=silent,
            tqdm_class=Bar,
        )
    except errors.HFValidationError:
        raise CheckpointError(f"{missing}, nor a hub name such as HuggingFaceTB/SmolVLM-256M-Instruct") from None
    except errors.GatedRepoError:
        raise CheckpointError(f"model {show(name)} is gated: ask for access on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"model {show(name)} has no revision {show(revision)}") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{missing}, and the hub does not know it (a private one needs HF_TOKEN)") from None
    except Exception as error:  # The client lets its HTTP library's errors through.
        cause = "the hub does not answer" if silent else str(error.__cause__ or error).strip().partition("\n")[0]
        if any(words in cause for words in _NO_ROOM) or getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
            problem = f"model {show(name)} cannot be saved in {_cache_folder()}: {cause}"
            raise CheckpointError(f"{problem}; make room there, or set HF_HOME to another folder") from error
        raise CheckpointError(f"{missing} or whole in the cache, and the download failed: {cause}") from error
    return Path(folder)
