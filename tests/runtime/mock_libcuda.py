"""A stand-in for NVIDIA's driver library, so that the real cuda-bindings turn our calls into C calls.

A stub library asks this module for each function. Memory and kernels are the simulator's. Work in a stream is put off
until someone waits for it. Misuse fails an assertion, which is printed and gives CUDA_ERROR_UNKNOWN. It must be
installed in a process of its own, before the bindings look for the library.
"""

import ctypes
import itertools
import re
import subprocess
import threading
import time
import traceback
from collections import Counter, deque
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_uint, c_uint64, c_void_p
from dataclasses import dataclass, field

import numpy as np

from hlo_tools.backend.gpu import ptx
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.errors import HloError
from hlo_tools.runtime.cuda.code import LaunchConfig
from hlo_tools.runtime.cuda.simulator import Simulator
from tests.backend.backends import simulator_code
from tests.runtime import mock_graphs
from tests.runtime.mock_graphs import Condition, Executable, Graph, Node

STUB = """
void *(*find)(const char *, int);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
  *function = find(name, version);
  return *function ? 0 : 500;
}
"""
INVALID_VALUE, OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX = 1, 2, 100, 201, 218
NOT_READY, ILLEGAL_ADDRESS, DRIVER_MISMATCH, UNKNOWN = 600, 700, 803, 999
CONTEXT = 0xC0DE
_WORDS, _INTS = POINTER(c_uint64), POINTER(c_int)
_STEPS_IN_A_QUERY = 50
_NEWEST_VERSION = 13000  # a later variant of a function may have other parameters


class LaunchAttribute(ctypes.Structure):
    _fields_ = (("id", c_int), ("value", c_uint64 * 8))


class LaunchParams(ctypes.Structure):
    _fields_ = (
        ("sizes", c_uint * 7),
        ("stream", c_void_p),
        ("attributes", POINTER(LaunchAttribute)),
        ("count", c_uint),
    )


# As in cuda.h. Those after cuCtxPushCurrent need a current context.
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDriverGetVersion": [_INTS],
    "cuGetErrorString": [c_int, _WORDS],
    "cuDeviceGetCount": [_INTS],
    "cuDeviceGet": [_INTS, c_int],
    "cuDeviceGetAttribute": [_INTS, c_int, c_int],
    "cuDeviceGetName": [c_void_p, c_int, c_int],
    "cuDeviceTotalMem": [_WORDS, c_int],
    "cuDevicePrimaryCtxRetain": [_WORDS, c_int],
    "cuCtxSetCurrent": [c_void_p],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [_WORDS],
    "cuCtxSynchronize": [],
    "cuCtxRecordEvent": [c_void_p, c_void_p],
    "cuCtxWaitEvent": [c_void_p, c_void_p],
    "cuStreamCreate": [_WORDS, c_uint],
    "cuStreamQuery": [c_void_p],
    "cuStreamSynchronize": [c_void_p],
    "cuStreamWaitEvent": [c_void_p, c_void_p, c_uint],
    "cuLaunchHostFunc": [c_void_p, ctypes.CFUNCTYPE(None, c_void_p), c_void_p],
    "cuEventCreate": [_WORDS, c_uint],
    "cuEventRecord": [c_void_p, c_void_p],
    "cuEventQuery": [c_void_p],
    "cuEventElapsedTime": [POINTER(c_float), c_void_p, c_void_p],
    "cuEventDestroy": [c_void_p],
    "cuModuleLoadDataEx": [_WORDS, c_char_p, c_uint, _INTS, _WORDS],
    "cuModuleGetFunction": [_WORDS, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuModuleUnload": [c_void_p],
    "cuMemAlloc": [_WORDS, c_size_t],
    "cuMemFree": [c_uint64],
    "cuMemHostAlloc": [_WORDS, c_size_t, c_uint],
    "cuPointerGetAttributes": [c_uint, _INTS, POINTER(POINTER(c_uint)), c_uint64],
    "cuMemcpyHtoDAsync": [c_uint64, c_void_p, c_size_t, c_void_p],
    "cuMemcpyDtoHAsync": [c_void_p, c_uint64, c_size_t, c_void_p],
    "cuMemcpyDtoDAsync": [c_uint64, c_uint64, c_size_t, c_void_p],
    "cuLaunchKernelEx": [POINTER(LaunchParams), c_void_p, POINTER(_WORDS), c_void_p],
    "cuGraphCreate": [_WORDS, c_uint],
    "cuGraphAddKernelNode": [_WORDS, c_void_p, _WORDS, c_size_t, POINTER(mock_graphs.KernelNodeParams)],
    "cuGraphAddNode": [_WORDS, c_void_p, _WORDS, c_void_p, c_size_t, POINTER(mock_graphs.ConditionalNodeParams)],
    "cuGraphAddDependencies": [c_void_p, _WORDS, _WORDS, POINTER(mock_graphs.EdgeData), c_size_t],
    "cuGraphConditionalHandleCreate": [_WORDS, c_void_p, c_void_p, c_uint, c_uint],
    "cuGraphInstantiateWithFlags": [_WORDS, c_void_p, c_uint64],
    "cuGraphExecKernelNodeSetParams": [c_void_p, c_void_p, POINTER(mock_graphs.KernelNodeParams)],
    "cuGraphLaunch": [c_void_p, c_void_p],
    "cuGraphExecDestroy": [c_void_p],
    "cuGraphDestroy": [c_void_p],
}
_NEED_CONTEXT = set(list(SIGNATURES)[list(SIGNATURES).index("cuCtxPopCurrent") :])


