"""Preparing a module for jaxlib, which converts it to StableHLO and back before XLA compiles it.

An entry with tokens or dynamic sizes is wrapped, so that it takes and gives static arrays. On any backend but the CPU,
other ops stand in for `copy`, `add-dependency` and an `all-to-all` of a tuple, since a plugin takes only portable
StableHLO.
"""

from __future__ import annotations

from collections.abc import Iterator

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, TupleShape
from hlo_tools.ir.sharding_annotations import CONSTRAINT
from hlo_tools.ir.types import S32
from hlo_tools.options import Options
from hlo_tools.passes.driver import run_pipeline
from hlo_tools.passes.expand.lapack_calls import unmark_lapack_calls
from hlo_tools.passes.inlining import drop_unused_computations, inline
from hlo_tools.passes.stablehlo.rewrites import exchange_stacked, exchanges_tuple, list_all_to_all_groups

_DESPECIALIZED = (
    "XLA takes no fusions or bitcasts from Python, so the module went through despecializer (with defuser) "
    "and bitcast-decomposer first, and XLA optimises it anew"
)


def prepare(module: Module) -> list[str]:
    """Edit the module, and give remarks on the edits that may hide a fault or cause one."""
    remarks = []
    drop_unused_computations(module)
    for instr in module.instructions():
        if isinstance(instr.op, (ops.Infeed, ops.Outfeed)):  # it would wait for ever
            message = f"{instr.op.opcode} %{instr.name}: jaxlib gives no access to XLA's feeds"
            raise UnsupportedError(message, place=instr.place)
    if any(isinstance(instr.op, (ops.Fusion, ops.Bitcast)) for instr in module.instructions()):
        # Layouts stay: XLA assigns them anew, but that of a custom call's result says how its library writes it.
        run_pipeline(module, ["bitcast-decomposer", "despecializer"], Options())
        remarks.append(_DESPECIALIZED)
    unmark_lapack_calls(module)
    parameters, result = module.entry.signature
    if not all(isinstance(x, ArrayShape) and not x.dynamic for _, x in TupleShape((*parameters, result)).leaves()):
        pass_static_arrays(module)
    for computation in module.computations():
        if computation.name == "main" and computation is not module.entry:  # jaxlib would take it for the entry
            computation.name = "main.callee"
    return remarks


def make_portable(module: Module) -> None:
    """A PJRT plugin takes only portable StableHLO: no `copy`, `add-dependency` or `all-to-all` of a tuple."""
    for computation in module.computations():
        for instr in list(computation):
            if isinstance(instr.op, ops.Copy | ops.AddDependency):
                computation.update(instr, op=_identity_for(instr), operands=instr.operands[:1])
            elif exchanges_tuple(instr):
                computation.replace(instr, exchange_stacked(instr, Builder(computation, instr)))
    list_all_to_all_groups(module)
    module.name_uniquely()


def _identity_for(instr: Instruction) -> Op:
    if not isinstance(instr.shape, ArrayShape):
        return ops.OptBarrier()
    return ops.CustomCall(CONSTRAINT) if instr.sharding else ops.Convert()


def pass_static_arrays(module: Module) -> None:
    """Only those cross between Python and XLA. A dynamic array becomes two, as `dynamic.boundary` describes."""
    inner, b = module.entry, Builder(Computation(module.entry.name))
    arguments = [_received(b, parameter.shape) for parameter in inner.parameters]
    call = b.emit(ops.Call(inner), *arguments, shape=inner.root.shape)
    module.entry = b.finish(b.tuple_of(list(_sent(b, call))))
    inline(call, inner, arguments)
    module.entry_layout, module.aliases, module.donors, module.is_scheduled = None, (), (), False
    module.extras = tuple((name, text) for name, text in module.extras if "sharding_propagation" not in name)
    drop_unused_computations(module)
    module.name_uniquely()


def _received(b: Builder, shape: Shape) -> Instruction:
    if isinstance(shape, TupleShape):
        return b.tuple_of([_received(b, element) for element in shape.elements])
    if shape is TOKEN:
        return b.emit(ops.AfterAll())
    if not isinstance(shape, ArrayShape):
        raise UnsupportedError(f"a parameter of shape {shape} cannot be passed to XLA")
    value = b.parameter(ArrayShape(shape.type, shape.dims))
    if shape.dynamic:
        sizes = b.parameter(ArrayShape(S32, [shape.rank]))
        for d in filter(shape.is_dynamic, range(shape.rank)):
            value = b.emit(ops.SetDimensionSize((d,)), value, b.reshape(b.slice(sizes, 0, d, d + 1), ()))
    return value


def _sent(b: Builder, value: Instruction) -> Iterator[Instruction]:
    shape = value.shape
    if isinstance(shape, TupleShape):
        for position in range(len(shape.elements)):
            yield from _sent(b, b.element(value, position))
    elif isinstance(shape, ArrayShape) and shape.dynamic:
        sizes = [b.reshape(b.emit(ops.GetDimensionSize((d,)), value), [1]) for d in range(shape.rank)]
        for d in filter(shape.is_dynamic, range(shape.rank)):
            static = ArrayShape(
                shape.type, shape.dims, None, tuple(k > d and shape.is_dynamic(k) for k in range(shape.rank))
            )
            value = b.emit(ops.SetDimensionSize((d,)), value, b.constant(S32, shape.dims[d]), shape=static)
        yield from (value, b.concatenate(sizes, 0))
    elif isinstance(shape, ArrayShape):
        yield value
