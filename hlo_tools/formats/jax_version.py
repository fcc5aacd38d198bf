"""Whether the installed jax is one that we work with. Finding out does not import it."""

from __future__ import annotations

import importlib.util
import re
from functools import cache

from hlo_tools.errors import HloError

OLDEST_JAX = "0.10.2"  # as in the xla extra

_PACKAGES = ("jaxlib", "jax")


def require_jax(user: str, alternative: str = "") -> None:
    """Raise an error that says what `user` needs, unless jax and jaxlib are installed and new enough."""
    otherwise = f", or {alternative}" if alternative else ""
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise HloError(f"{user} needs the xla extra", hint=f"pip install 'hlo_tools[xla]'{otherwise}")
    for package in _PACKAGES:
        if (version := _installed_version(package)) and _release(version) < _release(OLDEST_JAX):
            raise HloError(
                f"{user} needs {package} {OLDEST_JAX} or later, but {version} is installed",
                hint=f"pip install --upgrade 'hlo_tools[xla]'{otherwise}",
            )


def has_jaxlib(oldest: str) -> bool:
    """Whether that release or a later one is installed."""
    version = _installed_version("jaxlib")
    return version is not None and _release(version) >= _release(oldest)


@cache
def _installed_version(package: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:  # a source tree on the path
        return None


def _release(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:3]]
