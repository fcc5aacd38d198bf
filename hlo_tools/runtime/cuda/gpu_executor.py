"""The executor for a real GPU. It is host-driven, but launches a CUDA graph for each run of kernels."""

from __future__ import annotations

import ctypes
import warnings
from collections.abc import Sequence

import numpy as np

from hlo_tools.errors import InternalError
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.runtime.commands import Launch
from hlo_tools.runtime.cuda.code import LaunchConfig, PtxCode
from hlo_tools.runtime.cuda.dependencies import accesses_of, predecessors
from hlo_tools.runtime.cuda.executor import environment_says
from hlo_tools.runtime.cuda.gpu import Gpu, shared_gpu
from hlo_tools.runtime.cuda.graph import CONDITIONAL_NODES_SINCE, GraphInstance, word_pointers
from hlo_tools.runtime.cuda.graph_plan import Graph, GraphPlanner
from hlo_tools.runtime.cuda.modules import Kernel, load_kernels, own_module
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.distributed.devices import Device
from hlo_tools.runtime.host_driven import Frame, HostDrivenExecutor, buffer_number
from hlo_tools.runtime.program import COPY, LAP, Program, Space

_COPY_THREADS, _COPY_THREAD_BYTES = 256, 16


def load_on_gpu(program: Program[PtxCode]) -> GpuExecutor:
    return GpuExecutor(program, shared_gpu())


class GpuExecutor(HostDrivenExecutor):
    """`stopwatch` is the address of the counters of a profiled program."""

    def __init__(self, program: Program[PtxCode], gpu: Gpu, stopwatch: int = 0) -> None:
        self._gpu, self._kernels = gpu, load_kernels(gpu, program.code)
        super().__init__(program, gpu, {})
        for slot, (space, _) in enumerate(program.table):
            if space == Space.STOPWATCH:
                self._fixed_table[slot] = stopwatch
        self._written = frozenset(program.written_slots)
        on_host = {name for name, config in program.code.launches.items() if config.takes_table}
        planner = GraphPlanner(on_host, conditional_nodes=gpu.cuda.version >= CONDITIONAL_NODES_SINCE)
        if not environment_says("HLO_TOOLS_CUDA_GRAPHS", "on", "off"):
            self._commands = planner.plan(self._commands)
        self._refused: set[Graph] = set()

    def kernel_of(self, launch: Launch) -> Kernel:
        if launch.function == COPY:
            blocks = ceil_div(self.program.table[launch.slot + 2].position, _COPY_THREADS * _COPY_THREAD_BYTES)
            return own_module(self._gpu, "support").kernel(COPY, LaunchConfig(blocks, _COPY_THREADS, 0, 3, False))
        if launch.function == LAP:
            return own_module(self._gpu, "support").kernel(LAP, LaunchConfig(1, 1, 0, 2, False))
        return self._kernels[launch.function]

    def predecessors(self, launches: Sequence[Launch]) -> Sequence[Sequence[int]]:
        if self.program.timed:  # each kernel is timed by itself
            return [[number - 1] if number else [] for number in range(len(launches))]
        slots = (range(x.slot, x.slot + self.kernel_of(x).config.arity) for x in launches)
        return predecessors([list(accesses_of(self.program, own, self._written)) for own in slots])

    def buffer_of(self, slot: int) -> int | None:
        return buffer_number(self.program, slot)

    def _launch(self, command: Launch | Graph, frame: Frame, device: Device | None) -> None:
        prepared = frame.prepared.get(command)
        if not isinstance(command, Graph):
            if not prepared:
                prepared = frame.prepared[command] = _SingleLaunch(
                    self._gpu, self.kernel_of(command), command.slot, frame
                )
            prepared.launch(frame)
            return
        if not (prepared and prepared.update(frame)):
            prepared = frame.prepared[command] = self._instantiate(command, frame)
        if prepared:
            prepared.launch(device.checkpoint if device else _no_checkpoint)
        else:
            self._walk(command.commands, frame, None, device)

    def _instantiate(self, graph: Graph, frame: Frame) -> GraphInstance | None:
        """None if the driver refuses the graph. The host can always drive its commands instead."""
        if graph in self._refused:
            return None
        try:
            return GraphInstance(self._gpu, self, graph.commands, frame)
        except InternalError as error:
            self._gpu.synchronize()  # if an earlier kernel has faulted, this raises that
            self._refused.add(graph)
            message = f"a part of {self.program.name} runs without a CUDA graph, as {error}; please report this"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None


def _no_checkpoint() -> None:
    """Only Ctrl-C ends the run of a single device."""


class _SingleLaunch:
    """A kernel outside any graph. The driver reads its arguments from the frame's table, at each launch."""

    def __init__(self, gpu: Gpu, kernel: Kernel, slot: int, frame: Frame) -> None:
        config, self._gpu, self._function = kernel.config, gpu, kernel.function
        self._slots = slice(slot, slot + config.arity)
        pointers = word_pointers(frame, range(slot, slot + config.arity))
        self._table = DeviceBuffer(gpu, 8 * config.arity) if config.takes_table else None
        if self._table:
            self._table_address = ctypes.c_uint64(self._table.address)
            pointers = [ctypes.addressof(self._table_address)]
        self._pointers = (ctypes.c_void_p * len(pointers))(*pointers)
        self._config = launch = gpu.cuda.api.CUlaunchConfig()
        launch.gridDimX, launch.gridDimY, launch.gridDimZ = config.blocks, 1, 1
        launch.blockDimX, launch.blockDimY, launch.blockDimZ = config.threads, 1, 1
        launch.sharedMemBytes, launch.hStream = config.dynamic_shared_bytes, gpu.stream

    def launch(self, frame: Frame) -> None:
        if self._table:  # the stream orders each upload after the previous launch
            self._gpu.upload(self._table.address, np.array(frame.table[self._slots], np.uint64))
        self._gpu.cuda.in_context("cuLaunchKernelEx", self._config, self._function, ctypes.addressof(self._pointers), 0)
