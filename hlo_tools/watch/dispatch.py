"""Seeing every call of every compiled function, and keeping JAX's C++ fast path.

Python's path costs some 30 µs for each array, which would double the time of a short training step. So each jitted
function becomes two. The outer one, which the program holds, always falls back to `_Site`, and that calls the inner
one, which is JAX's own. The fast path does not say which executable it ran, but it builds its results by a tree
definition that belongs to the executable: ours gives a `_Returned`. All other calls pass through `_execute`.
"""

from __future__ import annotations

import contextlib
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

from hlo_tools.debug.watch.summary import Variant
from hlo_tools.watch import internals, variants
from hlo_tools.watch.compilation import Compilation, RecordedCallback
from hlo_tools.watch.history import History


@dataclass
class FinishedCall:
    compilation: Compilation
    arguments: Callable[[], list[Any]]  # those that were donated are deleted by now, and `history` has their values
    results: list[Any]  # ready
    seconds: float
    history: History


class Observer(Protocol):
    needs_arguments: bool

    def compiled(self, compilation: Compilation, seconds: float, variant: Variant) -> None: ...

    def before_call(self) -> None: ...

    def called(self, call: FinishedCall) -> None: ...


@dataclass
class _Frame:
    """A call of a jitted function that has not returned yet."""

    site: _Site
    args: Sequence[Any]
    kwargs: dict[str, Any]
    caller: _Frame | None
    history: History = field(default_factory=History)
    compilation: Compilation | None = None  # that the slow path has run


class _ThisThread(threading.local):
    frame: _Frame | None = None
    is_suspended = False


_this_thread = _ThisThread()
_observers: list[Observer] = []
_compilations = weakref.WeakValueDictionary[int, Compilation]()  # by the id of their executable


def install(observer: Observer) -> None:
    internals.register_pytree_node(_Returned, lambda x: (x.results, x.origin), lambda origin, x: _Returned(origin, x))
    internals.intercept(
        new_function=lambda parts: parts.make(_Site(parts), shares_cache=False),
        loaded=Compilation,
        compiled=_compiled,
        execute=_execute,
        callback=RecordedCallback if observer.needs_arguments else lambda function: function,
    )
    _observers.append(observer)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """What this thread runs meanwhile is ours, and not the program's."""
    before, _this_thread.is_suspended = _this_thread.is_suspended, True
    try:
        with internals.allowing_transfers():
            yield
    finally:
        _this_thread.is_suspended = before


def _observer() -> Observer | None:
    return _observers[0] if _observers and not _this_thread.is_suspended else None


@dataclass(eq=False)
class _Origin:
    compilation: Compilation
    tree: Any
    constants: Sequence[Any]


@dataclass
class _Returned:
    origin: _Origin
    results: Sequence[Any]


class _Site:
    """The `cache_miss` of an outer function."""

    def __init__(self, parts: internals.JitParts) -> None:
        self.parts = parts
        self.inner = parts.make(partial(_missed, parts.cache_miss), shares_cache=True)
        self.only_origin: _Origin | None = None  # of a function that was compiled ahead of time
        self._idle: list[History] = []  # a thread takes one for the time of its call

    def __reduce__(self) -> tuple[Any, ...]:
        return _Site, (self.parts,)

    def __call__(self, /, *args: Any, **kwargs: Any) -> tuple[Any, None, bool]:
        observer, frame = _observer(), _Frame(self, args, kwargs, _this_thread.frame)
        if observer:
            observer.before_call()
            if observer.needs_arguments and (donated := self._donated(args, kwargs)):
                with contextlib.suppress(IndexError):
                    frame.history = self._idle.pop()
                with suspended():
                    frame.history.keep(donated)
        _this_thread.frame, start = frame, time.perf_counter()
        try:
            returned = self.inner(*args, **kwargs)
        finally:
            _this_thread.frame = frame.caller
        if type(returned) is _Returned:
            origin, results = returned.origin, list(returned.results)
            if observer:
                arguments = partial(self._arguments, origin, args, kwargs)
                _finish(observer, origin.compilation, arguments, results, start, frame.history)
            returned = origin.tree.unflatten(results)
        if frame.history.steps:
            self._idle.append(frame.history)
        return returned, None, False

    def _donated(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Arguments that are no pytrees, or of the wrong number, are left for JAX to complain of."""
        try:
            if (origin := self.only_origin) and origin.compilation.donated:
                used = self._arguments(origin, args, kwargs)
                return [used[i] for i in origin.compilation.donated]
            return self.parts.donated_leaves(args, kwargs) if self.parts.donates else []
        except (IndexError, TypeError, ValueError):
            return []

    def _arguments(self, origin: _Origin, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
        return origin.compilation.executable.used([*origin.constants, *self.parts.leaves(args, kwargs)])


def _missed(cache_miss: Callable[..., tuple[Any, Any, bool]], /, *args: Any, **kwargs: Any) -> tuple[Any, Any, bool]:
    results, fast_path, evicts = cache_miss(*args, **kwargs)
    frame = _this_thread.frame
    if fast_path is None or frame is None or (compilation := frame.compilation) is None:
        return results, None, evicts

    def wrap(leaves: list[Any], tree: Any, constants: Sequence[Any]) -> _Returned:
        origin = _Origin(compilation, tree, constants)
        if frame.site.parts.function is None:
            frame.site.only_origin = origin
        return _Returned(origin, leaves)

    return results, internals.with_results_in(fast_path, wrap), evicts


def _compiled(compilation: Compilation, hlo: Any, seconds: float) -> None:
    compilation.hlo = hlo
    if frame := _this_thread.frame:
        compilation.function = frame.site.parts.pmapped() or compilation.function
    first = _compilations.setdefault(id(compilation.executable.native), compilation)  # JAX may have had it in a cache
    if first is compilation and (observer := _observer()):
        try:
            variant = _variant(compilation)
        except Exception:  # the user's own pytrees take part
            variant = variants.of_executable(compilation.executable, False)
        if compilation.function.is_eager_control_flow:
            variant = variant._replace(caller=internals.calling_line())
        observer.compiled(compilation, seconds, variant)


def _variant(compilation: Compilation) -> Variant:
    frame = _this_thread.frame
    is_transformed = frame is not None and frame.site.parts.is_transformed
    if frame and is_transformed:
        frame = frame.caller
    if frame is None or frame.site.parts.name != compilation.executable.function.name:
        return variants.of_executable(compilation.executable, is_transformed)
    return variants.of_call(frame.site.parts, frame.args, frame.kwargs, is_transformed)


def _execute(compilation: Compilation, leaves: Sequence[Any], run: Callable[[], list[Any]]) -> list[Any]:
    if frame := _this_thread.frame:
        frame.compilation = compilation
    if not (observer := _observer()):
        return run()
    observer.before_call()
    executable, history = compilation.executable, frame.history if frame else History()
    arguments = executable.arguments(leaves) if observer.needs_arguments else []
    if arguments and compilation.donated:
        with suspended():
            history.keep([arguments[i] for i in compilation.donated])
    start = time.perf_counter()
    returned = run()
    _finish(observer, compilation, lambda: arguments, executable.results(leaves, returned), start, history)
    return returned


def _finish(
    observer: Observer,
    compilation: Compilation,
    arguments: Callable[[], list[Any]],
    results: list[Any],
    start: float,
    history: History,
) -> None:
    internals.wait_for(results, compilation.executable)
    with suspended():
        observer.called(FinishedCall(compilation, arguments, results, time.perf_counter() - start, history))
    for callback in compilation.callbacks:
        callback.forget()
