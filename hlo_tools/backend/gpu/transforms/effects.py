"""Which statements a load may be moved across."""

from __future__ import annotations

from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import Assign, ControlFlow, Statement, blocks_of

# fmt: off
_ARITHMETIC = (
    nodes.Unary, nodes.Binary, nodes.Fma, nodes.Compare, nodes.Select, nodes.Convert, nodes.Splat, nodes.Shuffle,
    nodes.Extract, nodes.Insert, nodes.Offset, nodes.Table, nodes.BlockId, nodes.ThreadId, nodes.SharedMemory,
)
# fmt: on


def is_arithmetic(statement: Statement) -> bool:
    """Whether it touches no memory, and waits for no other thread."""
    if isinstance(statement, ControlFlow):
        return all(is_arithmetic(inner) for block in blocks_of(statement) for inner in block.statements)
    return isinstance(statement, Assign) and isinstance(statement.op, _ARITHMETIC)


def is_load(statement: Statement) -> bool:
    return isinstance(statement, Assign) and isinstance(statement.op, nodes.Load)