def build_stub(folder):
    """The path of the library for `MockCuda`. It needs Linux and a C compiler."""
    stub = f"{folder}/libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", stub, "-x", "c", "-"]
    subprocess.run(command, input=STUB, text=True, check=True)
    return stub


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _once(function, *arguments):
    function(*arguments)
    yield


class Stream:
    """All streams share one queue, in the order of the calls: that is one of the orders that a GPU may choose."""


@dataclass
class Event:
    is_timed: bool
    is_pending: bool = False
    seconds: float | None = None


@dataclass
class Module:
    text: str
    kernels: dict  # by name: a launch's configuration, or None if any will do, and what runs it
    handles: list = field(default_factory=list)
    is_loaded: bool = True


class Function:
    def __init__(self, module, name):
        self.module, self.most_dynamic_bytes = module, 49152
        self.config, self._run = module.kernels[name]
        parameters, self.text = re.search(rf"\.entry {name}\(([^)]*)\)(.*?)\n}}", module.text, re.DOTALL).groups()
        self.arity = parameters.count(".param")

    def call(self, sizes, arguments):
        """The driver copies the arguments at once."""
        if config := self.config:
            assert list(sizes) == [config.blocks, 1, 1, config.threads, 1, 1, config.dynamic_shared_bytes]
        assert sizes[6] <= self.most_dynamic_bytes
        return self, ([arguments[i][0] for i in range(self.arity)], sizes[0] * sizes[3])

    def run(self, arguments):
        assert self.module.is_loaded
        self._run(*arguments)


