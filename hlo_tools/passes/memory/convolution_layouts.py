"""Choosing the layout of images across layers, together with the kernel of each convolution.

A convolution's vectors run along the pixels or along the features. The images between convolutions are channels-first,
which suits the former, or channels-last. Each choice has a cost of its own, and each disagreement between neighbours
costs a transpose, so the cheapest of all assignments is a minimum cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.call_graph import unfused_computations
from hlo_tools.analysis.convolutions import can_be_direct, is_direct, mark_direct
from hlo_tools.analysis.cuts import weighted_source_side
from hlo_tools.analysis.dimensions import inverse
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.passes.memory.convolution_costs import TRANSPOSED_ELEMENT, ConvolutionWork
from hlo_tools.passes.memory.image_regions import (
    Order,
    Region,
    Regions,
    Roles,
    image_roles,
    is_in_any_layout,
    is_movable,
    is_plain,
    moves_elements,
    replace_by_transposed,
    result_roles,
    transpose_instruction,
    transposed,
)
from hlo_tools.passes.registry import Permit, module_pass

_FIRST, _LAST = "channels first", "channels last"  # the two sides of the cut
# In cycles for each element. The first is more than a kernel takes to transpose while it copies anyway.
_BORDER_ELEMENT = 1.25 * TRANSPOSED_ELEMENT
_CHANGED_ELEMENT = 0.02  # a region keeps its layout unless another is clearly better


class _Layer(NamedTuple):
    """A convolution, with the regions of its image and its result. Without one, that value keeps its layout."""

    work: ConvolutionWork
    image: Region | None
    result: Region | None


@module_pass("convolution-layout-assignment")
def assign_convolution_layouts(module: Module, *, keep_layouts: bool = False, permit: Permit) -> None:
    """Make images channels-first or channels-last across layers, by cost, and mark the direct convolutions."""
    for computation in unfused_computations(module):
        if ops.Convolution in computation.op_classes():
            layers = _layers(computation, keep_layouts)
            if layers and permit("assign_layouts", layers[0].work.instr):
                _assign(computation, layers)
                for instr in filter(_gathers_weights, list(computation)):
                    _transpose_weights(computation, instr)


def _layers(computation: Computation, keep_layouts: bool) -> list[_Layer]:
    regions, layers = Regions(), []
    for instr in computation.post_order():
        if not can_be_direct(instr) or is_direct(instr) or not is_plain(instr):
            continue
        if (work := ConvolutionWork.of(instr)).is_like_weight_gradient or not work.is_large:
            continue
        ends = (None if keep_layouts else regions.around(*end) for end in _ends(instr))
        layers.append(_Layer(work, *ends))
    return layers


def _ends(instr: Instruction[ops.Convolution]) -> list[tuple[Instruction, Roles]]:
    return [(instr.operands[0], image_roles(instr.op)), (instr, result_roles(instr.op))]


def _assign(computation: Computation, layers: Sequence[_Layer]) -> None:
    regions = list(dict.fromkeys(region for layer in layers for region in layer[1:] if region))
    first = weighted_source_side(_edges(layers, regions), _FIRST, _LAST)
    for work, *_ in layers:
        if work.instr in first and work.suits_direct_kernel:
            mark_direct(work.instr)
    orders: dict[Instruction, Order] = {}
    for region in regions:
        wanted = {value: roles.order(channels_first=region in first) for value, roles in region.roles.items()}
        if any(moves_elements(value.array, order) for value, order in wanted.items()):
            orders |= wanted
    if orders:
        _reorder(computation, layers, orders)


def _reorder(computation: Computation, layers: Sequence[_Layer], orders: dict[Instruction, Order]) -> None:
    ends: dict[Instruction, list[Order]] = {}
    for work, *regions in layers:
        same, values = tuple(range(work.instr.array.rank)), (work.instr.operands[0], work.instr)
        ends[work.instr] = [orders.get(x, same) if region else same for x, region in zip(values, regions, strict=True)]
    for instr in computation.post_order():
        if instr in ends:
            _transpose_convolution(computation, instr, *ends[instr])
        elif instr in orders and instr.parent and is_movable(instr):
            transpose_instruction(computation, instr, orders[instr])


def _edges(layers: Sequence[_Layer], regions: Sequence[Region]) -> dict[tuple[Hashable, Hashable], int]:
    """The cycles that it costs if the first node of a pair is channels-first and the second is channels-last."""
    edges: dict[tuple[Hashable, Hashable], float] = defaultdict(float)
    for work, *ends in layers:
        edges[work.instr, _LAST] += work.along_pixels()
        edges[_FIRST, work.instr] += work.along_features()
        for (value, roles), region in zip(_ends(work.instr), ends, strict=True):
            if 1 < value.array.dims[roles.channel] < value.array.size:
                side = region or (_LAST if moves_elements(value.array, roles.order(channels_first=True)) else _FIRST)
                edges[side, work.instr] += value.array.size * TRANSPOSED_ELEMENT
                edges[work.instr, side] += value.array.size * TRANSPOSED_ELEMENT
    convolutions = {layer.work.instr for layer in layers}
    for region in regions:
        for value, roles in region.roles.items():
            cost = value.array.size * (_BORDER_ELEMENT if _is_at_border(value, convolutions) else _CHANGED_ELEMENT)
            edges[region, _LAST] += cost * moves_elements(value.array, roles.order(channels_first=True))
            edges[_FIRST, region] += cost * moves_elements(value.array, roles.order(channels_first=False))
    return {pair: round(cost) for pair, cost in edges.items()}


def _is_at_border(value: Instruction, convolutions: set[Instruction]) -> bool:
    """Whether it comes from or goes to an instruction that needs its present layout."""
    if is_in_any_layout(value):
        return False
    if not (value in convolutions or is_movable(value)) or (value.parent and value is value.parent.root):
        return True
    return not all(isinstance(x.op, ops.Convolution | ops.Reduce) or is_movable(x) for x in value.users)


def _transpose_convolution(
    computation: Computation, instr: Instruction[ops.Convolution], image: Order, result: Order
) -> None:
    b, before, after = Builder(computation, instr), image_roles(instr.op), result_roles(instr.op)
    before, after = before.moved(inverse(image)), after.moved(inverse(result))
    labels = instr.op.dim_labels._replace(
        input_batch=before.batch,
        input_feature=before.channel,
        input_spatial=before.spatial,
        output_batch=after.batch,
        output_feature=after.channel,
        output_spatial=after.spatial,
    )
    if labels != instr.op.dim_labels:
        operands = transposed(b, instr.operands[0], image), instr.operands[1]
        shape = instr.array.without_layout().permuted(result)
        new = b.emit(instr.op.replace(dim_labels=labels), *operands, shape=shape, name=instr.name)
        new.frontend_attributes = instr.frontend_attributes
        replace_by_transposed(computation, instr, new, result)


def _gathers_weights(instr: Instruction) -> bool:
    """Whether it is a large depthwise convolution whose vectors run along the channels, across its weights."""
    if not can_be_direct(instr) or is_direct(instr) or not is_plain(instr):
        return False
    work, labels = ConvolutionWork.of(instr), instr.op.dim_labels
    is_depthwise = work.is_large and work.features == work.channels == 1 < instr.op.feature_group_count
    is_strided = any(size > 1 for size in instr.operands[1].array.dims[labels.kernel_output + 1 :])
    return is_depthwise and is_strided and labels.output_feature == instr.array.rank - 1


def _transpose_weights(computation: Computation, instr: Instruction[ops.Convolution]) -> None:
    b, labels = Builder(computation, instr), instr.op.dim_labels
    order, rank = (*labels.kernel_spatial, labels.kernel_input, labels.kernel_output), len(labels.kernel_spatial)
    op = instr.op.replace(
        dim_labels=labels._replace(kernel_spatial=tuple(range(rank)), kernel_input=rank, kernel_output=rank + 1)
    )
    weights = b.transpose(instr.operands[1], order)
    computation.replace(instr, b.emit(op, instr.operands[0], weights, shape=instr.shape, name=instr.name))
