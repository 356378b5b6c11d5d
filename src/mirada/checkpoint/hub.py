"""Brings a model's files from the hub, or from its local cache when the hub cannot be reached."""

import fnmatch
import json
import os
import sys
from pathlib import Path
from typing import Any

from mirada.core.checks import show
from mirada.core.errors import CheckpointError


def cached(name: str, revision: str | None, patterns: list[str]) -> Path | None:
    """The same folder without asking the hub, if the cache is known to have all of it.

    It reads the client's cache itself, since importing the client takes as long as the rest of a plan.
    """
    home = os.environ.get("HF_HOME") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    repository = Path(os.environ.get("HF_HUB_CACHE") or Path(home, "hub"), "models--" + name.replace("/", "--"))
    try:
        repository, revision = repository.expanduser(), revision or "main"
        reference = repository / "refs" / revision
        commit = reference.read_text().strip() if reference.is_file() else revision
        listed = json.loads((repository / "trees" / f"{commit}.json").read_bytes())["files"]
        wanted = [file for pattern in patterns for file in fnmatch.filter(listed, pattern) if "/" not in file]
        folder = repository / "snapshots" / commit
        return folder if wanted and all((folder / file).is_file() for file in wanted) else None
    except (OSError, ValueError, LookupError, TypeError, RuntimeError):
        return None


def download(name: str, revision: str | None, patterns: list[str], progress: bool = False) -> Path:
    """The snapshot folder, with the files at its top level that match `patterns`."""
    import huggingface_hub as hub  # slow to import, and not needed for a local folder
    from huggingface_hub import errors
    from huggingface_hub.utils.tqdm import tqdm

    class Bar(tqdm):
        """The client's own switch is for the whole process."""

        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | ({} if progress else {"disable": True}))  # type: ignore[no-untyped-call]

    missing = f"model {show(name)} is not a folder here"
    if progress:
        print(f"Downloading the weights of {name}", file=sys.stderr)
    try:
        return Path(
            hub.snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*", tqdm_class=Bar
            )
        )
    except errors.HFValidationError:
        raise CheckpointError(f"{missing}, nor a hub name such as HuggingFaceTB/SmolVLM-256M-Instruct") from None
    except errors.GatedRepoError:
        raise CheckpointError(f"model {show(name)} is gated: ask for access on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        raise CheckpointError(f"model {show(name)} has no revision {show(revision)}") from None
    except errors.RepositoryNotFoundError:
        raise CheckpointError(f"{missing}, and the hub does not know it (a private one needs HF_TOKEN)") from None
    except Exception as error:  # the hub client lets its HTTP library's errors through
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise CheckpointError(f"{missing} or whole in the cache, and the download failed: {cause}") from error
