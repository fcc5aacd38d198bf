"""Running many modules. Each runs in a worker process, so that its crash or its hang does not stop the rest."""

from __future__ import annotations

import contextlib
import queue
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from hlo_tools import formats
from hlo_tools._tuning import claim_process
from hlo_tools.cli import streams
from hlo_tools.cli.folders import ModuleFile
from hlo_tools.cli.runs import Runner, Task, record_error
from hlo_tools.cli.xla_flags import limit_library_threads
from hlo_tools.errors import DiskFullError
from hlo_tools.platforms.isolation.child import Child, call_host
from hlo_tools.platforms.registry import find, is_built_in
from hlo_tools.report.differential import Outcome
from hlo_tools.report.progress import ProgressBar
from hlo_tools.runtime.thread_count import share_cores


class _Transcript:
    """A task's output. Its messages are kept for the report, and buffered while other tasks run."""

    def __init__(self, bar: ProgressBar, *, held: bool) -> None:
        self.said: list[str] = []
        self._bar = bar
        self._held = held
        self._waiting: list[Callable[[], None]] = []

    def say(self, message: str, colour: str | None = None) -> None:
        self.said.append(message)
        self._show(partial(streams.say, message, colour))

    def write(self, content: str | bytes) -> None:
        self._show(partial(streams.write, content))

    def flush(self) -> None:
        waiting, self._waiting = self._waiting, []
        with self._bar.hidden():
            for show in waiting:
                show()

    def _show(self, show: Callable[[], None]) -> None:
        self._waiting.append(show)
        if not self._held:
            self.flush()


class _Item(NamedTuple):
    position: tuple[int, ...]  # in the closing report
    work: Task | ModuleFile  # or a file that is not read yet


def run_batch(runner: Runner, files: Sequence[ModuleFile], jobs: int, timeout: float | None) -> list[Outcome]:
    """The outcome of each module, in the order of the files. `timeout` is for all the work on one module."""
    batch, outcomes = _Batch(runner, files, jobs, timeout), {}
    with contextlib.closing(batch), batch.bar:
        for item, transcript, result in batch.completions():
            transcript.flush()
            if isinstance(result, Outcome):
                outcomes[item.position] = result
                batch.bar.advance(failed=result.verdict.is_failure)
            else:
                batch.waiting.extendleft(reversed([_Item((*item.position, i), x) for i, x in enumerate(result)]))
                batch.bar.extend(len(result) - 1)
    return [outcomes[position] for position in sorted(outcomes)]


_Completion = tuple[_Item, _Transcript, Outcome | list[Task]]


class _Batch:
    def __init__(self, runner: Runner, files: Sequence[ModuleFile], jobs: int, timeout: float | None) -> None:
        self.waiting = deque(_Item((i,), file) for i, file in enumerate(files))
        self.bar = ProgressBar(len(files), sys.stderr)
        self._runner, self._jobs, self._timeout = runner, jobs, timeout
        self._is_alone = len(files) == 1 and not timeout
        self._is_serial = not runner.settings.test.options.xla_cpu_multi_thread_eigen
        self._workers: list[Child] = []

    def completions(self) -> Iterator[_Completion]:
        """Work until nothing waits. A thread only waits for its worker; all else happens in the caller's."""
        done: queue.SimpleQueue[tuple[Child, _Completion | Exception]] = queue.SimpleQueue()
        idle: list[Child] = []

        def attempt(item: _Item, worker: Child) -> None:
            try:
                done.put((worker, self._attempt(item, worker)))
            except Exception as error:  # one that ends the whole batch
                done.put((worker, error))

        while self.waiting or len(idle) < len(self._workers):
            if self._is_alone:  # a crash can stop no other module, so no process is started
                self._is_alone = False
                yield self._attempt(self.waiting.popleft(), None)
            elif self._jobs == 1:
                idle = idle or [self._new_worker()]
                yield self._attempt(self.waiting.popleft(), idle[0])
            elif self.waiting and (idle or len(self._workers) < self._jobs):
                assignment = self.waiting.popleft(), idle.pop() if idle else self._new_worker()
                threading.Thread(target=attempt, args=assignment, daemon=True).start()
            else:
                worker, completion = done.get()
                if isinstance(completion, Exception):
                    raise completion
                idle.append(worker)
                yield completion

    def close(self) -> None:
        for worker in self._workers:
            worker.close()

    def _new_worker(self) -> Child:
        # A fresh process knows the built-in platforms alone. One that was registered here needs a fork.
        is_ours = all(is_built_in(find(side.platform)) for side in self._runner.settings.sides)
        self._workers.append(Child("the run", forked=not is_ours))
        return self._workers[-1]

    def _attempt(self, item: _Item, worker: Child | None) -> _Completion:
        transcript = _Transcript(self.bar, held=self._jobs > 1 and worker is not None)
        work = item.work
        outcome = work.outcome if isinstance(work, Task) else Outcome(work.path, call=work.call)
        transcript.say(f"** Running {outcome.name} **")
        result: Outcome | list[Task] = outcome
        start = time.perf_counter()
        try:
            task = work if isinstance(work, Task) else Task(outcome, formats.read_bytes(work.path))
            if worker is None:
                result = self._runner.perform(task, transcript)
            else:
                worker.call(_start_up, self._jobs, self._is_serial)  # which is no part of the module's time
                start = time.perf_counter()
                result = worker.call(_perform, self._runner, task, timeout=self._timeout, host=transcript)
        except (BrokenPipeError, DiskFullError):
            raise
        except Exception as error:
            record_error(outcome, error, transcript)
        if isinstance(result, Outcome):
            result.seconds, result.log = time.perf_counter() - start, "\n".join(transcript.said)
        return item, transcript, result


# The rest runs in a worker.


class _ParentOutput:
    def say(self, message: str, colour: str | None = None) -> None:
        call_host("say", message, colour)

    def write(self, content: str | bytes) -> None:
        call_host("write", content)


def _start_up(jobs: int, is_serial: bool) -> None:
    """Calling it also makes the worker import this file and all that it needs."""
    claim_process()
    share_cores(jobs)
    limit_library_threads(is_serial)


def _perform(runner: Runner, task: Task) -> Outcome | list[Task]:
    return runner.perform(task, _ParentOutput())
