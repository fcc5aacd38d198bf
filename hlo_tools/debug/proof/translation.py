"""From computations to functions of the value graph.

Tuples are flattened, calls are inlined, a conditional selects among its branches' results, and a bitcast is spelled
out by its layouts. Side effects are chained through the world in the order in which the interpreter runs them.
An op that is not understood is opaque: it equals only the same op on equal operands.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable
from typing import Any, cast

from hlo_tools.analysis.dimensions import inverse
from hlo_tools.debug.proof.evaluation import is_plain
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import WORLD, Function, Loop, Value
from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, SliceDim
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.mixed_precision import explicit_computation, is_mixed
from hlo_tools.ir.op import Op, OpTable, Trait
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Shape, TupleShape, compatible
from hlo_tools.ir.types import PRED, S32

Leaves = list[Value]  # the arrays of an instruction's result, depth first
# Gives None for a form that it leaves to the general case.
_RULES = OpTable[Callable[["_Body", Any, list[Leaves]], Leaves | None]]()
_translates = _RULES.handles
_SEE_NO_SIZES = (ops.Parameter, ops.Tuple, ops.GetTupleElement, ops.Call, ops.Fusion, ops.AfterAll)
_IDENTITY_TARGETS = frozenset(target for target in ops.MARKER_TARGETS if "Shape" not in target)


class Translator:
    """With `dynamic_sizes`, every op on arrays is opaque: a run-time size flows on even through static shapes."""

    def __init__(self, graph: ValueGraph, *, dynamic_sizes: bool = False, meshes: str | None = None) -> None:
        self.graph, self.dynamic_sizes = graph, dynamic_sizes
        self.meshes = meshes  # as the module's header declares them for Shardy's custom calls
        self._functions: dict[Computation, Function] = {}

    def function(self, computation: Computation) -> Function:
        known = self._functions
        if computation not in known:
            for body in post_order([computation], lambda caller: [c for c in caller.callees() if c not in known]):
                known[body] = _Body(self, body).function()
        return known[computation]


class _Body:
    def __init__(self, translator: Translator, computation: Computation) -> None:
        if computation.has_unknown_interface:
            raise UnsupportedError(f"{computation} has an attribute that is unknown")
        self.translator, self.graph, self._computation = translator, translator.graph, computation
        positions = itertools.count()
        self.parameters = [
            [self.graph.variable(0, next(positions), shape) for shape in _arrays(parameter.shape)]
            for parameter in computation.parameters
        ]
        self.world = self._first_world = self.graph.variable(0, next(positions), WORLD)

    def function(self) -> Function:
        leaves: dict[Instruction, Leaves] = {}
        for instr in self._computation.post_order():
            leaves[instr] = self._translate(instr, [leaves[x] for x in instr.operands])
        parameters, results = _joined(self.parameters), leaves[self._computation.root]
        if self.world is self._first_world:
            return self.graph.function(parameters, results)
        return self.graph.function([*parameters, self._first_world], [*results, self.world], has_effect=True)

    def _translate(self, instr: Instruction, operands: list[Leaves]) -> Leaves:
        op = instr.op
        if self.translator.dynamic_sizes and not isinstance(op, _SEE_NO_SIZES) and _has_arrays(instr):
            return self.opaque(instr, operands)
        if instr.operands and is_mixed(instr):
            return self.call(explicit_computation(instr), _joined(operands))
        if (rule := _RULES.get(type(op))) and (found := rule(self, instr, operands)) is not None:
            return found
        if not is_plain(op) or (op.callee_fields and any(self.translator.function(c).has_effect for c in op.callees)):
            return self.opaque(instr, operands)
        shape = instr.shape.without_layout()
        return self.graph.parts(
            self.graph.make(self.with_functions(op), (*_joined(operands),), shape, None, instr.name)
        )

    def with_functions(self, op: Op) -> Op:
        return op.map_callees(lambda callee: cast(Computation, self.translator.function(callee)))

    def call(self, computation: Computation, arguments: Leaves) -> Leaves:
        function = self.translator.function(computation)
        results = self.graph.apply(function, [*arguments, self.world])
        if function.has_effect:
            self.world = results.pop()
        return results

    def opaque(self, instr: Instruction, operands: list[Leaves]) -> Leaves:
        op, shapes = self.with_functions(instr.op), TupleShape([instr.shape, *(x.shape for x in instr.operands)])
        _arrays(shapes)
        has_effect = op.has_side_effect or any(self.translator.function(c).has_effect for c in instr.op.callees)
        has_effect |= any(leaf is TOKEN for _, leaf in shapes.leaves())
        detail: tuple[Hashable, ...] = (shapes.without_layout(),)
        if op.traits & Trait.OBSERVES_LAYOUT:
            detail = shapes, instr.backend_config
        if isinstance(op, ops.Constant):
            detail += (_identity(op.literal),)
        if isinstance(op, ops.CustomCall) and op.custom_call_target in ops.MARKER_TARGETS:  # it cuts or joins shards
            detail += tuple(x.sharding for x in (instr, *instr.operands))
        if isinstance(op, ops.CustomCall) and op.custom_call_target.startswith("xla.sdy."):
            detail += (self.translator.meshes,)
        if has_effect or isinstance(op, ops.CustomCall):
            detail += (instr.frontend_attributes,)
        arguments, results = _joined(operands) + [self.world] * has_effect, _arrays(instr.shape) + [WORLD] * has_effect
        parts = self.graph.parts(self.graph.make(op, (*arguments,), TupleShape(results), detail, instr.name))
        if has_effect:
            self.world = parts.pop()
        return parts


def _joined(operands: list[Leaves]) -> Leaves:
    return [leaf for leaves in operands for leaf in leaves]


def _arrays(shape: Shape) -> list[ArrayShape]:
    if type(shape) is not ArrayShape and not all(x.is_array or x is TOKEN for _, x in shape.leaves()):
        raise UnsupportedError(f"{shape} holds a mutable buffer or an opaque value")
    return shape.without_layout().arrays()


def _has_arrays(instr: Instruction) -> bool:
    has_loop = isinstance(instr.op, ops.While | ops.Conditional)
    return has_loop or any(array.rank for x in (instr, *instr.operands) for array in x.shape.arrays())


def _identity(literal: Literal) -> Hashable:
    """An elided constant may hold anything, so it equals only itself and its copies, which share its literal."""
    return None if literal.is_known else id(literal)


@_translates(ops.Parameter)
def _parameter(body: _Body, instr: Instruction[ops.Parameter], operands: list[Leaves]) -> Leaves:
    is_static = not body.translator.dynamic_sizes
    variables = body.parameters[instr.op.number]
    return [body.graph.literal(Literal(x.shape, b"")) if is_static and not x.array.size else x for x in variables]


@_translates(ops.Constant)
def _constant(body: _Body, instr: Instruction[ops.Constant], operands: list[Leaves]) -> Leaves | None:
    def leaves(literal: Literal) -> Leaves:
        if isinstance(literal.shape, TupleShape) and isinstance(literal.data, tuple):
            return _joined(list(map(leaves, literal.data)))
        return [body.graph.literal(literal)] if literal.shape.is_array else []

    return leaves(instr.op.literal) if instr.op.literal.is_known else None


@_translates(ops.Tuple, ops.Copy, ops.OptBarrier, ops.Domain, ops.AddDependency, ops.AfterAll)
def _pass_on(body: _Body, instr: Instruction, operands: list[Leaves]) -> Leaves:
    return _joined(operands)


@_translates(ops.GetTupleElement)
def _tuple_element(body: _Body, instr: Instruction[ops.GetTupleElement], operands: list[Leaves]) -> Leaves:
    shape, index = instr.operands[0].shape, instr.op.index
    if len(operands[0]) == len(shape.elements) and all(type(x) is ArrayShape for x in shape.elements):
        return operands[0][index : index + 1]
    first = sum(len(element.arrays()) for element in shape.elements[:index])
    return operands[0][first : first + len(instr.shape.arrays())]


@_translates(ops.CustomCall)
def _marker(body: _Body, instr: Instruction[ops.CustomCall], operands: list[Leaves]) -> Leaves | None:
    leaves = _joined(operands)
    passes_on = compatible(TupleShape(x.shape for x in leaves), TupleShape(instr.shape.arrays()))
    return leaves if passes_on and instr.op.custom_call_target in _IDENTITY_TARGETS else None


@_translates(ops.Call, ops.Fusion)
def _call(body: _Body, instr: Instruction, operands: list[Leaves]) -> Leaves:
    return body.call(instr.op.callees[0], _joined(operands))


@_translates(ops.Conditional)
def _conditional(body: _Body, instr: Instruction[ops.Conditional], operands: list[Leaves]) -> Leaves:
    graph, before, ((selector,), *arguments) = body.graph, body.world, operands
    outcomes = []
    for branch, argument in zip(instr.op.branch_computations, arguments, strict=True):
        body.world = before
        outcomes.append([*body.call(branch, argument), body.world])
    chosen = outcomes.pop()
    for number, outcome in reversed(list(enumerate(outcomes))):
        taken = selector
        if selector.array.type is not PRED:
            taken = graph.inferred(ops.Compare(Direction.EQ), selector, graph.scalar(S32, number))
        chosen = [graph.select(taken, *pair) for pair in zip(outcome, chosen, strict=True)]
    body.world = chosen.pop()
    return chosen


@_translates(ops.While)
def _while(body: _Body, instr: Instruction[ops.While], operands: list[Leaves]) -> Leaves | None:
    op = Loop(*map(body.translator.function, instr.op.callees))
    if op.condition.has_effect:
        return None
    state = (*operands[0], *[body.world] * op.body.has_effect)
    final = body.graph.parts(body.graph.make(op, state, TupleShape(x.shape for x in state), None, instr.name))
    if op.body.has_effect:
        body.world = final.pop()
    return final


@_translates(ops.Bitcast)
def _bitcast(body: _Body, instr: Instruction[ops.Bitcast], operands: list[Leaves]) -> Leaves | None:
    graph, source, result = body.graph, instr.operands[0].array, instr.array
    widths = {source.stored_bits, result.stored_bits}
    if source.type is not result.type:
        widths |= {source.type.bits, result.type.bits}
    if len(widths) > 1 or source.size != result.size or source.type.is_complex != result.type.is_complex:
        return None
    order = result.minor_to_major[::-1]
    memory = graph.inferred(ops.Transpose(source.minor_to_major[::-1]), operands[0][0])
    memory = graph.make(ops.Reshape(), (memory,), source.with_dims(result.dims[d] for d in order))
    if source.type is not result.type:
        memory = graph.make(ops.BitcastConvert(), (memory,), memory.array.with_type(result.type))
    return [graph.inferred(ops.Transpose(tuple(inverse(order))), memory)]


@_translates(ops.DynamicSlice, ops.DynamicUpdateSlice)
def _split_starts(body: _Body, instr: Instruction, operands: list[Leaves]) -> Leaves | None:
    """Index maps take one scalar for each start, and not a vector of them."""
    graph, leaves, count = body.graph, _joined(operands), 1 if isinstance(instr.op, ops.DynamicSlice) else 2
    if len(leaves) == count or not (vector := leaves[-1]).array.rank:
        return None
    pieces = (graph.inferred(ops.Slice((SliceDim(d, d + 1),)), vector) for d in range(vector.array.size))
    starts = (graph.make(ops.Reshape(), (piece,), vector.array.with_dims(())) for piece in pieces)
    return [graph.inferred(instr.op, *leaves[:count], *starts)]


@_translates(ops.GetDimensionSize)
def _static_size(body: _Body, instr: Instruction[ops.GetDimensionSize], operands: list[Leaves]) -> Leaves:
    return [body.graph.scalar(S32, instr.operands[0].array.dims[instr.op.dimensions[0]])]


@_translates(ops.SelectAndScatter)
def _no_windows(body: _Body, instr: Instruction, operands: list[Leaves]) -> Leaves | None:
    if instr.operands[1].array.size:
        return None
    return [body.graph.make(ops.Broadcast(), (*operands[2],), instr.shape.without_layout())]


@_translates(ops.Sort)
def _sort(body: _Body, instr: Instruction[ops.Sort], operands: list[Leaves]) -> Leaves | None:
    """Each result depends only on its own operand and on those that the comparator reads."""
    graph, arrays, comparator = body.graph, _joined(operands), body.translator.function(instr.op.to_apply)
    if comparator.has_effect:
        return None
    if arrays[0].array.dims[instr.op.dimensions[0]] <= 1:
        return arrays
    keys = {position // 2 for position in comparator.parameters_read(comparator.results)}

    def result(number: int) -> Value:
        kept = sorted(keys | {number})
        positions = [2 * n + side for n in kept for side in (0, 1)]
        renamed = {old: graph.variable(0, new, comparator.parameters[old].shape) for new, old in enumerate(positions)}
        verdict = graph.apply(comparator, (renamed.get(n, x) for n, x in enumerate(comparator.parameters)))
        op = instr.op.replace(to_apply=graph.function(list(renamed.values()), verdict))
        shape = TupleShape(arrays[n].shape for n in kept) if len(kept) > 1 else arrays[number].shape
        return graph.parts(graph.make(op, tuple(arrays[n] for n in kept), shape, None, instr.name))[kept.index(number)]

    return list(map(result, range(len(arrays))))
