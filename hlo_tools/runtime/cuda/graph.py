"""Building a CUDA graph from commands, and launching it on the addresses of each run.

A program keeps graphs for its last four sets of addresses. Graphs are built without stream capture, so other libraries
of the process can use the GPU meanwhile. Ctrl-C sets a flag that `while` nodes read every millisecond, so an endless
loop leaves the device.
"""

from __future__ import annotations

import ctypes
import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from hlo_tools.ir.types import PRED
from hlo_tools.runtime.commands import Case, Command, Launch, While
from hlo_tools.runtime.cuda.code import LaunchConfig
from hlo_tools.runtime.cuda.gpu import Gpu
from hlo_tools.runtime.cuda.modules import Kernel, own_module
from hlo_tools.runtime.host_driven import Frame

CONDITIONAL_NODES_SINCE = 12080  # the version of CUDA that has `switch` nodes as well as `while` nodes


class LoadedProgram(Protocol):
    """What a graph needs to know of its program."""

    def kernel_of(self, launch: Launch) -> Kernel: ...

    def predecessors(self, launches: Sequence[Launch]) -> Sequence[Sequence[int]]: ...

    def buffer_of(self, slot: int) -> int | None:
        """The position, in a frame's `addresses`, of the buffer that the slot points into."""


class _KernelNode(NamedTuple):
    handle: Any
    parameters: Any  # the driver's structure. It points at `pointers`, and those at the words of the frame's table.
    pointers: ctypes.Array[ctypes.c_void_p]


def word_pointers(frame: Frame, slots: Sequence[int]) -> list[int]:
    """The driver takes the address of each of a kernel's arguments."""
    first = frame.table.buffer_info()[0]
    return [first + 8 * slot for slot in slots]


class GraphInstance:
    """An executable graph for one frame. It holds copies of addresses, so nodes are updated when a buffer has moved."""

    def __init__(self, gpu: Gpu, program: LoadedProgram, commands: Sequence[Command], frame: Frame) -> None:
        self._gpu, self._addresses = gpu, frame.addresses
        cuda = gpu.cuda
        graph = cuda.in_context("cuGraphCreate", 0)
        weakref.finalize(self, cuda.release, "cuGraphDestroy", graph).atexit = False  # updates name its nodes
        built = _Builder(gpu, program, frame)
        with cuda.current():
            built.block(graph, commands, [])
        self._nodes, self._users, self._words, self._stop = built.nodes, built.users, built.words, built.stop
        self._executable = cuda.in_context("cuGraphInstantiate", graph, 0)
        weakref.finalize(self, _destroy, gpu, self._executable, self._stop).atexit = False

    def launch(self, checkpoint: Callable[[], None]) -> None:
        """A graph with a loop is waited for, so that an interrupt can end the loop before anyone has its results."""
        gpu = self._gpu
        try:
            gpu.cuda.in_context("cuGraphLaunch", self._executable, gpu.stream)
            if self._stop is not None:
                gpu.synchronize(checkpoint)
        except BaseException:
            if self._stop is not None:
                self._stop.value = 1  # for good: the frame of a failed run is not used again
            raise

    def update(self, frame: Frame) -> bool:
        """Give the nodes the frame's present addresses. False if the driver refuses; this instance is then useless."""
        old, new, cuda = self._addresses, frame.addresses, self._gpu.cuda
        if old is new:
            return True
        stale = {node for buffer, nodes in self._users.items() if old[buffer] != new[buffer] for node in nodes}
        set_parameters, self._addresses = cuda.api.cuGraphExecKernelNodeSetParams, new
        with cuda.current():
            nodes = (self._nodes[number] for number in stale)
            return not any(set_parameters(self._executable, x.handle, x.parameters)[0] for x in nodes)


def _destroy(gpu: Gpu, executable: object, stop: ctypes.c_uint32 | None) -> None:
    gpu.cuda.release("cuGraphExecDestroy", executable)  # the driver lets a launch of it finish
    if stop is not None and not stop.value:
        gpu.idle_flags.append(stop)


