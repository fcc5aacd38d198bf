"""Repairing a dumped step that one of XLA's passes has left invalid or incomplete on purpose, so that it can run."""

from __future__ import annotations

from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import compatible


def repair_dump(module: Module, earlier: Module | None) -> None:
    """Edit a step that has not been verified, given the last right one. Other faults are left for the verifier."""
    if earlier is not None:
        _restore_result_sharding(module, earlier)
    for computation in module.computations():
        for instr in list(computation):
            if isinstance(instr.op, ops.Scatter):
                _sort_window_dims(computation, instr)


def _restore_result_sharding(module: Module, earlier: Module) -> None:
    """The partitioner ends by dropping the root's sharding, without which the shards cannot be put together."""
    root, before = module.entry.root, earlier.entry.root
    both_local = all(x.entry.name.endswith("_spmd") for x in (module, earlier))
    if both_local and root.sharding is None and compatible(root.shape, before.shape):
        root.sharding = before.sharding


def _sort_window_dims(computation: Computation, scatter: Instruction[ops.Scatter]) -> None:
    """`layout_normalization` permutes `update_window_dims`, and `scatter_simplifier` then transposes the updates."""
    window, first = scatter.op.update_window_dims, len(scatter.operands) // 2 + 1
    sources, updates = dict(zip(sorted(window), window, strict=True)), scatter.operands[first:]
    if tuple(sources) == window or len(sources) < len(window):
        return
    if all(set(window) <= set(range(x.array.rank)) for x in updates):
        b = Builder(computation, scatter)
        transposed = [b.transpose(x, (sources.get(d, d) for d in range(x.array.rank))) for x in updates]
        op = scatter.op.replace(update_window_dims=tuple(sources))
        computation.update(scatter, op=op, operands=[*scatter.operands[:first], *transposed])
