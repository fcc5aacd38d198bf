"""Runs one elementwise operation over NumPy arrays in generated code, with no fusion or platform around it."""

import ctypes

import numpy as np

import hlo_tools
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import from_stored, literal_element, part_count, stored_type, to_stored
from hlo_tools.backend.llvm.host import host_target
from hlo_tools.backend.llvm.machines import object_code
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.types import type_of
from hlo_tools.runtime.cpu.linker import Library


def kernel_text(op, result_type, types, lanes, target, constants=None):
    """`kernel(count, result, *operands)`, over arrays that hold all real parts and then all imaginary ones."""
    b = LoopBuilder(target, [I64, *[PTR] * (1 + len(types))])
    count, result, *pointers = b.parameters

    def addresses(pointer, type):
        return [b.offset(pointer, count * part + i, stored_type(type)) for part in range(part_count(type))]

    def load(pointer, type):
        return tuple(
            from_stored(b, type, b.load(at, stored_type(type).vector(lanes))) for at in addresses(pointer, type)
        )

    with b.loop(0, count, lanes) as i:
        operands = [load(pointer, type) for pointer, type in zip(pointers, types, strict=True)]
        for number, literal in (constants or {}).items():
            operands[number] = literal_element(b, literal)
        parts = arithmetic.apply(b, op, result_type, types, operands)
        for at, part in zip(addresses(result, result_type), parts, strict=True):
            b.store(at, b.splat(to_stored(b, result_type, part), lanes))
    return module_text({"kernel": b.finish()})


def run_on_simulator(op, result_type, *arrays, arch=""):
    """With a GPU's arithmetic. The operation has no attributes."""
    size, names = arrays[0].size, "xy"[: len(arrays)]
    lines = [f"{names[n]} = {type_of(x.dtype)}[{size}] parameter({n})" for n, x in enumerate(arrays)]
    lines.append(f"ROOT r = {result_type}[{size}] {op.opcode}({', '.join(names)})")
    module = hlo_tools.parse(f"HloModule m\nENTRY main {{ {' '.join(lines)} }}")
    return hlo_tools.compile(module, "cuda-sim", options={"arch": arch}).run(list(arrays))[0]


def run(op, result_type, *arrays, lanes=8, max_isa=""):
    """An operand of rank 0 becomes a scalar constant."""
    target, types = host_target(max_isa), [type_of(x.dtype) for x in arrays]
    constants = {i: Literal.of(types[i], x) for i, x in enumerate(arrays) if x.ndim == 0}
    library = Library([object_code(kernel_text(op, result_type, types, lanes, target, constants), target)], ["kernel"])
    size = max(x.size for x in arrays)
    count = -(-size // lanes) * lanes
    padded = [np.resize(x, count) for x in arrays]
    buffers = [np.empty((part_count(result_type), count), result_type.real.dtype)]
    buffers += [np.stack([x.real, x.imag]) if x.dtype.kind == "c" else x for x in padded]
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.c_void_p] * len(buffers))
    signature(library.address("kernel"))(count, *(x.ctypes.data for x in buffers))
    return np.ascontiguousarray(buffers[0].T).view(result_type.dtype)[:size, 0]
