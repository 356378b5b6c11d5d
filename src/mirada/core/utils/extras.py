"""The optional dependencies: whether they are there, and the command that installs them."""

import importlib.util
import shlex

from mirada.core.errors import MiradaError

_MODULES = {
    "documents": ("docling_core", "latex2mathml"),
    "flashinfer": ("flashinfer",),
    "heif": ("pillow_heif",),
    "ray": ("ray", "psutil"),
    "server": ("starlette", "uvicorn", "pydantic", "prometheus_client", "python_multipart", "websockets"),
    "transformers": ("transformers", "torchvision"),
    "verify": ("transformers", "torchvision"),
}


def require_extra(extra: str, user: str, error: type[MiradaError] = MiradaError) -> None:
    """`user` is what needs it, such as "the server"."""
    if not all(map(importlib.util.find_spec, _MODULES[extra])):
        raise error(missing_extra(extra, user))


def missing_extra(extra: str, user: str) -> str:
    """The command names the extra's packages, so it works without a clone, and asks no index for Mirada itself."""
    from importlib import metadata

    try:
        requirements = metadata.requires("mirada") or []
    except metadata.PackageNotFoundError:  # It is run from a clone, without installing.
        requirements = []
    packages = []
    for requirement in requirements:
        package, _, marker = requirement.partition(";")
        if marker.split() == ["extra", "==", f'"{extra}"']:
            packages.append(package.strip())
    return f"{user} needs the {extra} extra: pip install {shlex.join(packages or [f'.[{extra}]'])}"
