"""The results of a module that two right platforms may give differently, whatever their rounding."""

from __future__ import annotations

from hlo_tools.analysis.devices import grid_of
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import RngAlgorithm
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
