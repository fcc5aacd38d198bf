"""The factors of each opcode: which dimensions of its operands and results are split together."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from hlo_tools.analysis.annotations import ELEMENTWISE_TARGETS
from hlo_tools.analysis.dimensions import others
from hlo_tools.analysis.leaves import leaves_of
from hlo_tools.analysis.shardy import errors_at, shardy_attributes
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import OPCODES, Op, OpTable, Trait
from hlo_tools.ir.shapes import ArrayShape, Shape
from hlo_tools.sharding.factors import Factor, Factors, Role
from hlo_tools.sharding.shardy import read_op_sharding_rule

PARALLEL, REDUCED, SHIFTED, INDEXED, WHOLE = Role

ArrayDim = tuple[int, int]  # the number of an array, and one of its dimensions


class FactorsBuilder:
    """Collects an instruction's factors. Arrays are numbered from 0: the operands, and then the result's leaves."""

    def __init__(self, instr: Instruction) -> None:
        shapes = [x.shape for x in instr.operands] + leaves_of(instr.shape)
        self.sizes = [_sizes(shape) for shape in shapes]
        self.result = len(instr.operands)
        self.operands = range(self.result)
        self.results = range(self.result, len(shapes))
        self.all = range(len(shapes))
        self.shapes = shapes
        self._factors: list[Factor] = []
        self._dimensions: list[list[tuple[int, ...]]] = [[() for _ in sizes] for sizes in self.sizes]

    def rank(self, array: int) -> int:
        return len(self.sizes[array])

    def share(self, role: Role, *dims: ArrayDim, size: int | None = None) -> None:
        """A new factor, as the most minor so far of each of these dimensions."""
        if any(self._is_dynamic(*dim) for dim in dims):
            role = Role.WHOLE
        for array, d in dims:
            self._dimensions[array][d] += (len(self._factors),)
        self._factors.append(Factor(self.sizes[dims[0][0]][dims[0][1]] if size is None else size, role))

    def align(self, role: Role, arrays: Iterable[int], *dimensions: int) -> None:
        """A new factor for each of the dimensions, in all of these arrays that have it."""
        chosen = list(arrays)
        for d in dimensions:
            self.share(role, *((array, d) for array in chosen if d < self.rank(array)))

    def finish(self) -> Factors:
        arrays = [tuple(dimensions) for dimensions in self._dimensions]
        return Factors(tuple(self._factors), tuple(arrays[: self.result]), tuple(arrays[self.result :]))

    def _is_dynamic(self, array: int, dimension: int) -> bool:
        shape = self.shapes[array]
        return isinstance(shape, ArrayShape) and shape.is_dynamic(dimension)


def _sizes(shape: Shape) -> tuple[int, ...]:
    return shape.dims if isinstance(shape, ArrayShape) else ()


RULES = OpTable[Callable[[Any, FactorsBuilder], None]]()
_rule = RULES.handles

# These hand whole values on, so a sharding follows the value and needs no factors.
STRUCTURAL = frozenset(
    {ops.Parameter, ops.Tuple, ops.GetTupleElement, ops.Call, ops.While, ops.Conditional}
    | {ops.OptBarrier, ops.AddDependency, ops.Domain}
)
ALWAYS_WHOLE = frozenset(
    {ops.Constant, ops.AfterAll, ops.ReplicaId, ops.PartitionId, ops.Bitcast, ops.Fusion, ops.Scan}
    | {ops.CollectiveReduce, ops.Rng, ops.RngBitGenerator, ops.RngGetAndUpdateState}
    | {ops.DynamicReshape, ops.GetDimensionSize, ops.SetDimensionSize}
    | {ops.Send, ops.SendDone, ops.Recv, ops.RecvDone, ops.Infeed, ops.Outfeed, ops.RaggedAllToAll}
    | {ops.AsyncStart, ops.AsyncUpdate, ops.AsyncDone, ops.CopyStart, ops.CopyDone}
    | {ops.AllReduceStart, ops.AllGatherStart, ops.CollectivePermuteStart}
    | {ops.AllReduceDone, ops.AllGatherDone, ops.CollectivePermuteDone}
)


def factors_of(instr: Instruction) -> Factors:
    builder = FactorsBuilder(instr)
    if (text := _declared_rule(instr)) is not None:
        with errors_at(instr):
            return read_op_sharding_rule(text).applied(builder.sizes[: builder.result], builder.sizes[builder.result :])
    if rule := RULES.get(type(instr.op)):
        rule(instr.op, builder)
    return builder.finish()


def _declared_rule(instr: Instruction) -> str | None:
    """The text of Shardy's op sharding rule, if it is a custom call on arrays that carries one."""
    if not isinstance(instr.op, ops.CustomCall) or any(x.shape.is_tuple for x in instr.operands):
        return None
    return shardy_attributes(instr.frontend_attributes).get("sharding_rule")