class MockCuda:
    """`failures` maps a function's name to the status that it is to give. `calls` counts each function's calls."""

    def __init__(self, stub_path, memory_bytes=2**22):
        self.capability, self.version, self.failures, self.calls = (8, 6), 13000, {}, Counter()
        self.objects, self.allocations, self.contexts, self.texts, self.queue = {}, set(), {}, [], deque()
        self.simulator, self.memory_bytes = Simulator(memory_bytes), memory_bytes
        self._handles, self._page_locked, self._kept = itertools.count(0x100), [], []
        self._lock = threading.RLock()  # a finalizer may call the driver at any time
        self._nanoseconds = 0  # the clock that kernels read. Each kernel or copy takes a microsecond.
        self._callbacks = {name: self._callback(name) for name in SIGNATURES}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p, c_int)(self._address_of)
        self._stub = ctypes.CDLL(stub_path)
        c_void_p.in_dll(self._stub, "find").value = ctypes.cast(self._find, c_void_p).value
        render = ptx.nvptx_text

        def remember(launches, *others):
            self._launches = launches
            return render(launches, *others)

        ptx.nvptx_text = remember

    def _address_of(self, name, version):
        if name == b"cuGetProcAddress":  # the bindings for CUDA 12 look even this up
            return ctypes.cast(self._stub.cuGetProcAddress_v2, c_void_p).value
        callback = self._callbacks.get(name.decode()) if version <= _NEWEST_VERSION else None
        return ctypes.cast(callback, c_void_p).value

    def _callback(self, name):
        def call(*arguments):
            if name in _NEED_CONTEXT and self._stack()[-1:] != [CONTEXT]:
                return INVALID_CONTEXT
            try:
                with self._lock:
                    self.calls[name] += 1
                    return self.failures.get(name) or getattr(self, name)(*arguments) or 0
            except Exception:
                traceback.print_exc()
                return UNKNOWN

        return ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])(call)

    def _stack(self):
        return self.contexts.setdefault(threading.get_ident(), [])

    def _new(self, value, owner=None):
        handle = next(self._handles)
        self.objects[handle] = value
        if owner:
            owner.handles.append(handle)
        return handle

    def _get(self, handle, kind):
        assert isinstance(self.objects.get(handle), kind), f"{handle} is no {kind.__name__}"
        return self.objects[handle]

    def _delete(self, handle):
        for owned in getattr(self.objects.pop(handle), "handles", ()):
            self._delete(owned)

    def _enqueue(self, stream, work):
        self._get(stream, Stream)  # never the default stream, which would hold up other libraries
        self.queue.append(work)

    def _advance(self, steps=None):
        for _ in itertools.repeat(None) if steps is None else range(steps):
            if not self.queue:
                break
            if next(self.queue[0], self) is self:
                self.queue.popleft()

    # The device and its context

    def cuInit(self, flags):
        assert flags == 0

    def cuDriverGetVersion(self, version):
        version[0] = self.version

    def cuGetErrorString(self, status, text):
        self._kept.append(ctypes.create_string_buffer(b"the driver's text for %d" % status))
        text[0] = ctypes.addressof(self._kept[-1])

    def cuDeviceGetCount(self, count):
        count[0] = 1

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    @property
    def _most_shared_bytes(self):
        return {(8, 0): 166912, (9, 0): 232448}.get(self.capability, 101376)

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = {75: self.capability[0], 76: self.capability[1], 97: self._most_shared_bytes}[attribute]

    def cuDeviceGetName(self, name, size, device):
        ctypes.memmove(name, b"Mock GPU\0", 9)

    def cuDeviceTotalMem(self, size, device):
        size[0] = self.memory_bytes

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def cuCtxSetCurrent(self, context):
        self._stack()[-1:] = [context]

    def cuCtxPushCurrent(self, context):
        self._stack().append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self._stack().pop()

    def cuCtxSynchronize(self):
        self._advance()

    # Streams and events

    def cuStreamCreate(self, stream, flags):
        assert flags == 1, "a blocking stream waits for the default one"
        stream[0] = self._new(Stream())

    def cuStreamQuery(self, stream):
        self._get(stream, Stream)
        return NOT_READY if self.queue else 0

    def cuStreamSynchronize(self, stream):
        self._get(stream, Stream)
        self._advance()

    def cuLaunchHostFunc(self, stream, function, argument):
        self._enqueue(stream, _once(function, argument))

    def cuEventCreate(self, event, flags):
        event[0] = self._new(Event(is_timed=not flags & 2))

    def cuEventRecord(self, event, stream):
        self._get(stream, Stream)
        self.cuCtxRecordEvent(CONTEXT, event)

    def cuCtxRecordEvent(self, context, event):
        assert context == CONTEXT
        event = self._get(event, Event)
        event.is_pending = True
        self.queue.append(_once(lambda: vars(event).update(is_pending=False, seconds=time.perf_counter())))

    def cuStreamWaitEvent(self, stream, event, flags):
        self._get(stream, Stream)
        self.cuCtxWaitEvent(CONTEXT, event)

    def cuCtxWaitEvent(self, context, event):
        event = self._get(event, Event)
        assert context == CONTEXT and (event.is_pending or event.seconds), "the event was never recorded"

    def cuEventQuery(self, event):
        self._advance(_STEPS_IN_A_QUERY)
        return NOT_READY if self._get(event, Event).is_pending else 0

    def cuEventElapsedTime(self, milliseconds, *events):
        start, end = (self._get(event, Event) for event in events)
        if start.is_pending or end.is_pending:
            return NOT_READY
        assert start.is_timed and end.is_timed
        milliseconds[0] = (end.seconds - start.seconds) * 1e3

    def cuEventDestroy(self, event):
        self._get(event, Event)
        self._delete(event)

    # Code

    def cuModuleLoadDataEx(self, module, image, count, options, values):
        given = {options[i]: values[i] for i in range(count)}
        if "compiler" in self.failures:
            assert given[6] > 100
            ctypes.memmove(given[5], b"line 3: no such register\0", 25)
            return INVALID_PTX
        text = image.decode()
        names = re.findall(r"\.entry (\w+)", text)
        if all(hasattr(self, f"_kernel_{name}") for name in names):
            kernels = {name: (None, getattr(self, f"_kernel_{name}")) for name in names}
        else:
            assert set(names) == set(self._launches)
            self.texts.append(text)
            loaded = self.simulator.load(simulator_code(self._launches, GpuModel(shared_bytes=2**20)))
            kernels = {name: self._simulated(self._launches[name].config, loaded[name]) for name in names}
        module[0] = self._new(Module(text, kernels))

    def _simulated(self, config: LaunchConfig, kernel):
        def run(arguments, threads):
            self._nanoseconds += 1000
            kernel.launch(
                self._read(arguments[0], np.uint64, config.arity).tolist() if config.takes_table else arguments
            )

        return config, run

    def _read(self, address, dtype, count=1):
        self.simulator.download(values := np.empty(count, dtype), address)
        return values

    def cuModuleGetFunction(self, function, module, name):
        module = self._get(module, Module)
        function[0] = self._new(Function(module, name.decode()), module)

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8 and value <= self._most_shared_bytes
        self._get(function, Function).most_dynamic_bytes = value

    def cuModuleUnload(self, module):
        self._get(module, Module).is_loaded = False
        self._delete(module)

    def cuLaunchKernelEx(self, launch, function, arguments, extra):
        launch, function = launch[0], self._get(function, Function)
        assert not extra
        for attribute in launch.attributes[: launch.count] if launch.count else ():
            assert (attribute.id, attribute.value[0]) == (6, 1)
            self._check_early_start(function)
        self._enqueue(launch.stream, _once(function.run, function.call(launch.sizes, arguments)[1]))

    def _check_early_start(self, function):
        """A kernel that may start before the previous one has ended must wait before it touches memory."""
        before, found, _ = function.text.partition("griddepcontrol.wait")
        assert self.capability >= (9, 0) and found and not re.search(r"\b(ld|st|atom|red|cp)\.(?!param)", before)

    # The executor's own kernels, as in support.ptx and conditions.ptx

    def _kernel_copy_bytes(self, arguments, threads):
        source, target, size = arguments
        self._nanoseconds += 1000
        assert source % 16 == target % 16 == 0 and 16 * threads >= size
        if source != target:
            self.simulator.copy(target, source, size)

    def _kernel_lap(self, arguments, threads):
        self._nanoseconds += 700
        (address, counter), now = arguments, self._nanoseconds
        words = self._read(address, np.int64, 2 * counter + 4)
        words[-2:] += now - words[0], 1
        words[0] = now
        self.simulator.upload(address, words)

    def _kernel_set_while(self, arguments, threads):
        condition, predicate, stop = arguments
        assert self._is_page_locked(stop)
        self.objects[condition].value = int(self._read(predicate, np.uint8)[0] and not c_uint.from_address(stop).value)

    def _kernel_set_if(self, arguments, threads):
        self.objects[arguments[0]].value = int(not self._read(arguments[1], np.uint8)[0])

    def _kernel_set_switch(self, arguments, threads):
        self.objects[arguments[0]].value = min(int(self._read(arguments[1], np.uint32)[0]), arguments[2])

    # Memory

    def cuMemAlloc(self, address, size):
        assert size
        try:
            address[0] = self.simulator.allocate(size)
        except HloError:
            return OUT_OF_MEMORY
        self.allocations.add(address[0])

    def cuMemFree(self, address):
        """It does not wait, so work that still uses the memory faults."""
        self.allocations.remove(address)
        self.simulator.free(address)

    def cuMemHostAlloc(self, address, size, flags):
        self._page_locked.append(np.full(size, 0xFF, np.uint8))
        address[0] = self._page_locked[-1].ctypes.data

    def _is_page_locked(self, address):
        return any(0 <= address - block.ctypes.data < block.size for block in self._page_locked)

    def cuPointerGetAttributes(self, count, attributes, values, address):
        assert (count, attributes[0]) == (1, 2)
        values[0][0] = self._is_page_locked(address)

    def cuMemcpyHtoDAsync(self, to, source, size, stream):
        data = _bytes_at(source, size)
        self._enqueue(stream, _once(self.simulator.upload, to, data if self._is_page_locked(source) else data.copy()))

    def cuMemcpyDtoHAsync(self, to, source, size, stream):
        self._enqueue(stream, _once(self.simulator.download, _bytes_at(to, size), source))

    def cuMemcpyDtoDAsync(self, to, source, size, stream):
        self._enqueue(stream, _once(self.simulator.copy, to, source, size))

    # Graphs

    def cuGraphCreate(self, graph, flags):
        graph[0] = self._new(Graph())

    def _add_node(self, node, graph, after, count, **fields):
        graph, after = self._get(graph, Graph), [self._get(after[i], Node) for i in range(count)]
        assert all(x.graph is graph for x in after) and len(set(after)) == count
        graph.nodes.append(Node(graph, after, **fields))
        node[0] = self._new(graph.nodes[-1], graph)

    def _node_call(self, parameters):
        assert not parameters.extra
        return self._get(parameters.function, Function).call(parameters.sizes, parameters.arguments)

    def cuGraphAddKernelNode(self, node, graph, after, count, parameters):
        self._add_node(node, graph, after, count, call=self._node_call(parameters[0]))

    def cuGraphAddNode(self, node, graph, after, edges, count, parameters):
        parameters, owner = parameters[0], self._get(graph, Graph)
        condition = self.objects[parameters.condition]
        assert self.version >= 12080 and not any(ctypes.string_at(edges, 8 * count)) and parameters.context == CONTEXT
        assert (
            parameters.node_type == mock_graphs.CONDITIONAL_NODE and condition.graph is owner and not condition.is_used
        )
        assert parameters.type == mock_graphs.SWITCH or (parameters.type, parameters.size) == (mock_graphs.WHILE, 1)
        condition.is_used, bodies = True, [Graph(is_body=True) for _ in range(parameters.size)]
        parameters.bodies = handles = (c_uint64 * len(bodies))(*(self._new(body, owner) for body in bodies))
        self._kept.append(handles)
        self._add_node(node, graph, after, count, type=parameters.type, condition=condition, bodies=bodies)

    def cuGraphAddDependencies(self, graph, sources, targets, edges, count):
        for i in range(count):
            source, target = self._get(sources[i], Node), self._get(targets[i], Node)
            assert source.graph is target.graph is self._get(graph, Graph) and source not in target.after
            if edges and (edges[i].type or edges[i].from_port):
                assert (edges[i].type, edges[i].from_port) == (1, 1) and source.call
                self._check_early_start(target.call[0])
            target.after.append(source)

    def cuGraphConditionalHandleCreate(self, handle, graph, context, default, flags):
        assert context == CONTEXT and not flags
        handle[0] = self._new(Condition(self._get(graph, Graph)))  # launches in flight may outlive the graph

    def cuGraphInstantiateWithFlags(self, executable, graph, flags):
        assert not (flags or self._get(graph, Graph).is_body)
        executable[0] = self._new(Executable(self.objects[graph]))

    def cuGraphExecKernelNodeSetParams(self, executable, node, parameters):
        calls, node = self._get(executable, Executable).calls, self._get(node, Node)
        assert node in calls
        calls[node] = self._node_call(parameters[0])

    def cuGraphLaunch(self, executable, stream):
        self._enqueue(stream, self._get(executable, Executable).work())

    def cuGraphExecDestroy(self, executable):
        self._get(executable, Executable)
        self._delete(executable)

    def cuGraphDestroy(self, graph):
        assert not self._get(graph, Graph).is_body
        self._delete(graph)
