"""Starting loads early, so that several are in flight at once.

NVIDIA's assembler does this only within a basic block, and each exact division or square root ends one.
"""

from __future__ import annotations

from hlo_tools.backend.gpu.transforms.effects import is_arithmetic, is_load
from hlo_tools.backend.loop_ir.nodes import Assign, Block, ControlFlow, Statement, Value, blocks_of, operands_of

_MOST_REGISTERS = 32  # that the loads which are moved may fill


def hoist_loads(block: Block) -> None:
    """Move loads, with the arithmetic of their addresses, up to the last store, barrier or branch before them."""
    done: list[Statement] = []
    stretch: list[Assign] = []
    for statement in block.statements:
        if isinstance(statement, Assign) and (is_load(statement) or is_arithmetic(statement)):
            stretch.append(statement)
            continue
        for inner in blocks_of(statement) if isinstance(statement, ControlFlow) else ():
            hoist_loads(inner)
        done += [*_loads_first(stretch), statement]
        stretch = []
    block.statements[:] = [*done, *_loads_first(stretch)]


def _loads_first(stretch: list[Assign]) -> list[Assign]:
    early: set[Value] = set()
    registers = 0
    for load in filter(is_load, stretch):
        registers += max(1, load.result.type.bits * load.result.lanes // 32)
        if registers > _MOST_REGISTERS:
            break
        early.add(load.result)
    for result, op in reversed(stretch):
        if result in early:
            early.update(operands_of(op))
    return sorted(stretch, key=lambda statement: statement.result not in early)
