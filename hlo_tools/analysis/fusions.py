"""Which instructions can be fused, which are heroes, and which buffers of a fusion may be shared."""

from __future__ import annotations

import math
from collections.abc import Iterable

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import flattened, fresh_point, reshaped
from hlo_tools.analysis.contractions import is_worth_tiling
from hlo_tools.analysis.convolutions import is_direct
from hlo_tools.analysis.index_maps import dims_of, has_index_map, reduction_sizes
from hlo_tools.analysis.scans import scan_of
from hlo_tools.analysis.small_linalg import is_generated
from hlo_tools.analysis.thin_dots import is_marked_thin
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape

SMALL_UPDATE = 64  # elements; rewriting a whole array this small is quicker than a kernel of its own
_MANY_OPERANDS, _LEAST_COPIED_BYTES = 32, 64
_UNMAPPED = (ops.Fft, ops.Scatter, ops.SelectAndScatter, ops.Sort, ops.TopK)  # the heroes that have no index map


def is_fusible(instr: Instruction) -> bool:
    if not (has_index_map(instr) or isinstance(instr.op, _UNMAPPED) or is_generated(instr)) or instr.has_control_edges:
        return False
    for x in (instr, *instr.operands):
        if x.shape.dynamic if type(x.shape) is ArrayShape else any(leaf.dynamic for leaf in x.shape.arrays()):
            return False
    return 0 not in dims_of(instr) and not instr.has_side_effect


def is_hero(instr: Instruction) -> bool:
    """Whether it needs a kernel shape of its own. A fusion with none is a loop nest, and only attention has two."""
    if instr.op.traits & Trait.ELEMENTWISE:
        return False
    if isinstance(instr.op, ops.Dot | ops.Convolution):
        return is_direct(instr) or is_marked_thin(instr) or is_worth_tiling(instr)
    if isinstance(instr.op, ops.DynamicUpdateSlice):
        return instr.array.size > SMALL_UPDATE
    return isinstance(instr.op, _UNMAPPED) or is_generated(instr) or scan_of(instr) is not None


def is_wide_concatenate(instr: Instruction) -> bool:
    """Whether it has so many operands that code for each would be slow to compile, and parts long enough to copy."""
    if not isinstance(instr.op, ops.Concatenate) or len(instr.operands) < _MANY_OPERANDS:
        return False
    rows = math.prod(instr.array.dims[: instr.op.dimensions[0]])
    return rows == 1 or instr.shape.nbytes >= _LEAST_COPIED_BYTES * rows * len(instr.operands) > 0


def takes_epilogue(hero: Instruction) -> bool:
    """Whether its kernel can run its users on each element as it appears. Any other hero is its fusion's root."""
    return isinstance(hero.op, ops.Dot | ops.Convolution)


def updated_operands(hero: Instruction) -> tuple[Instruction, ...]:
    """The arrays that the hero changes in place. Each becomes the result of the same number."""
    if isinstance(hero.op, ops.Scatter):
        return hero.operands[: len(hero.operands) // 2]
    return hero.operands[:1] if isinstance(hero.op, ops.DynamicUpdateSlice) else ()


def hero_of(body: Computation) -> Instruction | None:
    return next(filter(is_hero, body), None)


def outputs_of(body: Computation) -> tuple[Instruction, ...]:
    return body.root.operands if isinstance(body.root.op, ops.Tuple) else (body.root,)


def _is_loop_nest(body: Computation) -> bool:
    """A fusion that another compiler made may hold anything."""
    outputs = outputs_of(body)
    if not all(isinstance(x.shape, ArrayShape) and x.array.size == outputs[0].array.size for x in outputs):
        return False
    others = (x for x in body if x is not body.root or not isinstance(x.op, ops.Tuple))
    return all(is_fusible(x) or (not x.operands and isinstance(x.shape, ArrayShape)) for x in others)


def may_overwrite(fusion: Instruction[ops.Fusion], output_number: int, operand_number: int) -> bool:
    """Whether a result may take the buffer of an operand: each element is read only where it is overwritten."""
    body = fusion.op.calls
    parameter = body.derived(_read_in_place).get(operand_number)
    return parameter is not None and _has_size_of(parameter, outputs_of(body)[output_number])


def read_only_operands(fusion: Instruction[ops.Fusion]) -> frozenset[int]:
    """The numbers of the operands whose buffers its kernel cannot write, however buffers are assigned."""
    body = fusion.op.calls
    if hero := hero_of(body):
        return frozenset(() if updated_operands(hero) else range(len(fusion.operands)))
    if not _is_loop_nest(body):
        return frozenset()
    return frozenset(range(len(fusion.operands))).difference(body.derived(_read_in_place))


def _read_in_place(body: Computation) -> dict[int, Instruction]:
    """By number, the parameters of a loop nest that have an output's size, and are read only where it is written."""
    if hero_of(body) is not None or not _is_loop_nest(body):
        return {}
    fitting = [x for x in body.parameters if any(_has_size_of(x, output) for output in outputs_of(body))]
    if fitting and fitting[0].array.size > 1:
        reduced = _under(x for x in body if math.prod(reduction_sizes(x)) > 1)
        fitting = [x for x in fitting if x not in reduced]
        if not _under(x for x in body if not _keeps_offsets(x)).isdisjoint(fitting):
            elsewhere = _read_elsewhere(body)
            fitting = [x for x in fitting if x not in elsewhere]
    return {x.op.number: x for x in fitting}


def _under(instructions: Iterable[Instruction]) -> set[Instruction]:
    """All that these read, directly or not."""
    return set(post_order([x for instr in instructions for x in instr.operands], lambda x: x.operands))


def _keeps_offsets(instr: Instruction) -> bool:
    return bool(instr.op.traits & Trait.ELEMENTWISE) or isinstance(instr.op, ops.Reshape | ops.Tuple)


def _has_size_of(x: Instruction, y: Instruction) -> bool:
    return (x.array.size, x.array.type.itemsize) == (y.array.size, y.array.type.itemsize)


def _read_elsewhere(body: Computation) -> set[Instruction]:
    """The arrays that a loop nest reads at any other offset than the one it is about to write."""
    dims = dims_of(body.root)
    point, _ = fresh_point(dims)
    trace = Trace([(x, reshaped(point, dims, x.array.dims)) for x in outputs_of(body)], lambda instr, point: False)
    offset = flattened(point, dims)
    return {access.instr for access in trace.accesses if access.offset != offset}


def runs_on_host(instr: Instruction) -> bool:
    """Whether an instruction of a fused module is neither a kernel, a copy, control flow nor free."""
    if isinstance(instr.op, ops.Bitcast):  # only one that reshapes is free; the pipeline could not spell out any other
        source, result = instr.operands[0].array, instr.array
        return (source.type, source.size) != (result.type, result.size) or bool(source.layout or result.layout)
    is_native = isinstance(instr.op, ops.Fusion | ops.Copy | ops.While | ops.Conditional)
    return not (is_native or instr.op.traits & Trait.NO_WORK)
