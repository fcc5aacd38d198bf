"""The weights of a direct convolution: for each feature, one contiguous row of all that it multiplies by."""

from __future__ import annotations

from typing import NamedTuple

from hlo_tools.analysis.affine import Point, Var, flattened, index_of
from hlo_tools.analysis.contractions import Contraction, substituted, trip_count
from hlo_tools.backend.cpu.contraction import layouts
from hlo_tools.backend.cpu.contraction.blocks import LoopValues
from hlo_tools.backend.cpu.nest.choose import choose_nest
from hlo_tools.backend.cpu.nest.emit import emit_nest
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, body_of
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value


class WeightRows(NamedTuple):
    """They are read in place, or else from the `workspace` at this offset, where an earlier phase has put them."""

    contraction: Contraction
    row_stride: int
    workspace: int | None

    def address(self, e: Emitter, origin: LoopValues) -> Value:
        c = self.contraction
        if self.workspace is not None:
            array, at = _packed(e, c, self.workspace), tuple(origin[loop] for loop in _loops(c))
            return e.address(array, flattened(at, array.dims))[0]
        parameter = layouts.viewed_parameter(c.rhs)
        assert parameter is not None
        return e.address(e.operand(parameter), layouts.offsets_in(parameter, c.rhs, origin)[0])[0]


def in_weight_order(c: Contraction) -> Contraction:
    """With the loops of K in the order in which the weights lie."""
    strides = _strides(c)
    return c._replace(k=tuple(sorted(c.k, key=lambda loop: -strides[loop]))) if _has_rows(c, strides) else c


def weight_rows(kernel: Kernel, c: Contraction) -> WeightRows:
    """Adds a phase that packs the weights, if they are not rows already."""
    strides = _strides(c)
    if _has_rows(c, strides):
        return WeightRows(c, strides[c.n[0]] if c.n else 0, None)
    e, loops = Emitter(PhaseBuilder(kernel)), _loops(c)
    offset = kernel.reserve_workspace(trip_count(loops) * c.accumulator.itemsize)
    array = _packed(e, c, offset)

    def stores(point: Point) -> list[ElementStore]:
        return [ElementStore(c.rhs.instr, substituted(c.rhs.point, dict(zip(loops, point, strict=True))), array, point)]

    nest = choose_nest(kernel.target, array.dims, lambda point: body_of(stores(point)), parallel=True)
    emit_nest(e, array.dims, stores, nest, parallel=True)
    e.b.add_phase(nest.tasks)
    return WeightRows(c, trip_count(c.k), offset)


def _loops(c: Contraction) -> tuple[Var, ...]:
    return (*c.batch, *c.n, *c.k)


def _packed(e: Emitter, c: Contraction, offset: int) -> Array:
    return Array(e.b.workspace(offset), c.accumulator, tuple(loop.size for loop in _loops(c)))


def _strides(c: Contraction) -> dict[Var, int]:
    """Of the loops in which the weights are a strided view of a parameter."""
    if (parameter := layouts.viewed_parameter(c.rhs)) is None:
        return {}
    offsets = layouts.offsets_in(parameter, c.rhs, {loop: index_of(loop) for loop in _loops(c)})
    return {loop: stride for loop in _loops(c) if len(offsets) == 1 and (stride := offsets[0].stride(loop))}


def _has_rows(c: Contraction, strides: dict[Var, int]) -> bool:
    if not strides or not all(loop in strides for loop in (*c.n, *c.k)):
        return False
    inward = sorted(c.k, key=strides.__getitem__)
    return all(strides[loop] == trip_count(inward[:n]) for n, loop in enumerate(inward))
