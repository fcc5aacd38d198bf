"""Whole programs for the CPU on disk, so that a second compilation skips the passes and code generation too.

The key is the module but for its metadata, the options, the instruction set, the cache sizes and core count, this
package's source, and the versions of Python, NumPy and LLVM. Programs that were used longest ago go first, and each
further process that is writing may add a sixteenth to the bound. Nothing is read or written under an observer, or once
this package's files have changed under a running process.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from pathlib import Path

import numpy as np

from hlo_tools import _sources
from hlo_tools.analysis.annotations import target as call_target
from hlo_tools.backend.llvm import cache as disk
from hlo_tools.backend.llvm.host import target_of
from hlo_tools.ir import ops
from hlo_tools.ir.attribute_text import shape_text
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.printer import header_text
from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.sources import source_line
from hlo_tools.options import Options
from hlo_tools.passes.foreign_partitioners import FOREIGN_PARTITIONERS
from hlo_tools.runtime.cpu.linker import NativeCode
from hlo_tools.runtime.cpu.serialization import program_bytes, read_program
from hlo_tools.runtime.host.callbacks import is_callback
from hlo_tools.runtime.host.libraries import FOREIGN_TARGETS
from hlo_tools.runtime.program import Program

_MAX_ENTRIES = 1000
_MAX_BYTES = 1 << 29
_MAX_CONSTANT_BYTES = _MAX_BYTES // 4  # a module with more is not even hashed
_ROOM_SHARE = 16  # trimming leaves this fraction of each bound free

_room: dict[Path, tuple[int, int]] = {}  # the entries and bytes that this process may add before it trims again


def cached_program(module: Module, options: Options, build: Callable[[], Program[NativeCode]]) -> Program[NativeCode]:
    """The program of a module as it was read: from the cache, or else built and put there."""
    folder = disk.folder()
    if folder is None or not module.entry.has_root or not _sources.digest() or _asks_its_owner(module):
        return build()
    if sum(x.shape.nbytes for x in module.instructions() if isinstance(x.op, ops.Constant)) > _MAX_CONSTANT_BYTES:
        return build()
    key = _key(module, options)
    path = folder / "programs" / key.hex()
    if (entry := disk.read(path, key)) is not None:
        with contextlib.suppress(OSError):
            os.utime(path)  # those used longest ago are the first to go
        return read_program(entry)
    program = build()
    if sum(x.nbytes for x in program.constants) <= _MAX_CONSTANT_BYTES and _sources.digest():  # building imports code
        with contextlib.suppress(OSError):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        disk.write(path, key, entry := program_bytes(program))
        _keep_bounded(path.parent, len(entry))
    return program


def compiler_identity(options: Options) -> str:
    """All that a program depends on besides its module."""
    target = target_of(options)
    machine = disk.toolchain(target), target.l1_bytes, target.l2_bytes, target.cores  # schedules depend on these
    compiler = _sources.digest(), sys.version, np.__version__, machine
    # A plug-in's target is called, where a library call of the same name would have been expanded.
    targets = sorted((name, type(x).__name__) for name, x in FOREIGN_TARGETS.items())  # C sees layouts, Python not
    return repr((compiler, options, _digest(options.autotune_results.text), targets))


@lru_cache(maxsize=1)
def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _asks_its_owner(module: Module) -> bool:
    """Then compiling calls a Python function, which no key can stand for."""
    return module.num_partitions > 1 and any(call_target(x) in FOREIGN_PARTITIONERS for x in module.instructions())


def _key(module: Module, options: Options) -> bytes:
    digest = hashlib.sha256(compiler_identity(options).encode())
    for part in _content(module):
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


def _content(module: Module) -> Iterator[bytes]:
    """All of a module but its source places. Its text would be slower to make, and would lose the payloads of NaNs."""
    computations = module.computations()
    things: list[Computation | Instruction] = [*computations, *(instr for body in computations for instr in body)]
    number = {thing: n for n, thing in enumerate(things)}.get
    spelled = cache(shape_text)
    yield ascii((header_text(module), number(module.entry), module.partitioning, module.remarks)).encode()
    for body in computations:
        rows: list[object] = [body.name, body.execution_thread, body.has_root and number(body.root)]
        for x in body:
            edges = [list(map(number, others)) for others in (x.operands, x.control_predecessors, x.op.callees)]
            rows += x.name, x.op, spelled(x.shape), edges, x.sharding, x.frontend_attributes, x.backend_config, x.extras
            if is_callback(x):  # its source line is part of a remark or an error
                rows.append(source_line(module, x))
            for value in vars(x.op).values():
                yield from _hidden(value)
        yield ascii(rows).encode()


def _hidden(value: object) -> Iterator[bytes]:
    """What an attribute's `repr` leaves out: the data of literals, and the layouts of shapes."""
    if isinstance(value, Literal):
        yield type(value.data).__name__.encode()
        yield from [value.data] if isinstance(value.data, bytes) else _hidden(value.data)
    elif isinstance(value, Shape):
        yield shape_text(value).encode()
    elif isinstance(value, tuple):
        for part in value:
            yield from _hidden(part)


def _keep_bounded(folder: Path, added_bytes: int) -> None:
    """Looking at every entry takes as long as compiling a small module, so it is done only now and then."""
    entries, size = _room.get(folder, (0, 0))
    if entries and added_bytes <= size:
        _room[folder] = entries - 1, size - added_bytes
        return
    entries, size = _room[folder] = _MAX_ENTRIES // _ROOM_SHARE, _MAX_BYTES // _ROOM_SHARE
    _trim(folder, _MAX_ENTRIES - entries, _MAX_BYTES - size)


def _trim(folder: Path, max_entries: int, max_bytes: int) -> None:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        total = 0
        for count, entry in enumerate(sorted(entries, key=lambda entry: -entry.stat().st_mtime_ns)):
            total += entry.stat().st_size
            if count >= max_entries or total > max_bytes:
                os.unlink(entry)