class _Builder:
    """Each method adds nodes that come `after` some others, and gives those that later ones must wait for."""

    def __init__(self, gpu: Gpu, program: LoadedProgram, frame: Frame) -> None:
        self._gpu, self._cuda, self._program, self._frame = gpu, gpu.cuda, program, frame
        self.nodes: list[_KernelNode] = []
        self.users: dict[int, list[int]] = {}  # the numbers of the nodes that take each buffer
        self.words: list[ctypes.c_uint64] = []  # the arguments that are not in the table
        self.stop: ctypes.c_uint32 | None = None  # setting it ends every loop

    def block(self, graph: Any, commands: Sequence[Any], after: list[Any]) -> list[Any]:
        for kind, run in itertools.groupby(commands, type):
            if kind is Launch:
                after = self._launches(graph, list(run), after)
                continue
            for command in run:
                after = self._while(graph, command, after) if kind is While else self._case(graph, command, after)
        return after

    def _launches(self, graph: Any, launches: list[Launch], after: list[Any]) -> list[Any]:
        handles: list[Any] = []
        earlier = self._program.predecessors(launches)
        for launch, numbers in zip(launches, earlier, strict=True):
            kernel = self._program.kernel_of(launch)
            slots = range(launch.slot, launch.slot + kernel.config.arity)
            needed = [handles[number] for number in numbers] or after
            handles.append(self._kernel(graph, kernel, word_pointers(self._frame, slots), slots, needed))
        awaited = set(itertools.chain(*earlier))
        return [handle for number, handle in enumerate(handles) if number not in awaited]

    def _while(self, graph: Any, loop: While, after: list[Any]) -> list[Any]:
        """The condition is there twice: before the node, and at the end of its body."""
        if self.stop is None:
            self.stop = self._gpu.take_flag()
        handle, stop = self._condition_handle(graph), ctypes.addressof(self.stop)
        after = self.block(graph, loop.condition, after)
        after = self._set_condition(graph, "set_while", handle, loop.slot, [stop], after)
        node, (body,) = self._conditional_node(graph, "WHILE", handle, 1, after)
        self._set_condition(
            body, "set_while", handle, loop.slot, [stop], self.block(body, [*loop.body, *loop.condition], [])
        )
        return [node]

    def _case(self, graph: Any, case: Case, after: list[Any]) -> list[Any]:
        handle, count = self._condition_handle(graph), len(case.branches)
        name, more = ("set_if", []) if case.type is PRED else ("set_switch", [count - 1])
        after = self._set_condition(graph, name, handle, case.slot, more, after)
        node, bodies = self._conditional_node(graph, "SWITCH", handle, count, after)
        for body, branch in zip(bodies, case.branches, strict=True):
            self.block(body, branch, [])
        return [node]

    def _condition_handle(self, graph: Any) -> Any:
        return self._cuda.call("cuGraphConditionalHandleCreate", graph, self._cuda.context, 0, 0)

    def _set_condition(
        self, graph: Any, name: str, handle: Any, slot: int, more: list[int], after: list[Any]
    ) -> list[Any]:
        """A kernel of conditions.ptx, which takes the handle, the address in the slot, and `more`."""
        words = [ctypes.c_uint64(value) for value in (int(handle), *more)]
        self.words += words
        first, *rest = map(ctypes.addressof, words)
        pointers = [first, *word_pointers(self._frame, [slot]), *rest]
        kernel = own_module(self._gpu, "conditions").kernel(name, LaunchConfig(1, 1, 0, len(pointers), False))
        return [self._kernel(graph, kernel, pointers, [slot], after)]

    def _conditional_node(
        self, graph: Any, kind: str, handle: Any, count: int, after: list[Any]
    ) -> tuple[Any, list[Any]]:
        """Gives the node and its `count` bodies, which are empty graphs."""
        cuda, parameters = self._cuda, self._cuda.api.CUgraphNodeParams()
        parameters.type = cuda.api.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        conditional = parameters.conditional
        conditional.type = getattr(cuda.api.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        conditional.handle, conditional.size, conditional.ctx = handle, count, cuda.context
        edges = [cuda.api.CUgraphEdgeData() for _ in after]  # ordinary ones
        node = cuda.call(cuda.with_edge_data("cuGraphAddNode"), graph, after, edges, len(after), parameters)
        return node, list(conditional.phGraph_out)

    def _kernel(self, graph: Any, kernel: Kernel, arguments: list[int], slots: Sequence[int], after: list[Any]) -> Any:
        pointers, config = (ctypes.c_void_p * len(arguments))(*arguments), kernel.config
        parameters = self._cuda.api.CUDA_KERNEL_NODE_PARAMS()
        parameters.func, parameters.kernelParams = kernel.function, ctypes.addressof(pointers)
        parameters.gridDimX, parameters.gridDimY, parameters.gridDimZ = config.blocks, 1, 1
        parameters.blockDimX, parameters.blockDimY, parameters.blockDimZ = config.threads, 1, 1
        parameters.sharedMemBytes = config.dynamic_shared_bytes
        handle = self._cuda.call("cuGraphAddKernelNode", graph, after, len(after), parameters)
        for buffer in map(self._program.buffer_of, slots):
            if buffer is not None:
                self.users.setdefault(buffer, []).append(len(self.nodes))
        self.nodes.append(_KernelNode(handle, parameters, pointers))
        return handle
