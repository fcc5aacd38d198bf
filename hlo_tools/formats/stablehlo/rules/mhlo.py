"""The operations of MHLO that neither StableHLO nor CHLO has taken over."""

from __future__ import annotations

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.functions import callee
from hlo_tools.formats.stablehlo.rules.control import called, forward
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape, Layout


@reads("mhlo.fusion")
def fusion(site: Site) -> Instruction:
    return called(site, "fused_computation", site.operands)


@reads("mhlo.async_start")
def async_start(site: Site) -> Instruction:
    """The computation runs at once. A bundle is its operands, its results, and any context, which means nothing."""
    if not site.shape.is_tuple or len(site.shape.elements) < 2:
        raise HloError(f"the result must be a bundle of operands and results, but is {site.shape}")
    operands, results, *context = site.shape.elements
    call = site.become(ops.Call(callee(site, site.attributes.string("called_computation")).computation), shape=results)
    kept = site.tuple_of(site.operands) if operands.is_tuple else site.one_or_tuple(site.operands)
    return site.tuple_of([kept, call, *(site.zeros(shape) for shape in context if isinstance(shape, ArrayShape))])


@reads("mhlo.async_done")
def async_done(site: Site) -> Instruction:
    return site.element(forward(site), 1)


reads("mhlo.async_update", "mhlo.domain")(forward)


@reads("mhlo.trace")
def trace(site: Site) -> list[Instruction]:
    return []


@reads("mhlo.bitcast")
def bitcast(site: Site) -> Instruction:
    """MLIR's types have no layouts, so XLA notes the two that it observes."""
    (x,) = site.arrays(1)
    if (source := _laid_out(site, "source_layout", x.array)) is not x.shape:
        x = site.emit(ops.Copy(), x, shape=source)
    result = site.emit(ops.Bitcast(), x, shape=_laid_out(site, "result_layout", site.array))
    return site.emit(ops.Copy(), result, shape=site.array) if result.array.layout else result


def _laid_out(site: Site, name: str, shape: ArrayShape) -> ArrayShape:
    order = site.attributes.integers(name, shape.without_layout().minor_to_major)
    if sorted(order) != list(range(shape.rank)):
        raise HloError(f"{list(order)} in {name} is no layout of {shape}")
    return ArrayShape(shape.type, shape.dims, Layout(order), shape.dynamic)
