"""A stand-in for NVIDIA's driver library, so that the real cuda-bindings turn our calls into C calls.

A stub library asks this module for each function. Memory and kernels are the simulator's. It must be installed in a
process of its own, before the bindings look for the library.
"""

import ctypes
import re
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p

import numpy as np

from hlo_tools.backend.gpu import ptx
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.errors import HloError
from hlo_tools.runtime.cuda.simulator import Simulator
from tests.backend.backends import simulator_code

STUB = """
void *(*find)(const char *);
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *status) {
  *function = find(name);
  return *function ? 0 : 500;
}
"""
OUT_OF_MEMORY, NO_DEVICE, INVALID_CONTEXT, INVALID_PTX, ILLEGAL_ADDRESS, UNKNOWN = 2, 100, 201, 218, 700, 999
CONTEXT = 0xC0DE
_WORDS = POINTER(c_uint64)

# As in cuda.h. Those after cuCtxPushCurrent need a current context.
SIGNATURES = {
    "cuInit": [c_uint],
    "cuDeviceGetCount": [POINTER(c_int)],
    "cuDeviceGet": [POINTER(c_int), c_int],
    "cuDeviceGetAttribute": [POINTER(c_int), c_int, c_int],
    "cuDevicePrimaryCtxRetain": [_WORDS, c_int],
    "cuCtxPushCurrent": [c_void_p],
    "cuCtxPopCurrent": [_WORDS],
    "cuCtxSynchronize": [],
    "cuModuleLoadDataEx": [_WORDS, c_char_p, c_uint, POINTER(c_int), _WORDS],
    "cuModuleGetFunction": [_WORDS, c_void_p, c_char_p],
    "cuFuncSetAttribute": [c_void_p, c_int, c_int],
    "cuModuleUnload": [c_void_p],
    "cuMemAlloc": [_WORDS, c_size_t],
    "cuMemFree": [c_uint64],
    "cuMemcpyHtoD": [c_uint64, c_void_p, c_size_t],
    "cuMemcpyDtoH": [c_void_p, c_uint64, c_size_t],
    "cuMemcpyDtoD": [c_uint64, c_uint64, c_size_t],
    "cuLaunchKernel": [c_void_p, *[c_uint] * 7, c_void_p, POINTER(_WORDS), c_void_p],
}
_NEED_CONTEXT = list(SIGNATURES)[list(SIGNATURES).index("cuCtxPopCurrent") :]


def _bytes_at(address, size):
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


class MockCuda:
    """`failures` maps a function's name to the status that it is to give."""

    def __init__(self, stub_path):
        self.capability, self.failures = (8, 6), {}
        self.allocations, self.modules, self.functions, self.contexts, self.texts = set(), {}, [None], {}, []
        self.simulator = Simulator(2**20)
        self._callbacks = {name: self._callback(name) for name in SIGNATURES}
        self._find = ctypes.CFUNCTYPE(c_void_p, c_char_p)(
            lambda name: ctypes.cast(self._callbacks.get(name.decode()), c_void_p).value
        )
        self._stub = ctypes.CDLL(stub_path)
        c_void_p.in_dll(self._stub, "find").value = ctypes.cast(self._find, c_void_p).value
        render = ptx.nvptx_text

        def remember(launches):
            self._launches = launches
            return render(launches)

        ptx.nvptx_text = remember

    def _callback(self, name):
        def call(*arguments):
            if name in _NEED_CONTEXT and self._stack()[-1:] != [CONTEXT]:
                return INVALID_CONTEXT
            try:
                return self.failures.get(name) or getattr(self, name)(*arguments) or 0
            except HloError:
                return OUT_OF_MEMORY
            except Exception:
                traceback.print_exc()
                return UNKNOWN

        return ctypes.CFUNCTYPE(c_int, *SIGNATURES[name])(call)

    def _stack(self):
        return self.contexts.setdefault(threading.get_ident(), [])

    def cuInit(self, flags):
        assert flags == 0

    def cuDeviceGetCount(self, count):
        count[0] = 1

    def cuDeviceGet(self, device, ordinal):
        device[0] = ordinal

    def cuDeviceGetAttribute(self, value, attribute, device):
        value[0] = dict(zip((75, 76), self.capability, strict=True))[attribute]

    def cuDevicePrimaryCtxRetain(self, context, device):
        context[0] = CONTEXT

    def cuCtxPushCurrent(self, context):
        self._stack().append(context)

    def cuCtxPopCurrent(self, context):
        context[0] = self._stack().pop()

    def cuCtxSynchronize(self):
        pass

    def cuModuleLoadDataEx(self, module, image, count, options, values):
        given = {options[i]: values[i] for i in range(count)}
        if "compiler" in self.failures:
            assert given[6] > 100
            ctypes.memmove(given[5], b"line 3: no such register\0", 25)
            return INVALID_PTX
        self.texts.append(image.decode())
        assert set(re.findall(r"\.entry (\w+)", image.decode())) == set(self._launches)
        module[0] = len(self.texts)
        self.modules[module[0]] = self._launches, self.simulator.load(simulator_code(self._launches, GpuModel()))

    def cuModuleGetFunction(self, function, module, name):
        function[0] = len(self.functions)
        self.functions.append((module, name.decode()))

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute == 8

    def cuModuleUnload(self, module):
        del self.modules[module]

    def cuMemAlloc(self, address, size):
        assert size
        address[0] = self.simulator.allocate(size)
        self.allocations.add(address[0])

    def cuMemFree(self, address):
        self.simulator.free(address)
        self.allocations.remove(address)

    def cuMemcpyHtoD(self, to, source, size):
        self.simulator.upload(to, _bytes_at(source, size))

    def cuMemcpyDtoH(self, to, source, size):
        self.simulator.download(_bytes_at(to, size), source)

    def cuMemcpyDtoD(self, to, source, size):
        self.simulator.copy(to, source, size)

    def cuLaunchKernel(self, function, *rest):
        *sizes, shared_bytes, stream, parameters, extra = rest
        module, name = self.functions[function]
        launch, entry = (table[name] for table in self.modules[module])
        assert sizes == [launch.blocks, 1, 1, launch.threads, 1, 1] and not (stream or extra)
        assert shared_bytes == launch.config.dynamic_shared_bytes
        count = len(launch.function.parameters)
        if f"{name}_param_{count - 1}" in self.texts[module - 1]:
            entry.launch([parameters[i][0] for i in range(count)])
        else:
            self.simulator.download(table := np.empty(count, np.uint64), parameters[0][0])
            entry.launch(table.tolist())
