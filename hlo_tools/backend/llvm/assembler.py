"""From loop IR to a CPU's object code. LLVM compiles on other threads while Python emits the next kernels."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial

from hlo_tools._tuning import collect_while_idle
from hlo_tools.backend.interface import Unit
from hlo_tools.backend.llvm.cache import object_code, toolchain
from hlo_tools.backend.llvm.machines import add_spare_machine
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.llvm.runtime import runtime_object
from hlo_tools.backend.loop_ir.nodes import Function, walk
from hlo_tools.backend.target import Target
from hlo_tools.backend.threads import CompilerThreads
from hlo_tools.runtime.cpu.linker import SCIPY_PREFIX, NativeCode
from hlo_tools.runtime.thread_count import thread_count

_FIRST_BATCH_STATEMENTS = 30  # batches start small and grow, so that LLVM starts early and a small module has several
_BATCH_STATEMENTS = 200  # enough to spread LLVM's cost for each module, and few enough to keep every core busy
_LAPACK_ROUTINE = re.compile(rf"declare void @{re.escape(SCIPY_PREFIX)}(\w+)")

_Compile = Callable[[str, Target], bytes]
_routine_objects: dict[tuple[Target, str], bytes] = {}  # each routine is compiled once in a process


@contextmanager
def native_assembler(target: Target, memo: _Compile | None = None) -> Iterator[NativeAssembler]:
    """The caller's thread keeps one core, on which it emits and in the end compiles too."""
    with CompilerThreads(_thread_count(target) - 1, on_other_cores=True) as threads:
        yield NativeAssembler(target, threads, memo)


def _thread_count(target: Target) -> int:
    return min(thread_count(), target.cores)


class _Job:
    """One LLVM module. It waits in the queue of `threads`, or else for `take_over`."""

    def __init__(self, work: Callable[[], bytes], threads: CompilerThreads | None) -> None:
        self._work = work
        self.code: Future[bytes] = threads.submit(work) if threads else Future()

    def take_over(self) -> None:
        """Compile it on this thread, unless another has begun."""
        if self.code.cancel():
            self.code = Future()
            self.code.set_result(self._work())


class NativeAssembler:
    """Takes functions as they are emitted, and hands them to other threads in batches.

    `memo` compiles in place of the disk cache. It gets each function alone, so that it can recognise it.
    """

    def __init__(self, target: Target, threads: CompilerThreads, memo: _Compile | None = None) -> None:
        self._target, self._threads, self._memo = target, threads, memo
        self._names: list[str] = []
        self._objects: list[_Job] = []
        self._routines: dict[str, _Job | None] = {}  # None for one that was compiled before
        self._jobs: list[_Job] = []
        self._lapack: set[str] = set()
        self._batch: dict[str, Function] = {}
        self._batch_statements = 0
        self._runtime: Future[bytes] | None = None
        if not runtime_object.cache_info().currsize:  # a process's first compilation, which has imports to overlap
            self._runtime = threads.submit(runtime_object)
            if _thread_count(target) > 1:
                threads.submit(add_spare_machine, target)

    def add_routine(self, name: str, build: Callable[[], Function]) -> None:
        if name not in self._routines:
            is_new = (self._target, name) not in _routine_objects
            self._routines[name] = self._submit({name: build()}) if is_new else None

    def add(self, unit: Unit) -> None:
        for name, build in unit.routines.items():
            self.add_routine(name, build)
        self._names.append(unit.name)
        function = unit.phase.function
        if unit.inlined or self._memo:  # with inlining, LLVM runs IR passes on all of its module
            self._objects.append(self._submit({unit.name: function}, unit.inlined))
            return
        self._batch[unit.name] = function
        self._batch_statements += len(walk(function.body))
        enough = min(_FIRST_BATCH_STATEMENTS * (len(self._objects) + 1), _BATCH_STATEMENTS)
        if self._batch_statements >= enough and not unit.is_last:
            self._flush()

    def finish(self) -> NativeCode:
        has_queue = any(not (job.code.running() or job.code.done()) for job in self._jobs)
        self._flush(keep=not has_queue)
        for job in self._jobs:
            job.take_over()
        if not all(job.code.done() for job in self._jobs):
            collect_while_idle()
        target, runtime = self._target, self._runtime.result() if self._runtime else runtime_object()
        _routine_objects.update({(target, name): job.code.result() for name, job in self._routines.items() if job})
        routines = {name: _routine_objects[target, name] for name in self._routines}
        objects = [job.code.result() for job in self._objects]
        return NativeCode(
            toolchain(target), self._names, objects, routines, runtime, sorted(self._lapack), target.cores == 1
        )

    def _flush(self, *, keep: bool = False) -> None:
        if self._batch:
            self._objects.append(self._submit(self._batch, keep=keep))
            self._batch, self._batch_statements = {}, 0

    def _submit(
        self, functions: Mapping[str, Function], inlined: Mapping[str, Function] | None = None, *, keep: bool = False
    ) -> _Job:
        """`keep` leaves the job to this thread."""
        text = module_text(functions, inlined)
        self._lapack.update(_LAPACK_ROUTINE.findall(text))
        work = partial(self._memo or object_code, text, self._target)
        self._jobs.append(_Job(work, None if keep else self._threads))
        return self._jobs[-1]