def _along(s: FactorsBuilder, role: Role, dimensions: Sequence[int], arrays: Sequence[int]) -> None:
    """These dimensions of the arrays have this role, and the others are parallel."""
    for d in range(max(map(s.rank, arrays), default=0)):
        s.align(role if d in dimensions else PARALLEL, arrays, d)


@_rule(*(cls for cls in OPCODES.values() if cls.traits & Trait.ELEMENTWISE))
def _elementwise(op: Op, s: FactorsBuilder) -> None:
    _along(s, WHOLE, (), s.all)


@_rule(ops.BitcastConvert)
def _bitcast_convert(op: Op, s: FactorsBuilder) -> None:
    s.align(PARALLEL, s.all, *range(min(map(s.rank, s.all))))


@_rule(ops.Iota)
def _iota(op: ops.Iota, s: FactorsBuilder) -> None:
    _along(s, SHIFTED, [op.iota_dimension], s.all)


@_rule(ops.Broadcast)
def _broadcast(op: ops.Broadcast, s: FactorsBuilder) -> None:
    kept = {d: (0, i) for i, d in enumerate(op.dimensions) if s.sizes[0][i] == s.sizes[1][d]}
    for d in range(s.rank(1)):
        s.share(PARALLEL, (1, d), *([kept[d]] if d in kept else []))


@_rule(ops.Transpose)
def _transpose(op: ops.Transpose, s: FactorsBuilder) -> None:
    for d, source in enumerate(op.dimensions):
        s.share(PARALLEL, (0, source), (1, d))


@_rule(ops.Reshape)
def _reshape(op: ops.Reshape, s: FactorsBuilder) -> None:
    """Wherever both sides have passed equally many elements, their next dimensions share their common divisor."""
    if 0 in s.sizes[0]:
        return
    left = [list(sizes) for sizes in s.sizes]
    passed = [1, 1]
    while any(n > 1 for sizes in left for n in sizes):
        axes = [(side, d) for side in (0, 1) for d in [d for d, n in enumerate(left[side]) if n > 1][:1]]
        size = math.gcd(*(left[side][d] for side, d in axes))
        if passed[0] != passed[1] or size == 1:
            side, d = min(axes, key=lambda axis: passed[axis[0]])
            axes, size = [(side, d)], left[side][d]
        s.share(PARALLEL if len(axes) == 2 else WHOLE, *axes, size=size)
        for side, d in axes:
            left[side][d] //= size
            passed[side] *= size


@_rule(ops.Reverse, ops.Concatenate)
def _rearrange(op: ops.Reverse | ops.Concatenate, s: FactorsBuilder) -> None:
    _along(s, SHIFTED, op.dimensions, s.all)


@_rule(ops.Shuffle)
def _shuffle(op: ops.Shuffle, s: FactorsBuilder) -> None:
    _along(s, WHOLE, op.dimensions, s.all)


@_rule(ops.Slice)
def _slice(op: ops.Slice, s: FactorsBuilder) -> None:
    _along(s, SHIFTED, _resized(s, 0, 1), s.all)


@_rule(ops.Pad)
def _pad(op: ops.Pad, s: FactorsBuilder) -> None:
    _along(s, SHIFTED, [d for d, padding in enumerate(op.padding) if any(padding)], s.all)


def _resized(s: FactorsBuilder, x: int, y: int) -> list[int]:
    return [d for d in range(s.rank(x)) if s.sizes[x][d] != s.sizes[y][d]]


@_rule(ops.DynamicSlice)
def _dynamic_slice(op: ops.DynamicSlice, s: FactorsBuilder) -> None:
    cut = _resized(s, 0, s.result)
    s.align(INDEXED, [0], *cut)
    s.align(PARALLEL, [0, s.result], *others(s.rank(0), *cut))


@_rule(ops.DynamicUpdateSlice)
def _dynamic_update_slice(op: ops.DynamicUpdateSlice, s: FactorsBuilder) -> None:
    cut = _resized(s, 0, 1)
    s.align(INDEXED, [0, s.result], *cut)
    s.align(PARALLEL, [0, 1, s.result], *others(s.rank(0), *cut))


@_rule(ops.Gather)
def _gather(op: ops.Gather, s: FactorsBuilder) -> None:
    batching = dict(zip(op.start_indices_batching_dims, op.operand_batching_dims, strict=True))
    for d, at in zip(others(s.rank(1), op.index_vector_dim), others(s.rank(2), *op.offset_dims), strict=True):
        s.share(PARALLEL, (1, d), (2, at), *([(0, batching[d])] if d in batching else []))
    offsets = dict(zip(others(s.rank(0), *op.collapsed_slice_dims, *batching.values()), op.offset_dims, strict=True))
    for d in others(s.rank(0), *batching.values()):
        if d in offsets and op.slice_sizes[d] == s.sizes[0][d]:  # any start is clamped to 0
            s.share(PARALLEL, (0, d), (2, offsets[d]))
        elif d in op.start_index_map:
            s.share(INDEXED, (0, d))


