"""Registering platforms. docs/new-backend.md describes the two kinds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from hlo_tools.errors import HloError
from hlo_tools.plugins.blame import blaming, fault
from hlo_tools.plugins.loading import commit, registrant

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from hlo_tools.ir.module import Module
    from hlo_tools.ir.types import Array
    from hlo_tools.platforms.platform import Platform

_P = ParamSpec("_P")
_T = TypeVar("_T")


def register_platform(
    name: str,
    compile: Callable[[Module], Callable[[list[Array]], Sequence[ArrayLike]]],
    *,
    operations: Iterable[str] | None = None,
    passes: Sequence[str] = (),
    stages: Mapping[str, Callable[[Module], str]] | None = None,
) -> None:
    """Add a platform that takes modules. `compile(module)` gives a function from a list of arguments to one of results.

    `operations` lists the opcodes that it has, and expanders lower the others. `passes` run after those.
    Each of `stages` turns the module into a text for `hlo-opt --stage`.
    """
    plugin = _PluginPlatform(name, compile, registrant())
    if isinstance(operations, str) or isinstance(passes, str):
        raise HloError(f"platform {name}: operations and passes must be lists of names, not strings")
    opcodes = None if operations is None else list(operations)

    def checked(module: Module) -> Callable[[list[Array]], list[Array]]:
        from hlo_tools.platforms.executable import Parameters

        root = module.entry.root
        results = Parameters("the caller", [(root.name, leaf) for leaf in root.shape.arrays()])
        run = plugin.function_from(compile, module)

        def run_checked(args: list[Array]) -> list[Array]:
            given = run(args)
            try:
                return results.conform(given)
            except HloError as error:
                raise plugin.fault(f"gave results that do not fit {root.shape}: {error.message}") from None

        return run_checked

    def make() -> Platform:
        from hlo_tools.platforms.custom.operations import module_platform

        return module_platform(name, checked, operations=opcodes, passes=passes, stages=plugin.stages(stages))

    plugin.register(make)


def register_loop_platform(
    name: str,
    load: Callable[[dict[str, Any]], Callable[[str, int, list[Array]], object]],
    *,
    version: int,
    stages: Mapping[str, Callable[[dict[str, Any]], str]] | None = None,
) -> None:
    """Add a platform that takes this `version` of the loop IR. `load(program)` gives `launch(name, tasks, buffers)`.

    Each of `stages` turns the program into a text for `hlo-opt --stage`.
    """
    plugin = _PluginPlatform(name, load, registrant())

    def make() -> Platform:
        from hlo_tools.platforms.custom.loops import loop_platform

        return loop_platform(
            name, lambda program: plugin.function_from(load, program), version=version, stages=plugin.stages(stages)
        )

    plugin.register(make)


class _PluginPlatform:
    """Calls a platform's own code, and blames its faults on the plug-in that brought it."""

    def __init__(self, name: str, function: object, plugin: str) -> None:
        if not isinstance(name, str) or not name.strip() or not callable(function):
            raise HloError(f"a platform needs a name and a function, but got {name!r} and {function!r}")
        self._name, self._what, self._plugin = name, f"the platform {name}", plugin

    def register(self, make: Callable[[], Platform]) -> None:
        """The platform is made on first use, so that other commands do not import the compiler for it."""
        from hlo_tools.platforms.registry import register_later

        commit(lambda: register_later(self._name, make))

    def fault(self, problem: str) -> Exception:
        return fault(self._what, self._plugin, problem)

    def blamed(self, function: Callable[_P, _T]) -> Callable[_P, _T]:
        def call(*args: _P.args, **keywords: _P.kwargs) -> _T:
            with blaming(self._what, self._plugin):
                return function(*args, **keywords)

        return call

    def function_from(self, compile: Callable[[Any], Callable[_P, _T]], program: object) -> Callable[_P, _T]:
        if not callable(compiled := self.blamed(compile)(program)):
            raise self.fault(f"compiled to a {type(compiled).__name__}, not to a function")
        return self.blamed(compiled)

    def stages(self, stages: Mapping[str, Callable[[Any], str]] | None) -> dict[str, Callable[[Any], str]]:
        return {stage: self.blamed(render) for stage, render in (stages or {}).items()}
