"""LLVM's code generators, for any target. IR passes run only where the text asks for inlining or coroutines."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from hlo_tools.backend.llvm import ALWAYS_INLINE
from hlo_tools.backend.target import Target
from hlo_tools.errors import InternalError
from hlo_tools.runtime.llvm_binding import llvm

# A short loop on integers gets LLVM's whole pipeline, which then costs little: it drops the clamps of a counter, and
# vectorises or solves sums. With floats, whose order is fixed, there is little to gain.
_SHORT_TEXT = 5000
_FLOAT_TYPE = re.compile(r"\b(?:half|bfloat|float|double)\b")

_idle_machines: dict[tuple[Target, int], list[Any]] = {}


def object_code(text: str, target: Target, level: int = 2) -> bytes:
    """Several threads may call this at once, and then they do run at once. `level` is the code generator's -O."""
    return emit(text, target, as_object=True, level=level)


def assembly(text: str, target: Target) -> str:
    return emit(text, target, as_object=False).decode()


def normalized(text: str, target: Target) -> str:
    """The module as LLVM reads it and hands it to its code generator."""
    with machine_for(target) as machine, parsed(text, machine) as module:
        return str(module)


def emit(text: str, target: Target, *, as_object: bool, level: int = 2) -> bytes:
    with machine_for(target, level) as machine, parsed(text, machine) as module:
        return generate(module, machine, as_object=as_object)


def generate(module: Any, machine: Any, *, as_object: bool) -> bytes:
    # llvmlite takes one lock around every call. This call has a context and a machine to itself, so it needs none.
    locked = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory
    unlocked = getattr(locked, "_cfn", locked)
    with llvm.ffi.OutputString() as error:
        if not (buffer := unlocked(machine, module, int(as_object), error)):
            raise InternalError(f"LLVM cannot compile generated code: {error}")
    lib = llvm.ffi.lib
    code = ctypes.string_at(lib.LLVMPY_GetBufferStart(buffer), lib.LLVMPY_GetBufferSize(buffer))
    lib.LLVMPY_DisposeMemoryBuffer(buffer)
    return code


@contextmanager
def parsed(text: str, machine: Any) -> Iterator[Any]:
    with llvm.create_context() as context:
        try:
            with llvm.parse_assembly(_header(machine) + text, context) as module:
                module.verify()  # the code generator would end the process instead
                if ALWAYS_INLINE in text:
                    _inline(module, machine)
                    if len(text) <= _SHORT_TEXT and not _FLOAT_TYPE.search(text):
                        run_pipeline(module, machine, 2)
                if "@llvm.coro." in text:  # llvmlite splits coroutines only in a pipeline, and this has little else
                    run_pipeline(module, machine, 0)
                yield module
        except RuntimeError as error:
            raise InternalError(f"LLVM rejects generated code: {error}") from None


@cache
def _header(machine: Any) -> str:
    """After each call into LLVM a thread must wait for the GIL, and these are several."""
    return f'target triple = "{machine.triple}"\ntarget datalayout = "{machine.target_data}"\n'


def _inline(module: Any, machine: Any) -> None:
    """Once the calls are gone, SROA turns the tables of addresses into values, and then the buffers that they named."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_sroa_pass()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    passes.add_jump_threading_pass()  # a resumable loop tests its mode again and again
    passes.add_simplify_cfg_pass()
    passes.add_loop_rotate_pass()
    run_passes(passes, module, machine)


def run_pipeline(module: Any, machine: Any, level: int) -> None:
    """LLVM's usual passes for that level of optimisation."""
    builder = _pass_builder(machine, level)
    _run_once(builder.getModulePassManager(), module, builder)


def run_passes(passes: Any, module: Any, machine: Any) -> None:
    _run_once(passes, module, _pass_builder(machine, 1))


def _run_once(passes: Any, module: Any, builder: Any) -> None:
    """llvmlite never frees a pass manager: `ObjectRef._dispose`, which is empty, hides the real one."""
    try:
        passes.run(module, builder)
    finally:
        llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
        passes.detach()


def _pass_builder(machine: Any, level: int) -> Any:
    return llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=level))


@contextmanager
def machine_for(target: Target, level: int = 2) -> Iterator[Any]:
    """A target machine that no other thread is using."""
    idle = _idle_machines.setdefault((target, level), [])
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target, level)
    try:
        yield machine
    finally:
        idle.append(machine)


def add_spare_machine(target: Target) -> None:
    """So that two threads can compile at once without a wait. A machine builds its tables for its first function."""
    with machine_for(target), machine_for(target) as spare, parsed("define void @f() { ret void }", spare) as module:
        generate(module, spare, as_object=True)


def _new_machine(target: Target, level: int) -> Any:
    initialize()
    # A processor's name implies features that a virtual machine may have switched off.
    is_host = target.cpu == llvm.get_host_cpu_name()
    hidden = [name for name, is_on in host_features().items() if is_host and not is_on]
    features = ",".join([*(f"-{name}" for name in hidden), *(f"+{name}" for name in sorted(target.features))])
    if target.cpu.startswith("znver"):  # at -O2 LLVM schedules Zen's code a second time, and it runs no faster for it
        level = min(level, 1)
    backend = llvm.Target.from_triple(target.triple)
    return backend.create_target_machine(target.cpu, features, opt=level, reloc="pic", codemodel="small")


@cache
def initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def host_features() -> dict[str, bool]:
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:  # LLVM cannot ask every system; the processor's name then implies them
        return {}