@_rule(ops.Scatter)
def _scatter(op: ops.Scatter, s: FactorsBuilder) -> None:
    indices = len(s.results)
    targets, updates = [*range(indices), *s.results], s.operands[indices + 1 :]
    batching = dict(zip(op.scatter_indices_batching_dims, op.input_batching_dims, strict=True))
    outside = others(s.rank(updates[0]), *op.update_window_dims)
    for d, at in zip(others(s.rank(indices), op.index_vector_dim), outside, strict=True):
        paired = [(x, batching[d]) for x in targets if d in batching]
        s.share(PARALLEL if paired else REDUCED, (indices, d), *((x, at) for x in updates), *paired)
    kept = others(s.rank(0), *op.inserted_window_dims, *batching.values())
    windows = dict(zip(kept, op.update_window_dims, strict=True))
    for d in others(s.rank(0), *batching.values()):
        if d in op.scatter_dims_to_operand_dims:
            s.align(INDEXED, targets, d)
        elif d in windows and s.sizes[updates[0]][windows[d]] == s.sizes[0][d]:
            s.share(PARALLEL, *((x, d) for x in targets), *((x, windows[d]) for x in updates))
        else:
            s.align(WHOLE, targets, d)


def _kept_dimensions(op: ops.DotLike, s: FactorsBuilder, groups: tuple[int, ...] = ()) -> list[list[ArrayDim]]:
    """The operands' batch and free dimensions, in the order of the result's."""
    batches = [[(0, i), (1, j)] for i, j in zip(op.lhs_batch_dims, op.rhs_batch_dims, strict=True)]
    left = [[(0, d)] for d in others(s.rank(0), *op.lhs_batch_dims, *op.lhs_contracting_dims)]
    return batches + left + [[(1, d)] for d in others(s.rank(1), *op.rhs_batch_dims, *op.rhs_contracting_dims, *groups)]


@_rule(ops.Dot, ops.ScaledDot, ops.RaggedDot)
def _dot(op: ops.Dot | ops.ScaledDot | ops.RaggedDot, s: FactorsBuilder) -> None:
    ragged, groups = (op.lhs_ragged_dims, op.rhs_group_dims) if isinstance(op, ops.RaggedDot) else ((), ())
    kept = _kept_dimensions(op, s, groups)

    def share(role: Role, axes: list[ArrayDim], *result: ArrayDim) -> None:
        if isinstance(op, ops.ScaledDot):
            scales = [(x + 2, d) for x, d in axes if s.rank(x + 2) and s.sizes[x + 2][d] != 1]
            in_blocks = any(s.sizes[x][d] != s.sizes[x - 2][d] for x, d in scales)
            role, axes = WHOLE if in_blocks else role, axes + scales
        elif ragged and axes[0][0] == 0 and (axes[0][1] in ragged or s.rank(2) > 1):
            role = WHOLE  # the groups count along it, or may vary with it
        s.share(role, *axes, *result)

    for d, axes in enumerate(kept, s.rank(s.result) - len(kept)):
        share(PARALLEL, axes, (s.result, d))
    for i, j in zip(op.lhs_contracting_dims, op.rhs_contracting_dims, strict=True):
        share(REDUCED, [(0, i), (1, j)])


@_rule(ops.DotGeneral, ops.CompressedDot)
def _compressed_dot(op: ops.DotGeneral, s: FactorsBuilder) -> None:
    """A split might cut a block or a group, so only dimensions that have neither get a factor."""
    try:
        forms = op.compressions([leaf for shape in s.shapes[: s.result] for leaf in shape.arrays()])
    except UnsupportedError:
        return
    extra = [set(form.extra_operands) for form in forms]
    for result, axes in enumerate(_kept_dimensions(op, s) if extra[0].isdisjoint(extra[1]) else ()):
        arrays = axes + [(number, d) for x, d in axes for number in sorted(extra[x])]
        size = s.sizes[s.result][result]
        if all(s.sizes[x][d] == size for x, d in arrays) and not any(forms[x].has_blocks(d) for x, d in axes):
            s.share(PARALLEL, *arrays, (s.result, result))


