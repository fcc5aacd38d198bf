"""From a global module with shardings to the one program that all its devices run.

Instructions are visited in order. Each value is kept as a `Shard` for each of its leaves, so tuples cost nothing, and
a user reshards an operand only when it needs another tiling.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.analysis.annotations import ELEMENTWISE_TARGETS, marker, target
from hlo_tools.analysis.call_graph import instructions_under, reached
from hlo_tools.analysis.devices import is_partitioned
from hlo_tools.analysis.leaves import leaves_of, leaves_taken
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module, Partitioning
from hlo_tools.ir.shapes import ArrayShape, Shape, Signature
from hlo_tools.ir.sharded_shapes import leaf_tilings, sharding_from
from hlo_tools.ir.sharding_annotations import CONSTRAINT, ENTER, LEAVE
from hlo_tools.options import Options
from hlo_tools.passes.expand.markers import remove_shardings
from hlo_tools.passes.inlining import inline_all
from hlo_tools.passes.registry import module_pass
from hlo_tools.passes.simplify.cse import merge_duplicates
from hlo_tools.passes.spmd import (  # noqa: F401  (each adds its rules to the table)
    dynamic_slices,
    lookups,
    movement,
    reductions,
    regions,
    top_k,
    windows,
)
from hlo_tools.passes.spmd.callbacks import by_callback
from hlo_tools.passes.spmd.fallback import compute_whole, remarks
from hlo_tools.passes.spmd.resharding import reshard
from hlo_tools.passes.spmd.rules import RULES, by_factors, emit_like
from hlo_tools.passes.spmd.shards import PartitionContext, Shard, ShardBuilder, local_shape, rank_of
from hlo_tools.passes.spmd.shardy import import_shardy
from hlo_tools.passes.spmd.terms import by_terms
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

Value = list[Shard]  # one for each leaf


@module_pass("spmd-partitioning", "spmd-partitioner", value_preserving=False, required=True)
def partition(module: Module, *, options: Options) -> None:
    """Rewrite a module with shardings as the program of one device, with the collectives that it needs."""
    if module.num_partitions == 1 or is_partitioned(module, options):
        return
    import_shardy(module)
    entry, context, signature = (
        module.entry,
        PartitionContext(module, options.in_jax),
        module.entry_layout or module.entry.signature,
    )
    parameters = [stated_tilings(x, context.devices) for x in entry.parameters]
    result = stated_tilings(entry.root, context.devices)
    _flatten(module)
    module.entry = _Partitioner(entry, context, f"{entry.name}_spmd").run(parameters, result)
    module.partitioning = Partitioning(
        signature,
        tuple(map(sharding_from, parameters, signature.parameters)),
        sharding_from(result, signature.result),
    )
    module.entry.root.sharding = module.partitioning.result
    for parameter, sharding in zip(module.entry.parameters, module.partitioning.parameters, strict=True):
        parameter.sharding = sharding
    local = Signature(tuple(map(local_shape, signature.parameters, parameters)), local_shape(signature.result, result))
    module.entry_layout, module.listed, module.is_scheduled = local, [], False
    module.aliases = tuple(
        alias
        for alias in module.aliases
        if local.result.at(alias.output).nbytes == local.parameters[alias.parameter].at(alias.parameter_index).nbytes
    )
    module.remarks += tuple(remarks(context.fallbacks))


def _flatten(module: Module) -> None:
    """Inline calls and fusions, drop the markers in reducers and the like, and drop work that is unused or repeated."""
    for computation in module.computations():
        regions.pin_boundaries(computation)
    while kinds := {type(x.op) for x in instructions_under([module.entry]) if isinstance(x.op, ops.Call | ops.Fusion)}:
        inline_all(module, ops.Call if ops.Call in kinds else ops.Fusion, _always)
    others = (x for x in instructions_under([module.entry]) if not isinstance(x.op, ops.While | ops.Conditional))
    for computation in reached([callee for x in others for callee in x.op.callees]):
        remove_shardings(computation, permit=_always)
    for computation in reached([module.entry]):
        computation.remove_dead(*computation)
        merge_duplicates(computation, permit=_always)  # now, while no channel id tells collectives apart


def _always(*_: object) -> bool:
    return True


def stated_tilings(instr: Instruction, devices: int) -> list[Tiling]:
    """One for each leaf. What has no sharding is replicated, and so is what has a dynamic size."""
    leaves = leaves_of(instr.shape)
    stated = leaf_tilings(instr.sharding, instr.shape, devices) if instr.sharding else [None] * len(leaves)
    known = (tiling or Tiling.replicated(rank_of(leaf), devices) for leaf, tiling in zip(leaves, stated, strict=True))
    return [x if _is_static_array(leaf) else x.unsplit(rank_of(leaf)) for leaf, x in zip(leaves, known, strict=True)]


def _is_static_array(shape: Shape) -> bool:
    return isinstance(shape, ArrayShape) and not shape.dynamic


def _within(tiling: Tiling, manual: Split) -> Tiling:
    """In a manual region, if it is not in one already. All devices compute what is maximal, so none has to send it."""
    if tiling.manual.count >= manual.count:
        return tiling if tiling.device is None else tiling.unsplit()
    if not tiling.tiles.independent_of(manual):
        tiling = tiling.unsplit()
    return Tiling(tiling.splits, manual)


def _constrained(b: ShardBuilder, x: Shard, tiling: Tiling) -> Shard:
    """A constraint that splits a value further hides its coarser versions, so that its users divide their work."""
    there = reshard(b, x, tiling)
    return (
        Shard(there.local, x.shape, tiling, recompute=x.recompute)
        if tiling.tiles.count > x.tiling.tiles.count
        else there
    )


class _Partitioner:
    """Builds the per-device form of one computation."""

    def __init__(self, computation: Computation, context: PartitionContext, name: str | None = None) -> None:
        self.computation = computation
        self.b = ShardBuilder(Computation(name or computation.name, computation.execution_thread), context)
        self.values: dict[Instruction, Value] = {}
        self.anchors: dict[Instruction, list[Instruction]] = {}  # the new sources of each one's control edges

    def run(self, parameters: Sequence[Sequence[Tiling]], result: Sequence[Tiling]) -> Computation:
        b, root = self.b, self.computation.root
        for instr in self.computation.post_order():
            b.origin, b.copies = instr, []
            if isinstance(instr.op, ops.Parameter):
                tilings = parameters[instr.op.number]
                self.values[instr] = b.shards(emit_like(b, instr, [], tilings, instr.op), instr.shape, tilings)
            else:
                self.values[instr] = self._visit(instr, [self.values[x] for x in instr.operands])
            if instr.has_control_edges:
                self._keep_order(instr)
        b.origin = root
        local = b.finish(self._packed(root.shape, self.values[root], result))
        local.remove_dead(*local)
        return local

    def _keep_order(self, instr: Instruction) -> None:
        earlier = [anchor for x in instr.control_predecessors for anchor in self.anchors[x]]
        for before in earlier:
            for after in self.b.copies:
                self.b.computation.add_control_edge(before, after)
        self.anchors[instr] = self.b.copies or list(dict.fromkeys(earlier))

    def _packed(self, shape: Shape, value: Value, tilings: Sequence[Tiling]) -> Instruction:
        goals = (tiling if tiling.device is None else tiling.unsplit() for tiling in tilings)
        return self.b.pack(shape, [reshard(self.b, x, goal).local for x, goal in zip(value, goals, strict=True)])

    def _visit(self, instr: Instruction, operands: list[Value]) -> Value:
        b = self.b
        match instr.op:
            case ops.Tuple() | ops.Domain():
                return [x for value in operands for x in value]
            case ops.GetTupleElement():
                return operands[0][leaves_taken(instr)]
            case ops.OptBarrier() | ops.AddDependency():
                tilings = [[_within(x.tiling, x.tiling.manual) for x in value] for value in operands]
                packed = list(map(self._packed, (x.shape for x in instr.operands), operands, tilings))
                return b.shards(emit_like(b, instr, packed, tilings[0], instr.op), instr.shape, tilings[0])
            case ops.While():
                return self._loop(instr, operands[0])
            case ops.Conditional():
                return self._branch(instr, operands)
        if (kind := marker(instr)) in (ENTER, LEAVE):
            if not isinstance(instr.shape, ArrayShape):
                raise HloError(f"{kind} %{instr.name} gives {instr.shape}, but must give an array", place=instr.place)
            results = [(regions.enter if kind == ENTER else regions.leave)(b, instr, operands[0][0])]
            wanted = self._wanted(instr, results)
        else:
            wanted = self._wanted(instr, [x for value in operands for x in value])
            if kind == CONSTRAINT:
                return [_constrained(b, x, tiling) for x, tiling in zip(operands[0], wanted, strict=True)]
            results = self._compute(instr, operands, wanted)
        return [reshard(b, x, tiling) for x, tiling in zip(results, wanted, strict=True)]

    def _wanted(self, instr: Instruction, inputs: Value) -> list[Tiling]:
        """The stated tilings, in the innermost manual region of the inputs."""
        manual = max((x.tiling.manual for x in inputs), key=lambda x: x.count, default=Split.whole(self.b.devices))
        return [_within(tiling, manual) for tiling in stated_tilings(instr, self.b.devices)]

    def _compute(self, instr: Instruction, operands: list[Value], wanted: list[Tiling]) -> Value:
        if (results := by_callback(self.b, instr, operands, wanted)) is not None:
            return results
        shapes = [*(x.shape for x in instr.operands), *leaves_of(instr.shape)]
        has_effect = instr.op.has_side_effect and target(instr) not in ELEMENTWISE_TARGETS
        if has_effect or not wanted or not all(map(_is_static_array, shapes)) or isinstance(instr.op, ops.Constant):
            return compute_whole(self.b, instr, operands, wanted)
        arrays = [value[0] for value in operands]
        if not wanted[0].unreduced.is_whole and (
            terms := by_terms(self.b, instr, arrays, wanted[0], lambda xs, goal: self._by_rule(instr, xs, [goal])[0])
        ):
            return [terms]
        return self._by_rule(instr, arrays, wanted)

    def _by_rule(self, instr: Instruction, arrays: list[Shard], wanted: list[Tiling]) -> Value:
        rule = RULES.get(type(instr.op))
        return (rule and rule(self.b, instr, arrays, wanted)) or by_factors(self.b, instr, arrays, wanted)

    def _callee_tilings(self, instr: Instruction, value: Value) -> list[Tiling]:
        """The tilings in which a value enters a callee: those stated for `instr`, or else those that it has."""
        stated = stated_tilings(instr, self.b.devices) if instr.sharding else [x.tiling for x in value]
        return [_within(tiling, x.tiling.manual) for tiling, x in zip(stated, value, strict=True)]

    def _loop(self, instr: Instruction[ops.While], state: Value) -> Value:
        b, op = self.b, instr.op
        tilings = self._callee_tilings(op.body.parameters[0] if op.body.parameters[0].sharding else instr, state)
        condition = _Partitioner(op.condition, b.context).run([tilings], [Tiling.replicated(0, b.devices)])
        body = _Partitioner(op.body, b.context).run([tilings], tilings)
        loop = emit_like(b, instr, [self._packed(instr.shape, state, tilings)], tilings, ops.While(condition, body))
        return b.shards(loop, instr.shape, tilings)

    def _branch(self, instr: Instruction[ops.Conditional], operands: list[Value]) -> Value:
        b, ((selector,), *values) = self.b, operands
        results = self._wanted(instr, [selector])
        arguments, branches = [reshard(b, selector, selector.tiling.unsplit()).local], []
        for branch, value in zip(instr.op.branch_computations, values, strict=True):
            tilings = self._callee_tilings(branch.parameters[0], value)
            arguments.append(self._packed(branch.parameters[0].shape, value, tilings))
            branches.append(_Partitioner(branch, b.context).run([tilings], results))
        return b.shards(emit_like(b, instr, arguments, results, ops.Conditional(tuple(branches))), instr.shape, results)
