"""The table of platforms, by name."""

from __future__ import annotations

import dataclasses
import importlib
from collections.abc import Callable, Iterable
from functools import cache

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.platforms.insertions import extended
from hlo_tools.platforms.platform import Platform, compile_nothing


def transforms(specs: Iterable[str] = ()) -> Platform:
    """The platform that stands for no hardware: it runs the given passes and compiles nothing."""
    return Platform("transforms", compile_nothing, tuple(specs))


def _imported(file: str, attribute: str = "PLATFORM") -> Callable[[], Platform]:
    return lambda: getattr(importlib.import_module(f"hlo_tools.platforms.{file}"), attribute)


# Each is made when it is first asked for, so that a command imports only the compiler that it uses.
_PLATFORMS: dict[str, Callable[[], Platform]] = {
    "cpu": _imported("cpu"),
    "cuda": _imported("cuda"),
    "cuda-sim": _imported("cuda", "SIMULATED"),
    "interpreter": _imported("interpreter"),
    "transforms": transforms,
    "xla": _imported("xla.platform"),
}
_SYNONYMS = {"host": "cpu", "gpu": "cuda", "cuda_sim": "cuda-sim", "xla:cpu": "xla"}
_BUILT_IN = frozenset([*_PLATFORMS, *_SYNONYMS])


def register(platform: Platform) -> None:
    _PLATFORMS[platform.name.lower()] = lambda: platform


def register_later(name: str, make: Callable[[], Platform]) -> None:
    """A platform from outside, which is made when it is first asked for."""
    key = name.lower()
    if key in _BUILT_IN or key.startswith("xla:"):
        raise HloError(f"the platform {name} is built in", hint="give yours another name")
    _PLATFORMS[key] = cache(make)


def find(name: str) -> Platform:
    """The platform of that name, in any letter case, with the passes that plug-ins have put into its pipeline."""
    platform = _as_registered(name)
    pipeline = extended(platform.name.lower(), platform.pipeline, _extensible_name)
    return platform if pipeline == platform.pipeline else dataclasses.replace(platform, pipeline=pipeline)


def is_built_in(platform: Platform) -> bool:
    """Whether its compiler is one that a new process has too. That of a plug-in or a test is only in this one."""
    name = _true_name(platform.name)
    return (name in _BUILT_IN or name.startswith("xla:")) and platform.compile is _as_registered(name).compile


def _true_name(name: str) -> str:
    return _SYNONYMS.get(name.lower(), name.lower())


def _extensible_name(name: str) -> str | None:
    """The true name of a platform that takes inserted passes. The interpreter is the reference, so it takes none."""
    name = _true_name(name)
    return name if name.partition(":")[0] in _PLATFORMS.keys() - {"interpreter", "transforms"} else None


def _as_registered(name: str) -> Platform:
    key = _true_name(name)
    if key in _PLATFORMS:
        return _PLATFORMS[key]()
    if key.startswith("xla:"):
        from hlo_tools.platforms.xla.platform import platform_for

        return platform_for(key.removeprefix("xla:"))
    hint = nearest_hint(key, _PLATFORMS) or f"the platforms are {', '.join(sorted(_PLATFORMS))}"
    raise HloError(f"unknown platform {name!r}", hint=hint)