@_rule(ops.Convolution)
def _convolution(op: ops.Convolution, s: FactorsBuilder) -> None:
    if op.is_compressed:
        return
    labels, groups = op.dim_labels, op.feature_group_count * op.batch_group_count
    batch, feature = (0, labels.input_batch), (0, labels.input_feature)
    outputs = (1, labels.kernel_output), (2, labels.output_feature)
    if groups > 1:
        s.share(PARALLEL, batch if op.batch_group_count > 1 else feature, *outputs, size=groups)
    s.share(PARALLEL, (2, labels.output_batch), batch)
    s.share(PARALLEL, *outputs, size=s.sizes[1][labels.kernel_output] // groups)
    s.share(REDUCED, (1, labels.kernel_input), feature)
    for w, i, k, o in zip(op.window, labels.input_spatial, labels.kernel_spatial, labels.output_spatial, strict=True):
        if w.size > s.sizes[2][o]:  # the gradient of a kernel, whose own "kernel" is as large as the image
            s.share(SHIFTED, (0, i), (1, k))
        else:
            s.share(_window_role(w), (0, i), (2, o))


def _window_role(w: WindowDim) -> Role:
    return PARALLEL if (w.size, w.stride, w.low, w.high, w.lhs_dilate) == (1, 1, 0, 0, 1) else SHIFTED


@_rule(ops.ReduceWindow, ops.SelectAndScatter)
def _windowed(op: ops.ReduceWindow | ops.SelectAndScatter, s: FactorsBuilder) -> None:
    for d, w in enumerate(op.window):
        s.align(_window_role(w), s.all, d)


@_rule(ops.Reduce)
def _reduce(op: ops.Reduce, s: FactorsBuilder) -> None:
    inputs = s.operands[: len(s.results)]
    for at, d in enumerate(others(s.rank(0), *op.dimensions)):
        s.share(PARALLEL, *((x, d) for x in inputs), *((x, at) for x in s.results))
    s.align(REDUCED, inputs, *sorted(op.dimensions))


@_rule(ops.Sort)
def _sort(op: ops.Sort, s: FactorsBuilder) -> None:
    _along(s, WHOLE, op.dimensions, s.all)


@_rule(ops.TopK)
def _top_k(op: Op, s: FactorsBuilder) -> None:
    s.align(PARALLEL, s.all, *range(s.rank(0) - 1))


@_rule(ops.Fft)
def _fft(op: ops.Fft, s: FactorsBuilder) -> None:
    _along(s, WHOLE, range(s.rank(0) - len(op.fft_length), s.rank(0)), s.all)


@_rule(ops.Cholesky, ops.TriangularSolve)
def _matrices(op: Op, s: FactorsBuilder) -> None:
    s.align(PARALLEL, s.all, *range(s.rank(0) - 2))


@_rule(ops.BatchNormInference, ops.BatchNormTraining, ops.BatchNormGrad)
def _batch_norm(op: ops.BatchNormInference | ops.BatchNormTraining | ops.BatchNormGrad, s: FactorsBuilder) -> None:
    s.share(PARALLEL, *((x, op.feature_index if s.rank(x) > 1 else 0) for x in s.all))
    role = PARALLEL if isinstance(op, ops.BatchNormInference) else WHOLE
    s.align(role, [x for x in s.all if s.rank(x) > 1], *others(s.rank(0), op.feature_index))


@_rule(ops.AllReduce, ops.CollectiveBroadcast, ops.AllGather, ops.ReduceScatter)
def _collective(op: Op, s: FactorsBuilder) -> None:
    """In a partly manual region, the other mesh axes may split any dimension that the collective leaves alone."""
    for pair in zip(s.operands, s.results, strict=False):
        _along(s, WHOLE, getattr(op, "dimensions", ()), pair)


@_rule(ops.AllToAll)
def _all_to_all(op: ops.AllToAll, s: FactorsBuilder) -> None:
    _along(s, WHOLE, op.dimensions, s.all)


@_rule(ops.CollectivePermute)
def _collective_permute(op: ops.CollectivePermute, s: FactorsBuilder) -> None:
    if not op.slice_sizes:
        _collective(op, s)


@_rule(ops.CustomCall)
def _custom_call(op: ops.CustomCall, s: FactorsBuilder) -> None:
    from hlo_tools.runtime.host.lapack import batch_rank

    if not s.operands or (op.has_side_effect and op.custom_call_target not in ELEMENTWISE_TARGETS):
        return
    if op.custom_call_target in ELEMENTWISE_TARGETS and s.sizes == [s.sizes[0]] * 2:
        _elementwise(op, s)
        return
    rank = s.rank(0) - 1 if op.custom_call_target == "TopK" else batch_rank(op.custom_call_target, s.rank(0))
    if all(sizes[:rank] == s.sizes[0][:rank] for sizes in s.sizes):
        s.align(PARALLEL, s.all, *range(rank))
