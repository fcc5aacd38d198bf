"""The results of a module that two right platforms may give differently, whatever their rounding.

They depend on `rng`, an unstable sort, an approximate top-k, a TPU's `Eigh` or uninitialised memory; or, beyond one CPU
device, on the default `rng-bit-generator` or a scatter that may overwrite.
"""

from __future__ import annotations

import dataclasses

from hlo_tools.analysis.devices import grid_of
from hlo_tools.debug.execution.case import Case
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import RngAlgorithm
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module

_TARGETS = {
    "AllocateBuffer": "uninitialised memory",
    "ApproxTopK": "an approximate top-k",
    "Eigh": "the signs of eigenvectors",
}


def unspecified_results(module: Module, platform: str) -> dict[int, str]:
    """For each such position among the results, what it depends on. All that a call gives depends on all within it."""
    is_host = platform in ("cpu", "xla", "interpreter") and grid_of(module).size == 1
    within: dict[Computation, str | None] = {}
    reasons: dict[Instruction, str | None] = {}
    for computation in module.computations():
        for instr in computation.post_order():
            inherited = [*(reasons[x] for x in instr.operands), *(within[x] for x in instr.op.callees)]
            reasons[instr] = next(filter(None, inherited), None) or _reason(instr, is_host)
        within[computation] = reasons[computation.root]
    root = module.entry.root
    owners = [x for x in (root.operands if isinstance(root.op, ops.Tuple) else [root]) for _ in x.shape.arrays()]
    return {position: reason for position, x in enumerate(owners) if (reason := reasons[x])}


def _reason(instr: Instruction, is_host: bool) -> str | None:
    """On one CPU, XLA lays out random bits and orders a scatter's updates as the interpreter does."""
    match instr.op:
        case ops.Rng():
            return "random numbers that each backend draws in its own way"
        case ops.RngBitGenerator(algorithm) if algorithm is RngAlgorithm.DEFAULT and not is_host:
            return "random bits that each backend draws in its own way"
        case ops.Sort(is_stable=False) if len(instr.operands) > 1:
            return "the order of ties in an unstable sort"
        case ops.Scatter(unique_indices=False, to_apply=combiner) if not is_host:
            overwrites = isinstance(combiner.root.op, ops.Parameter | ops.Tuple)
            return "the order in which a scatter overwrites" if overwrites else None
        case ops.CustomCall(custom_call_target=target):
            return _TARGETS.get(target)
    return None


def without_results(case: Case, positions: list[int]) -> Case:
    """So that bisection does not blame a pass for those that are unspecified."""
    if not positions:
        return case
    module = case.module.clone()
    b, root = Builder(module.entry), module.entry.root
    count = len(root.shape.arrays())
    kept = [i for i in range(count) if i not in positions]
    module.entry.root = b.tuple_of(
        [root.operands[i] if isinstance(root.op, ops.Tuple) else b.element(root, i) for i in kept]
    )
    for drawn in [x for x in module.instructions() if isinstance(x.op, ops.Rng)]:  # which would stay, though unused
        assert drawn.parent is not None
        drawn.parent.replace_uses(drawn, Builder(drawn.parent, drawn).zeros(drawn.array))
        drawn.parent.remove(drawn)
    module.entry.remove_dead(*module.entry)
    extras = tuple((name, text) for name, text in module.extras if "sharding_propagation" not in name)
    module = dataclasses.replace(module, entry_layout=None, aliases=(), memory_kinds=(), extras=extras)
    module.name_uniquely()
    return case.with_module(module, case.arguments)
