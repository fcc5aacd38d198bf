"""Finding out what the installed jaxlib lacks on a backend, by compiling a small module that needs only that."""

from __future__ import annotations

from functools import cache

import numpy as np

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.text import parse_module
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op, Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.passes.inlining import drop_unused_computations
from hlo_tools.platforms.xla import pjrt
from hlo_tools.platforms.xla.gpu_targets import Backend, GpuTarget
from hlo_tools.runtime.distributed.devices import Grid

_NO_DUMPS = {"xla_dump_hlo_module_re": "^$"}  # whatever XLA_FLAGS says

# These cannot be compiled by themselves, so an example stands for each. It is the rest of an entry that has `x`.
_EXAMPLES: dict[type[Op], str] = {
    ops.AsyncStart: "s = ((f32[2]), f32[2]) async-start(x), calls=negate  ROOT y = f32[2] async-done(s)",
    ops.CopyStart: "s = (f32[2], f32[2], u32[]) copy-start(x)  ROOT y = f32[2] copy-done(s)",
    ops.CollectiveBroadcast: "ROOT y = f32[2] collective-broadcast(x), replica_groups={}",
    ops.CollectiveReduce: "ROOT y = f32[2] collective-reduce(x), replica_groups={}, to_apply=add",
    ops.Domain: 'ROOT y = f32[2] domain(x), domain={kind="sharding", entry={replicated}, exit={replicated}}',
    ops.RaggedAllToAll: "n = s64[1] constant({0})  ROOT y = f32[2] ragged-all-to-all(x, x, n, n, n, n)",
    ops.Scan: "z = f32[] constant(0)  ROOT y = (f32[2], f32[]) scan(x, z), dimensions={0}, num_carries=1, to_apply=sum",
}
_CALLEES = """
negate { x = f32[2] parameter(0)  ROOT y = f32[2] negate(x) }
add { x = f32[] parameter(0)  y = f32[] parameter(1)  ROOT z = f32[] add(x, y) }
sum { x = f32[] parameter(0)  y = f32[] parameter(1)  z = f32[] add(x, y)  ROOT t = (f32[], f32[]) tuple(z, z) }
"""


def lacks(backend: Backend, instr: Instruction) -> bool:
    """Each answer is kept for the life of the process."""
    if crashes(backend, instr):
        return True
    if isinstance(instr.op, ops.Compare):
        return not _keeps_weak_order("cpu" if isinstance(backend, GpuTarget) else backend)  # this probe has to run
    if type(instr.op) in _EXAMPLES:
        return not _compiles_example(backend, _EXAMPLES[type(instr.op)])
    return not _compiles_alone(backend, instr.op, _small_shapes(instr))


def crashes(backend: Backend, instr: Instruction) -> bool:
    """Whether it is a form that no jaxlib is known to have, and on which some end the process. It is never probed."""
    match instr.op:
        case ops.Asinh() | ops.Acosh() | ops.Atanh() | ops.BitcastConvert():
            return instr.array.type.is_complex
        case ops.DotGeneral():  # a jaxlib that does not know its attributes would skip them
            return True
        case ops.RaggedAllToAll():
            return backend == "cpu"
    return False


def _small_shapes(instr: Instruction) -> tuple[ArrayShape, ...]:
    """Of the result and the operands. The dimensions that an op only maps over make no difference, so they shrink."""
    arrays = [x.array for x in (instr, *instr.operands)]
    if instr.op.traits & Trait.ELEMENTWISE or isinstance(instr.op, ops.BitcastConvert):
        mapped = min(x.rank for x in arrays)
        return tuple(ArrayShape(x.type, (2, *x.dims[mapped:])) for x in arrays)
    return tuple(ArrayShape(x.type, x.dims) for x in arrays)


@cache
def _compiles_alone(backend: Backend, op: Op, shapes: tuple[ArrayShape, ...]) -> bool:
    b = Builder(Computation("main"))
    root = b.emit(op, *map(b.parameter, shapes[1:]), shape=shapes[0])
    return _compiled(backend, Module("probe", b.finish(root))) is not None


@cache
def _compiles_example(backend: Backend, example: str) -> bool:
    return _compiled(backend, _module_of(example)) is not None


@cache
def _keeps_weak_order(backend: Backend) -> bool:
    """A jaxlib that does not know the field skips it, and compares in the partial order, where no NaN is equal."""
    program = _compiled(backend, _module_of("ROOT y = pred[2] compare(x, x), direction=EQ, order=WEAK"))
    return program is not None and bool(program.run([[np.full(2, np.nan, np.float32)]])[0][0].all())


def _module_of(example: str) -> Module:
    return parse_module(f"HloModule probe {_CALLEES} ENTRY main {{ x = f32[2] parameter(0)  {example} }}", "<probe>")


def _compiled(backend: Backend, module: Module) -> pjrt.PjrtExecutable | None:
    drop_unused_computations(module)
    module.name_uniquely()
    try:
        return pjrt.PjrtExecutable(module.to_proto_bytes(), backend, _NO_DUMPS, Grid(1, 1), shardy=False)
    except UnsupportedError:
        return None
