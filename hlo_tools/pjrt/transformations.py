"""The passes that users register with `jax.extend.xla`. jaxlib hands those only to XLA, so we watch its calls.

This file is imported with jax itself, since a pass may be registered before any backend starts. So it imports little.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple


class Transformation(NamedTuple):
    stage: int
    name: str
    function: Callable[..., bytes | None]
    takes_config: bool

    def __call__(self, module: bytes) -> bytes | None:
        """From one HloModuleProto to another, or to None if nothing changes. JAX lets a plugin give no config."""
        return self.function(module, b"") if self.takes_config else self.function(module)


_registered: list[Transformation] = []


def registered() -> list[Transformation]:
    """In the order in which they run."""
    return sorted(_registered, key=lambda transformation: transformation.stage)


def watch_cpu(xla: Any) -> None:
    """Take what is registered for `cpu` from now on. `xla` is jaxlib's `_xla`, which still gets each registration."""
    register, clear = xla.register_xla_transform, xla.clear_xla_transform
    if register.__module__ == __name__:
        return

    def register_too(name: str, stage: int, function: Callable[..., Any], **named: bool) -> None:
        register(name, stage, function, **named)
        _add(name, stage, function, **named)

    def clear_too(name: str, stage: int) -> bool:
        return _remove(name, stage) | bool(clear(name, stage))

    xla.register_xla_transform, xla.clear_xla_transform = register_too, clear_too


def watch_plugin(xla: Any, is_ours: Callable[[object], bool]) -> None:
    """Take what is registered for `hlo`, for which jaxlib would need an extension of the C API."""
    register, clear = xla.register_xla_transform_c_api, xla.clear_xla_transform_c_api
    xla.register_xla_transform_c_api = lambda api, *a, **k: _add(*a, **k) if is_ours(api) else register(api, *a, **k)
    xla.clear_xla_transform_c_api = lambda api, *a: _remove(*a) if is_ours(api) else clear(api, *a)


def _add(name: str, stage: int, function: Callable[..., Any], pass_module_config: bool = False) -> None:
    """A pass for all platforms comes twice, since ours has two names."""
    if (transformation := Transformation(stage, name, function, pass_module_config)) not in _registered:
        _registered.append(transformation)


def _remove(name: str, stage: int) -> bool:
    count = len(_registered)
    _registered[:] = [x for x in _registered if (x.name, x.stage) != (name, stage)]
    return len(_registered) < count
