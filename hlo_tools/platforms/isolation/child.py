"""A process that calls functions for us, so that we outlive their crashes and can end their hangs."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import pickle
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import warnings
import weakref
from collections.abc import Callable
from functools import cache, partial
from multiprocessing.connection import Connection
from typing import Any, NoReturn, TypeVar

from hlo_tools._tuning import claim_process
from hlo_tools.errors import HloError, InternalError, PlatformCrash
from hlo_tools.runtime.thread_count import thread_count
from hlo_tools.system import SYSTEM

_Result = TypeVar("_Result")

_STDERR_LINES = 12  # of a crashed child, quoted in the error
_LONGEST_WAIT = 1e6  # in seconds; much more overflows the system call
_BOOT = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*map(int, sys.argv[1:3]))"
_CALLBACK = b"?"  # it starts a message that is a call to the parent, not a reply; no pickle starts so

# What a child does before each call, to load what its parent has loaded. Each must pickle and be idempotent.
PREPARATIONS: dict[str, Callable[[], None]] = {}


class Importable(partial[Any]):
    """A variant of a built-in platform's compiler. It pickles, so it shares that platform's process."""


class Child:
    """The process starts on the first call, serves later ones, starts again after a crash, and ends when we do.

    It is a fresh interpreter, unless `forked`: then it has all that we had at its start, such as functions that cannot
    be imported, but none of our threads.
    """

    def __init__(self, name: str, *, forked: bool = False) -> None:
        if forked and not SYSTEM.can_fork:
            raise HloError(f"running {name} in a process of its own takes a fork, which this system lacks")
        self.name, self._forked = name, forked
        self._process: _Process | None = None
        self._lock = threading.Lock()
        _children.add(self)

    def call(
        self, function: Callable[..., _Result], *args: object, timeout: float | None = None, host: object = None
    ) -> _Result:
        """What the function gives or raises there, or PlatformCrash. All that passes either way must pickle.

        Meanwhile it may call methods of `host`, which stays here, through `call_host`.
        """
        result: _Result = self.send(_request(PREPARATIONS, function, args), timeout, host)
        return result

    def send(self, request: bytes, timeout: float | None, host: object) -> Any:
        with self._lock:
            process = self._process = self._process or _Process(self._forked)
            deadline = time.monotonic() + timeout if timeout else None
            try:
                while (reply := process.exchange(request, deadline)).startswith(_CALLBACK):
                    method, arguments = pickle.loads(reply[1:])
                    request = _outcome(partial(getattr(host, method), *arguments))
            except TimeoutError:
                self.close()
                raise PlatformCrash(f"{self.name} timed out after {timeout:g} s", timed_out=True) from None
            except (EOFError, OSError):
                self._process = None
                raise PlatformCrash(f"{self.name} crashed: {process.crash_report()}") from None
            except BaseException:  # as on Ctrl-C; its reply would be taken for that of the next call
                self.close()
                raise
            if text := process.take_stderr():
                sys.stderr.write(text)
        return _unwrap(reply)

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            process.end()

    def _detach(self) -> None:
        """In a fork of the parent, which must neither talk to the process nor keep it alive."""
        if self._process:
            self._process.detach()
        self._process, self._lock = None, threading.Lock()


class ForkServer:
    """Like a Child, for calls that crash often. A server imports `modules` once, and a fork of it serves the calls.

    So starting again takes a fork, where a fresh interpreter would take seconds to import jax.
    """

    def __init__(self, name: str, modules: tuple[str, ...]) -> None:
        self._name, self._modules, self._server = name, modules, Child(name)

    def call(
        self, function: Callable[..., _Result], *args: object, timeout: float | None = None, host: object = None
    ) -> _Result:
        # The server only passes the request on, so that it loads nothing that could start threads before a fork.
        relayed = self._name, self._modules, _request(PREPARATIONS, function, args), timeout
        result: _Result = self._server.send(_request({}, _relay, relayed), None, host)
        return result


class _HostOfParent:
    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(call_host, method)


def _relay(name: str, modules: tuple[str, ...], request: bytes, timeout: float | None) -> Any:
    return _forks(name, modules).send(request, timeout, _HostOfParent())


@cache
def _forks(name: str, modules: tuple[str, ...]) -> Child:
    for module in modules:
        importlib.import_module(module)
    return Child(name, forked=True)


@cache
def shared_child(platform: str) -> Child:
    """All uses of a built-in platform share one process, since starting it may take seconds."""
    return Child(platform)


class _Process:
    def __init__(self, forked: bool) -> None:
        self._stderr = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        ours, theirs = _socket_pair()
        lifeline, held = _socket_pair()  # nothing is sent; it closes however we end
        self._connection, self._held = Connection(ours), Connection(held, readable=False)
        kill, wait = (self._fork if forked else self._spawn)(theirs, lifeline)
        socket.close(theirs)
        socket.close(lifeline)
        self.end = weakref.finalize(self, _end, kill, wait, [self._connection, self._held, self._stderr])

    def _spawn(self, channel: int, lifeline: int) -> tuple[Callable[[], None], Callable[[], int]]:
        command = [sys.executable, "-P", "-c", _BOOT, str(channel), str(lifeline), *sys.path]
        # The options of a call carry these flags, and XLA aborts on one that it does not know.
        environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
        environment["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # this process may hold most of a GPU already
        if environment.get("HLO_TOOLS_THREADS"):  # so that XLA is held to as many
            environment["PJRT_NPROC"] = str(thread_count())
        if environment.get("TF_CPP_MIN_LOG_LEVEL") == "1":  # as importing jax sets it; XLA would warn at each compile
            del environment["TF_CPP_MIN_LOG_LEVEL"]
        sockets = SYSTEM.inheriting([channel, lifeline])
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stderr=self._stderr, env=environment, **sockets)
        return process.kill, process.wait

    def _fork(self, channel: int, lifeline: int) -> tuple[Callable[[], None], Callable[[], int]]:
        with warnings.catch_warnings(action="ignore"):  # Python and JAX warn of any threads, even idle ones
            pid = os.fork()
        if pid:
            return partial(os.kill, pid, signal.SIGKILL), lambda: os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        os.dup2(self._stderr.fileno(), 2)
        self._connection.close()
        self._held.close()
        serve(channel, lifeline)

    def exchange(self, request: bytes, deadline: float | None) -> bytes:
        self._connection.send_bytes(request)
        left = None if deadline is None else min(deadline - time.monotonic(), _LONGEST_WAIT)
        if (left is not None and left <= 0) or not self._connection.poll(left):
            raise TimeoutError
        return self._connection.recv_bytes()

    def take_stderr(self) -> str:
        self._stderr.seek(0)
        text = self._stderr.read()
        self._stderr.seek(0)
        self._stderr.truncate()
        return text.decode(errors="replace")

    def crash_report(self) -> str:
        """How the process ended, and the last lines of its stderr, without stack frames."""
        lines = [line for line in self.take_stderr().splitlines() if not line.lstrip().startswith("@")]
        status = self.end() or 0
        cause = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
        return "\n  ".join([cause, *(line[:400] for line in lines[-_STDERR_LINES:])])

    def detach(self) -> None:
        self.end.detach()
        self._connection.close()
        self._held.close()


def _socket_pair() -> tuple[int, int]:
    first, second = socket.socketpair()
    for end in first, second:
        end.setblocking(True)  # whatever the program's default timeout is
    return first.detach(), second.detach()


def _end(kill: Callable[[], None], wait: Callable[[], int], files: list[Any]) -> int:
    with contextlib.suppress(ProcessLookupError):
        kill()
    for file in files:
        file.close()
    return wait()


_parents: list[Connection] = []  # ours is the last; a fork inherits those of its ancestors
_children: weakref.WeakSet[Child] = weakref.WeakSet()


def _detach_children() -> None:
    for child in _children:
        child._detach()


SYSTEM.at_fork(after_in_child=_detach_children)


def serve(channel: int, lifeline: int) -> NoReturn:
    """The child's main loop."""
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # a terminal sends it to both, and the parent decides
        claim_process()
        _die_with_parent(lifeline)
        _parents.append(connection := Connection(channel))
        while True:
            connection.send_bytes(_outcome(partial(_perform, connection.recv_bytes())))
    except SystemExit as request:
        os._exit(request.code if isinstance(request.code, int) else 1)
    finally:
        os._exit(1)  # a fork must never return into its parent's code


