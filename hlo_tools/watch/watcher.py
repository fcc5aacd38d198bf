"""What happens in the program's process after each call: counting it, and looking at it as the flags ask."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import itertools
import os
import re
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from hlo_tools.debug.watch.findings import Call, Finding
from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.jax_version import OLDEST_JAX, require_jax
from hlo_tools.system import SYSTEM
from hlo_tools.watch.ledger import VARIABLE, Ledger, Settings, is_stopping

if TYPE_CHECKING:
    from collections.abc import Callable

    from hlo_tools.debug.watch.summary import Function, Variant
    from hlo_tools.watch.compilation import Compilation
    from hlo_tools.watch.dispatch import FinishedCall
    from hlo_tools.watch.nans import NanWatch

_EXIT_SECONDS = 5  # for the program's own clean-up
_QUIET_SECONDS = 5  # before the user is told what the wait is for
_LONGEST_NAME = 100


def start(folder: str) -> str | None:
    """Watch this process from now on, or say why that cannot be done."""
    if is_stopping(Path(folder)):  # an earlier command of a script has found a NaN
        raise SystemExit(1)
    watcher = Watcher(Settings.read(Path(folder)), Ledger(Path(folder)))
    try:
        require_jax("hlo-watch")
        from hlo_tools.watch.dispatch import install

        install(watcher)
    except HloError as error:
        return f"in {sys.executable}, {error}"
    except (ImportError, AttributeError) as error:
        hint = f"jax may be newer than hlo_tools: upgrade hlo_tools, or pip install jax=={OLDEST_JAX}"
        return f"hlo-watch does not work with the jax of {sys.executable}: {error}\nhint: {hint}"
    watcher.ledger.note_import()
    return None


class Watcher:
    def __init__(self, settings: Settings, ledger: Ledger) -> None:
        self.settings, self.ledger = settings, ledger
        self.needs_arguments = settings.nan or settings.checked_calls > 0
        self._nans: weakref.WeakKeyDictionary[Compilation, NanWatch] = weakref.WeakKeyDictionary()
        self._wrong: set[Function] = set()
        self._passing_on: set[Function] = set()
        self._remarks: set[str] = set()
        self._has_stopped = False
        self._new_lock()
        SYSTEM.at_fork(after_in_child=self._new_lock)

    def _new_lock(self) -> None:
        self._lock = threading.RLock()

    def compiled(self, compilation: Compilation, seconds: float, variant: Variant) -> None:
        self.ledger.compiled(compilation.function, seconds, variant)

    def before_call(self) -> None:
        if self._has_stopped:  # the program has caught SystemExit, or this is another thread
            raise SystemExit(1)

    def called(self, finished: FinishedCall) -> None:
        compilation = finished.compilation
        compilation.calls += 1
        number = self.ledger.add(compilation.function, calls=1, run_seconds=finished.seconds).calls
        if not self.needs_arguments:
            return
        with self._remarking(compilation.function, "was not looked at"):
            if not self._was_examined(finished, number) and finished.history.is_in_use:
                finished.history.advance(compilation, finished.arguments(), finished.results, finished.seconds)
                return
        finished.history.clear()

    def _was_examined(self, finished: FinishedCall, number: int) -> bool:
        compilation, settings = finished.compilation, self.settings
        if any(fnmatch.fnmatchcase(compilation.function.name, x) for x in settings.ignored):
            return False
        call = cache(partial(_call, finished, number))
        traces = settings.nan and self._look_for_nans(finished, number, call)
        checks = compilation.calls <= settings.checked_calls and compilation.function not in self._wrong
        if checks:
            notice = f"checking {compilation.function.name}, call {number}"
            with self._examining(compilation.function, "was not checked"), _announcing(notice):
                self._check(compilation.function, call())
        return traces or checks

    def _look_for_nans(self, finished: FinishedCall, number: int, call: Callable[[], Call]) -> bool:
        compilation = finished.compilation
        if not (watch := self._nans.get(compilation)):
            from hlo_tools.watch.nans import NanWatch

            passed_on = partial(self._note_passing_on, compilation.function)
            watch = self._nans[compilation] = NanWatch(compilation, self.settings.inf, passed_on)
        if not (seen := watch.search(finished)):
            return False
        function, finding = compilation.function, None
        self.ledger.add(function, untraced=1)  # already now, since the process may be killed during the trace
        if not watch.deserves_trace(seen):
            return False
        notice = f"tracing the NaNs of {function.name}, call {number}"
        with self._examining(function, "returned NaNs that were not traced"), _announcing(notice):
            finding = watch.trace(seen, number, call, partial(self._new_folder, function, number))
            self.ledger.add(function, untraced=-1, passed_on=not finding)
        if finding:
            self._stop(_with_caller(finding))
        return True

    def _note_passing_on(self, function: Function, number: int, argument: str) -> None:
        """Bad data is no finding, but where it first came in is what its owner wants to know."""
        if not function.is_builtin and function not in self._passing_on:
            self._passing_on.add(function)
            what = f"a NaN{' or an infinity' * self.settings.inf}"
            self._remark(f"{function.name} first passed on {what} in call {number}, from its argument %{argument}")

    def _check(self, function: Function, call: Call) -> None:
        from hlo_tools.report.watch_check import check_call

        finding = check_call(call, self._new_folder(function, call.number), self._remark)
        self.ledger.add(function, compared=1)
        if finding:
            self._wrong.add(function)
            self.ledger.found(finding if finding.source else _with_caller(finding))

    @contextlib.contextmanager
    def _examining(self, function: Function, otherwise: str) -> Iterator[None]:
        """One call at a time. Processes that start meanwhile are ours, and are not watched."""
        import numpy as np

        from hlo_tools.plugins.loading import discover, load_file

        with self._lock, self._remarking(function, otherwise), np.errstate(all="ignore"):
            folder = os.environ.pop(VARIABLE, None)
            try:
                discover()
                for path in self.settings.plugins:
                    load_file(path)
                yield
            finally:
                if folder is not None:
                    os.environ[VARIABLE] = folder

    @contextlib.contextmanager
    def _remarking(self, function: Function, what: str) -> Iterator[None]:
        """No error of ours reaches the program."""
        try:
            yield
        except HloError as error:
            self._remark(f"{function.name} {what}: {error.message}")
        except KeyboardInterrupt:
            self._remark(f"{function.name} {what}: interrupted")
            raise KeyboardInterrupt from None  # without the frames of the interpreter
        except Exception:
            self._remark(f"{function.name} {what}, for a bug in hlo_tools:\n{traceback.format_exc()}")

    def _remark(self, text: str) -> None:
        if text not in self._remarks:
            self._remarks.add(text)
            self.ledger.remark(text)

    def _new_folder(self, function: Function, number: int) -> Path:
        """For a reproducer. Neither an earlier run nor another process has it."""
        stem = re.sub(r"[^\w-]+", "_", function.name, flags=re.ASCII).strip("_-")[:_LONGEST_NAME] or "function"
        names = (f"{stem}_call{number}{f'.{n}' * (n > 1)}" for n in itertools.count(1))
        home = Path(self.settings.reproducers)
        return home / next(x for x in names if not os.path.lexists(home / x) and self.ledger.claim(x))

    def _stop(self, finding: Finding) -> NoReturn:
        """SystemExit lets the program clean up, but it can be caught, and ends no other thread."""
        self._has_stopped = True
        self.ledger.found(finding)
        self.ledger.ask_to_stop()
        if threading.current_thread() is not threading.main_thread():
            _exit()
        threading.Thread(target=_exit, args=[_EXIT_SECONDS], daemon=True).start()
        raise SystemExit(1)


@contextlib.contextmanager
def _announcing(work: str) -> Iterator[None]:
    """If it takes long."""
    from hlo_tools.report.terminal import printable

    timer = threading.Timer(_QUIET_SECONDS, partial(print, printable(f"hlo-watch: {work}"), file=sys.stderr))
    timer.daemon = True
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


def _call(finished: FinishedCall, number: int) -> Call:
    from hlo_tools.watch.arrays import host_copy

    compilation = finished.compilation
    module, types = compilation.module(), compilation.executable.result_types
    arguments = finished.history.arguments(compilation, finished.arguments())
    results = [host_copy(x) for x, aval in zip(finished.results, types, strict=True) if aval is not None]
    if any(x is None for x in results):
        raise UnsupportedError("parts of its results are in other processes")
    whole = [x for x in results if x is not None]
    return Call(compilation.function.name, number, module, arguments, whole, compilation.executable.backend)


def _with_caller(finding: Finding) -> Finding:
    """The line that is running now. It is the source too where the module has none, as for an eager operation."""
    from hlo_tools.watch.internals import calling_line

    if not (caller := calling_line()):
        return finding
    text = f"Called from {caller}\n{finding.text}"
    return dataclasses.replace(finding, source=finding.source or caller, text=text)


def _exit(after_seconds: float = 0) -> NoReturn:
    time.sleep(after_seconds)
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    os._exit(1)
