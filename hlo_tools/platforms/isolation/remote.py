"""Any platform with its compiler and its runs in a child process, where a crash or a hang becomes a PlatformCrash.

Our passes are Python, so they stay here, and with them their observers and dumps. The module travels as text.
"""

from __future__ import annotations

import dataclasses
import itertools
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from hlo_tools.errors import HloError, Place, PlatformCrash
from hlo_tools.formats.text import parse_module
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.types import Array
from hlo_tools.options import Options
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.isolation.child import Child, ForkServer, Importable, call_host, shared_child
from hlo_tools.platforms.platform import Platform
from hlo_tools.platforms.registry import is_built_in
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.runtime.distributed.transport import Transport
from hlo_tools.runtime.feeds import Feeds
from hlo_tools.system import SYSTEM

_Compile = Callable[[Module, Options], Executable]
_Result = TypeVar("_Result")
_SLOW_IMPORTS = ("hlo_tools.platforms.xla.platform", "hlo_tools.platforms.xla.expansions", "hlo_tools.formats.proto")


def guarded(platform: Platform, timeout: float | None = None) -> Platform:
    """The platform as a command should use it: isolated if it is not ours, or if its time is limited."""
    return isolated(platform, timeout) if platform.compiles and (platform.foreign or timeout) else platform


def isolated(platform: Platform, timeout: float | None = None) -> Platform:
    """It raises PlatformCrash if the child dies, or if one compilation or one run takes over `timeout` seconds."""
    return dataclasses.replace(platform, compile=_RemoteCompiler(_process_of(platform), timeout))


class _CompilerProcess:
    """The process of one compiler."""

    def __init__(self, platform: Platform) -> None:
        # Ours can be imported by a fresh process. Any other may be a closure, which only a fork inherits.
        name, compile = platform.name, platform.compile
        is_ours = is_built_in(platform) or isinstance(compile, Importable)
        self._platform = platform if is_ours else None
        self.child: Child | ForkServer = shared_child(name) if is_ours else Child(name, forked=True)
        self.compile: _Compile | int = compile if is_ours else id(compile)
        self.dropped: deque[int] = deque()  # executables that the child may forget
        _inherited[id(compile)] = compile

    def note_crash(self) -> None:
        """One crash is often followed by many, as its cause is sought."""
        if self._platform and self._platform.foreign and SYSTEM.libraries_survive_fork:
            self.child = _fork_server(self._platform.name)


@cache
def _fork_server(name: str) -> ForkServer:
    return ForkServer(name, _SLOW_IMPORTS)


_processes: dict[int, _CompilerProcess] = {}
_inherited: dict[int, _Compile] = {}
_handles = itertools.count()


def _process_of(platform: Platform) -> _CompilerProcess:
    if isinstance(platform.compile, _RemoteCompiler):
        return platform.compile.process
    if id(platform.compile) not in _processes:
        _processes[id(platform.compile)] = _CompilerProcess(platform)
    return _processes[id(platform.compile)]


@dataclasses.dataclass(frozen=True)
class _RemoteCompiler:
    process: _CompilerProcess
    timeout: float | None

    def __call__(self, module: Module, options: Options) -> Executable:
        return _RemoteExecutable(self, module, options)


class _CompileRequest(NamedTuple):
    compile: _Compile | int
    text: str
    options: Options


class _FeedServer(NamedTuple):
    """What the child calls for the feeds of its devices."""

    feeds: Mapping[int, Feeds]

    def take(self, device: int, shape: Shape) -> list[Array]:
        return self.feeds[device].take(shape)

    def put(self, device: int, leaves: Sequence[Array]) -> None:
        self.feeds[device].put(leaves)


class _RemoteExecutable(Executable):
    """Stands for an executable in the child, which is compiled again if the child has been replaced."""

    def __init__(self, compiler: _RemoteCompiler, module: Module, options: Options) -> None:
        super().__init__(module)
        self._process, self._timeout, self._handle = compiler.process, compiler.timeout, next(_handles)
        self._request = _CompileRequest(self._process.compile, module.to_text(), options)
        self._places = {instr.name: instr.place for instr in module.instructions()}
        weakref.finalize(self, self._process.dropped.append, self._handle)
        self._compile()

    def _compile(self) -> None:
        dropped = [self._process.dropped.popleft() for _ in range(len(self._process.dropped))]
        self.temp_bytes, self.remarks = self._call("compiling", _compile_in_child, self._request, dropped)

    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        while (results := self._call("running", _run_in_child, args, host=_FeedServer({0: feeds or Feeds()}))) is None:
            self._compile()
        return results

    def _execute_devices(
        self, grid: Grid, args: Mapping[int, list[Array]], feeds: Mapping[int, Feeds], transport: Transport | None
    ) -> list[list[Array]]:
        if transport:
            raise HloError("a platform in a child process cannot reach the devices of other processes")
        while (results := self._call("running", _run_devices_in_child, grid, args, host=_FeedServer(feeds))) is None:
            self._compile()
        return results

    def _call(self, doing: str, function: Callable[..., _Result], *args: object, host: object = None) -> _Result:
        try:
            return self._process.child.call(function, self._handle, *args, timeout=self._timeout, host=host)
        except PlatformCrash as crash:
            self._process.note_crash()
            raise PlatformCrash(f"{doing} {self._name}: {crash}", crash.timed_out) from None
        except HloError as error:
            error.place = self._original(error.place)
            raise

    def _original(self, place: Place | None) -> Place | None:
        """From a place in the text that we sent, to that of the same instruction in the user's file."""
        if place is None:
            return None
        line = place.source.text[place.start - place.column + 1 :].lstrip().removeprefix("ROOT ")
        return self._places.get(line.partition(" ")[0].removeprefix("%"))


# The rest runs in the child.
_executables: dict[int, Executable] = {}


def _compile_in_child(handle: int, request: _CompileRequest, dropped: list[int]) -> tuple[int, tuple[str, ...]]:
    for old in dropped:
        _executables.pop(old, None)
    compile = _inherited[request.compile] if isinstance(request.compile, int) else request.compile
    executable = _executables[handle] = compile(parse_module(request.text, "<module>"), request.options)
    return executable.temp_bytes, executable.remarks


def _run_in_child(handle: int, args: list[Array]) -> list[Array] | None:
    return _executables[handle].run(args, feeds=_ParentFeeds()) if handle in _executables else None


def _run_devices_in_child(handle: int, grid: Grid, args: Mapping[int, list[Array]]) -> list[list[Array]] | None:
    if handle not in _executables:
        return None
    return _executables[handle]._execute_devices(grid, args, {id: _ParentFeeds(id) for id in args}, None)


class _ParentFeeds(Feeds):
    """The caller's queues cannot be sent over, since an infeed may be endless."""

    def __init__(self, device: int = 0) -> None:
        super().__init__()
        self._device = device

    def take(self, shape: Shape) -> list[Array]:
        return list(call_host("take", self._device, shape))

    def put(self, leaves: Sequence[Array]) -> None:
        call_host("put", self._device, leaves)
