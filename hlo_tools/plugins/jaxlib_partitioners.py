"""Calling JAX as a module is partitioned: for `custom_partitioning`, and for `jax.debug.inspect_array_sharding`."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable, Sequence
from typing import Any

from jax._src import custom_partitioning
from jax._src.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo import parse_modules
from hlo_tools.formats.text.shardings import read_sharding
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.passes.foreign_partitioners import PerDevice
from hlo_tools.plugins.jaxlib_callbacks import reporting
from hlo_tools.sharding.sharding import Sharding

_jaxlib: Any = xla_client


def inspect_sharding(instr: Instruction, operands: Sequence[Sharding], result: Sharding) -> None:
    """The `backend_config` holds two addresses: that of a function in jaxlib, and that of the Python callback."""
    config, model = _config(instr), _jaxlib.encode_inspect_sharding_callback(inspect_sharding)
    if len(config) != len(model) or config[:8] != model[:8] or len(operands) != 1:
        raise _from_elsewhere(instr)
    callback = ctypes.cast(struct.unpack("PP", config)[1], ctypes.py_object).value
    with reporting("inspect_array_sharding's callback"):
        callback(_sharding(operands[0]))


def partition(instr: Instruction, operands: Sequence[Sharding], result: Sharding) -> PerDevice:
    if _config(instr) not in custom_partitioning._sharding_callbacks:
        raise _from_elsewhere(instr)
    rule: Callable[..., Any] = custom_partitioning._custom_partitioning_partition
    given = [_shape(x.shape) for x in instr.operands], list(map(_sharding, operands))
    with reporting("the rule of custom_partitioning"):
        bytecode, taken, gives = rule(*given, _shape(instr.shape), _sharding(result), _config(instr))
    with mlir.make_ir_context():
        text = ir.Module.parse(bytecode).operation.get_asm()
    module = next(parse_modules(str(text), "<partition rule>"))
    return PerDevice(module.entry, [read_sharding(str(x)) for x in taken], read_sharding(str(gives)))


def _config(instr: Instruction) -> bytes:
    return instr.backend_config.encode(errors="surrogateescape")


def _from_elsewhere(instr: Instruction) -> HloError:
    return HloError(f"%{instr.name} names a Python function that this process does not have", place=instr.place)


def _shape(shape: Shape) -> Any:
    if isinstance(shape, TupleShape):
        return _jaxlib.Shape.tuple_shape(list(map(_shape, shape.elements)))
    return _jaxlib.Shape.array_shape(shape.dtype, shape.dims)


def _sharding(sharding: Sharding) -> Any:
    return _jaxlib.HloSharding.from_string(str(sharding))
