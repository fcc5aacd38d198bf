"""The first instruction that a backend gets wrong, by binary search over prefixes of the entry computation."""

from __future__ import annotations

import bisect
from collections.abc import Callable

from hlo_tools.analysis.origins import Origins
from hlo_tools.debug.bisection.findings import Divergence
from hlo_tools.debug.execution.case import Case
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.module import Module

_COMPUTE_NOTHING = (ops.Parameter, ops.Constant, ops.Tuple, ops.GetTupleElement)


def first_wrong_instruction(case: Case, fails: Callable[[Case], bool]) -> Divergence:
    """The last instruction of the shortest prefix that fails. The whole module is known to fail."""
    module, live = case.module, _live(case.module)
    order = [x for x in live if not isinstance(x.op, _COMPUTE_NOTHING)] or [module.entry.root]
    position = bisect.bisect_left(order[:-1], True, key=lambda last: fails(_prefix(case, live.index(last))))
    return Divergence(order[position], Origins(module).stack(order[position]))


def _live(module: Module) -> list[Instruction]:
    return post_order([module.entry.root], lambda instr: instr.operands)


def _prefix(case: Case, last: int) -> Case:
    """The instructions up to `last`. Only their live-out values are results: more would change what is fused."""
    module = case.module.clone()
    entry, order = module.entry, _live(module)
    rest = set(order[last + 1 :])
    results = [x for x in order[: last + 1] if x is entry.root or not rest.isdisjoint(x.users)]
    entry.root = Builder(entry).tuple_of([x for x in results if not isinstance(x.op, ops.Parameter | ops.Constant)])
    entry.remove_dead(*entry)
    module.entry_layout, module.aliases, module.is_scheduled = None, (), False
    module.extras = tuple((name, text) for name, text in module.extras if "sharding_propagation" not in name)
    module.name_uniquely()
    return case.with_module(module, case.arguments)