def call_host(method: str, *args: object) -> Any:
    """In a child: call a method of the `host` of the current call."""
    _parents[-1].send_bytes(_CALLBACK + pickle.dumps((method, args), pickle.HIGHEST_PROTOCOL))
    return _unwrap(_parents[-1].recv_bytes())


def _die_with_parent(lifeline: int) -> None:
    SYSTEM.die_on_close(lifeline)  # that ends even code that never lets another thread run

    connection = Connection(lifeline, writable=False)

    def watch() -> None:
        with contextlib.suppress(EOFError, OSError):
            connection.recv_bytes()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _request(preparations: dict[str, Callable[[], None]], function: Callable[..., object], args: object) -> bytes:
    return pickle.dumps(preparations) + pickle.dumps((function, args), pickle.HIGHEST_PROTOCOL)


def _perform(request: bytes) -> object:
    parts = io.BytesIO(request)
    for prepare in pickle.load(parts).values():
        prepare()
    function, args = pickle.load(parts)
    return function(*args)


def _unwrap(outcome: bytes) -> Any:
    result, error = pickle.loads(outcome)
    if error is not None:
        raise error
    return result


def _outcome(function: Callable[[], object]) -> bytes:
    try:
        return pickle.dumps((function(), None), pickle.HIGHEST_PROTOCOL)
    except (HloError, InternalError, PlatformCrash, MemoryError, OSError) as error:
        return pickle.dumps((None, error))
    except Exception:  # it may not pickle, and its traceback certainly does not
        return pickle.dumps((None, InternalError(f"in a child process:\n{traceback.format_exc().rstrip()}")))
