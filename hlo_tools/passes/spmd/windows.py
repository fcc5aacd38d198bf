"""Rules for sliding windows: each device fetches what lies under the window at its share of the output positions."""

from __future__ import annotations

from hlo_tools.analysis.dimensions import others
from hlo_tools.analysis.factor_rules import factors_of
from hlo_tools.analysis.reducers import Monoid
from hlo_tools.analysis.scans import scan_of
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.builder import scalar_computation
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.expand.select_and_scatter import NOWHERE, numbered, scattered, selected
from hlo_tools.passes.spmd.halo_transfers import covered, moved_by, overlap, shares
from hlo_tools.passes.spmd.halos import HaloExchange, reshard_for_halos, with_padding
from hlo_tools.passes.spmd.local_dimension import LocalDimension
from hlo_tools.passes.spmd.reductions import contract
from hlo_tools.passes.spmd.rules import compute, has_elements, local_op, reshard_operands, rule
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.passes.spmd.strategies import WITH_HALOS, ShardingStrategy, choose_strategy, dimensions_with
from hlo_tools.sharding.factors import Role
from hlo_tools.sharding.tiling import Tiling


@rule(ops.Convolution)
def _convolution(
    b: ShardBuilder, instr: Instruction[ops.Convolution], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """Along a spatial dimension, devices divide the output positions, or the taps as in a kernel's gradient."""
    if not has_elements(instr) or instr.op.is_compressed or not operands[1].array.size:
        return None
    strategy, labels = _convolution_strategy(instr, operands, wanted), instr.op.dim_labels
    x, kernel = (
        Shard(b.masked(y, 0, dimensions_with(Role.REDUCED, strategy, number)), y.shape, y.tiling)
        for number, y in enumerate(reshard_for_halos(b, strategy, operands, [0]))
    )
    halos, zero, along = (
        HaloExchange(b, x, strategy.operands[0]),
        b.constant(x.array.type, 0),
        strategy.along(Role.REDUCED),
    )
    window, shifted = list(instr.op.window), dimensions_with(Role.SHIFTED, strategy)
    for n, (i, k, o) in enumerate(zip(labels.input_spatial, labels.kernel_spatial, labels.output_spatial, strict=True)):
        w, taps, places = window[n], kernel.tiling.splits[k], instr.array.dims[o]
        if not taps.is_whole:
            part = w._replace(size=w.size // taps.count)
            needed = [moved_by(covered(part, range(places)), own.start * w.rhs_dilate) for own in shares(w.size, taps)]
            window[n] = with_padding(
                part, halos.fetch_dilated(i, needed[::-1] if w.reversal else needed, w.lhs_dilate, zero)
            )
            along *= taps
        elif i in shifted:
            window[n] = halos.slide(i, w, places, zero)
    op = local_op(instr, strategy).replace(window=tuple(window))
    return contract(b, instr, strategy, [halos.local, kernel.local], wanted, op, along)


def _convolution_strategy(
    instr: Instruction[ops.Convolution], operands: list[Shard], wanted: list[Tiling]
) -> ShardingStrategy:
    """Taps are divided only evenly: a tap of padding would meet real elements, and 0 times infinity is NaN."""
    factors, kernel = factors_of(instr), operands[1].dims
    while True:
        strategy = choose_strategy(instr, operands, wanted, (*WITH_HALOS, Role.REDUCED), factors)
        uneven = [k for k in dimensions_with(Role.SHIFTED, strategy, 1) if kernel[k] % strategy.operands[1].counts[k]]
        if not uneven:
            return strategy
        factors = factors.kept_whole([f for k in uneven for f in factors.operands[1][k]])


@rule(ops.ReduceWindow)
def _reduce_window(
    b: ShardBuilder, instr: Instruction[ops.ReduceWindow], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    if not has_elements(instr):
        return None
    op, count = instr.op, len(wanted)
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS)
    shifted = dimensions_with(Role.SHIFTED, strategy)
    if (scan := scan_of(instr)) and shifted:  # with halos it would no longer be a scan, and take quadratic time
        return scan.monoid and [
            _cumulative(b, instr, reshard_operands(b, strategy, operands), scan.dimension, scan.monoid)
        ]
    operands = reshard_for_halos(b, strategy, operands, range(count))
    inputs, initial = (
        [HaloExchange(b, x, strategy.operands[0]) for x in operands[:count]],
        [x.local for x in operands[count:]],
    )
    window = list(op.window)
    for d in shifted:
        for halos, value in zip(inputs, initial, strict=True):
            window[d] = halos.slide(d, op.window[d], instr.shape.arrays()[0].dims[d], value)
    return compute(b, instr, strategy, [*(halos.local for halos in inputs), *initial], op.replace(window=tuple(window)))


def _cumulative(
    b: ShardBuilder, instr: Instruction[ops.ReduceWindow], operands: list[Shard], d: int, monoid: Monoid
) -> Shard:
    """Each device scans its shard, and then takes in the totals of the shards before it."""
    (x, initial), window = operands, list(instr.op.window)
    split, size, is_forward = x.tiling.splits[d], x.local.array.dims[d], window[d].low > 0
    reducer, start = scalar_computation(monoid.op, monoid.type), b.convert(initial.local, monoid.type)
    wide = b.masked(b.converted(x, monoid.type), start, [d])
    window[d] = WindowDim(size, low=size - 1) if is_forward else WindowDim(size, high=size - 1)
    scanned = b.emit(ops.ReduceWindow(window=tuple(window), to_apply=reducer), wide, start)
    last = size - 1 if is_forward else 0
    totals = b.all_gather(b.slice(scanned, d, last, last + 1), d, x.tiling.groups(split))
    earlier = [range(p) if is_forward else range(p + 1, split.count) for p in range(split.count)]
    carry = b.emit(ops.Reduce((d,), reducer), LocalDimension(b, totals, d, split).kept(earlier, start), start)
    carry = b.broadcast(carry, scanned.array.dims, others(len(window), d))
    return Shard(b.convert(b.emit(monoid.op, carry, scanned), x.array.type), instr.shape, x.tiling)


@rule(ops.SelectAndScatter)
def _select_and_scatter(
    b: ShardBuilder, instr: Instruction[ops.SelectAndScatter], operands: list[Shard], wanted: list[Tiling]
) -> list[Shard] | None:
    """A device goes through every window that touches its shard, so no result has to be sent back."""
    if not has_elements(instr) or not operands[1].array.size:
        return None
    factors = factors_of(instr).kept_whole([d for d, w in enumerate(instr.op.window) if w.lhs_dilate > 1])
    strategy = choose_strategy(instr, operands, wanted, WITH_HALOS, factors)
    x, source, initial = reshard_for_halos(b, strategy, operands, [0, 1])
    (tiling,), window = strategy.results, list(instr.op.window)
    values, sources = HaloExchange(b, x, tiling), HaloExchange(b, source, tiling)
    places: dict[int, list[range]] = {}
    elements: dict[int, list[range]] = {}
    for d in dimensions_with(Role.SHIFTED, strategy):
        places[d] = [_touching(window[d], part, source.dims[d]) for part in shares(x.dims[d], tiling.splits[d])]
        elements[d] = [covered(window[d], part) for part in places[d]]
        if not any(places[d]):
            return None
        values.fetch(d, elements[d])
        sources.fetch(d, places[d])
        window[d] = window[d]._replace(low=0, high=0)
    op = instr.op.replace(window=tuple(window))

    positions = numbered(b, values.local.array)
    real = _nowhere_outside(b, positions, elements, x, tiling)
    chosen = selected(b, op, values.local, real, initial.local)
    counted = _nowhere_outside(b, chosen, places, source, tiling)
    if real is positions and counted is chosen:
        local = b.emit(op, values.local, sources.local, initial.local)
    else:
        local = scattered(b, op, values.local.array, counted, sources.local, initial.local)
    for d, parts in elements.items():
        line, origins = LocalDimension(b, local, d, tiling.splits[d]), [part.start for part in parts]
        local = line.laid_over(initial.local, origins, parts, shares(x.dims[d], line.split))
    return [Shard(local, instr.shape, tiling)]


def _touching(window: WindowDim, part: range, places: int) -> range:
    """The output positions at which the window touches this part of the array."""
    if not part:
        return part
    first = ceil_div(part.start + window.low - window.span + 1, window.stride)
    return overlap(range(first, (part[-1] + window.low) // window.stride + 1), range(places))


def _nowhere_outside(
    b: ShardBuilder, positions: Instruction, fetched: dict[int, list[range]], x: Shard, tiling: Tiling
) -> Instruction:
    """Blank out the positions that go with no element of `x`: beyond its ends, or beyond what the device fetched."""
    for d, parts in fetched.items():
        line = LocalDimension(b, positions, d, tiling.splits[d])
        real = [moved_by(overlap(part, range(x.dims[d])), -part.start) for part in parts]
        if any(part and len(kept) < line.size for part, kept in zip(parts, real, strict=True)):
            positions = line.kept(real, b.constant(positions.array.type, NOWHERE))
    return positions
