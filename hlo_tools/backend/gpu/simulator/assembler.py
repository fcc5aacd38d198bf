"""From the loop IR of launches to the simulator's object code. LLVM compiles on other threads meanwhile."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cache, partial

from hlo_tools.backend.emit.arithmetic.narrow_floats import narrow, widen
from hlo_tools.backend.emit.elements import stored_type
from hlo_tools.backend.emit.math.primitives import from_bits, is_nan, to_bits
from hlo_tools.backend.gpu.device import WARP, GpuModel
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.gpu.simulator import accesses, requests, scheduler
from hlo_tools.backend.gpu.simulator.matrix_rendering import MatrixRenderer
from hlo_tools.backend.interface import Unit
from hlo_tools.backend.llvm.cache import object_code
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import FLOAT, I16, I32, Function
from hlo_tools.backend.target import Target
from hlo_tools.backend.threads import CompilerThreads
from hlo_tools.ir.types import BF16, F16, ElementType
from hlo_tools.runtime.cuda.code import SimulatedKernel, SimulatorCode
from hlo_tools.runtime.cuda.executor import KernelFault
from hlo_tools.runtime.thread_count import thread_count


def _widen(type: ElementType, target: Target) -> Function:
    """A GPU's conversion of a 16-bit float. Not every host has such an instruction, and none gives the GPU's NaN."""
    b = LoopBuilder(target, (I16,))
    wide = widen(b, type, b.cast("bitcast", b.parameters[0], stored_type(type)))
    return b.finish(from_bits(b.select(is_nan(wide), b.constant(I32, 0x7FFFFFFF), to_bits(wide))))


def _narrow(type: ElementType, target: Target) -> Function:
    b = LoopBuilder(target, (FLOAT,))
    (x,) = b.parameters
    return b.finish(b.select(is_nan(x), 0x7FFF, to_bits(narrow(b, type, x))))


_ROUTINES: dict[str, Callable[[Target], Function]] = {  # that kernels call
    "check_private": accesses.check_private,
    "check_region": accesses.check_region,
    "check_anywhere": accesses.check_anywhere,
    "record_access": requests.record_access,
    **{f"widen_{type}": partial(_widen, type) for type in (F16, BF16)},
    **{f"narrow_{type}": partial(_narrow, type) for type in (F16, BF16)},
}
_PLACEHOLDER = "the.kernel"


@contextmanager
def simulator_assembler(device: GpuModel, *, counted: bool = False) -> Iterator[SimulatorAssembler]:
    with CompilerThreads(thread_count()) as threads:
        yield SimulatorAssembler(device, threads, counted)


class SimulatorAssembler:
    def __init__(self, device: GpuModel, threads: CompilerThreads, counted: bool) -> None:
        self._device, self._threads, self._counted = device, threads, counted
        self._kernels: dict[str, SimulatedKernel] = {}
        self._objects: dict[str, Future[bytes]] = {}  # by symbol

    def add(self, unit: Unit) -> None:
        assert isinstance(unit.phase, Launch)
        self.add_launch(unit.name, unit.phase, [fusion.name for fusion in unit.users])

    def add_launch(self, name: str, launch: Launch, fusions: Sequence[str] = ()) -> None:
        """A kernel's symbol is a hash of its text, so that its entry in the disk cache serves any module."""
        _check_limits(name, launch, self._device)
        kernel = MatrixRenderer(counted=self._counted).host_kernel(_PLACEHOLDER, launch.function)
        symbol = f"kernel.{hashlib.sha256(kernel.text.encode()).hexdigest()[:24]}"
        self._kernels[name] = SimulatedKernel(
            symbol, launch.config, kernel.stack_bytes, kernel.accesses, self._counted, fusions
        )
        if symbol not in self._objects:
            text = kernel.text.replace(_PLACEHOLDER, symbol, 1)
            self._objects[symbol] = self._threads.submit(object_code, text, host_target())

    def finish(self) -> SimulatorCode:
        runtime = _runtime_object() if self._kernels else b""
        objects = [code.result() for code in self._objects.values()]
        return SimulatorCode(self._device.memory_bytes, self._kernels, objects, runtime, list(_ROUTINES))


def _check_limits(name: str, launch: Launch, device: GpuModel) -> None:
    """A real driver refuses these launches too."""
    for what, amount, allowed in (
        ("blocks", launch.blocks, range(1, device.max_blocks + 1)),
        ("threads a block", launch.threads, range(WARP, device.threads_per_block + 1, WARP)),
        ("bytes of shared memory", launch.shared_bytes, range(device.max_shared_bytes + 1)),
    ):
        if amount not in allowed:
            steps = f" in steps of {allowed.step}" if allowed.step > 1 else ""
            raise KernelFault(f"{name} has {amount:,} {what}; it may have {allowed[0]} to {allowed[-1]:,}{steps}")


@cache
def _runtime_object() -> bytes:
    target = host_target()
    functions = {name: build(target) for name, build in {**_ROUTINES, "run_blocks": scheduler.run_blocks}.items()}
    return object_code(module_text(functions), target)
