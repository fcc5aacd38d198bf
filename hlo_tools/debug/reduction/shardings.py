"""Stating every sharding before a reduction, since a removed instruction can no longer propagate one."""

from __future__ import annotations

import dataclasses

from hlo_tools.debug.execution.case import Case
from hlo_tools.options import Options
from hlo_tools.platforms.registry import transforms


def with_all_shardings(case: Case) -> Case | None:
    """A global module with the sharding of every instruction stated, in GSPMD's terms. None for any other module."""
    if case.module.num_partitions == 1 or case.grid.partitions > 1:
        return None
    module = transforms(["shardy-import", "sharding-propagation"]).optimize(case.module, Options())
    module.extras = tuple((name, text) for name, text in module.extras if "xla.sdy." not in text)
    return dataclasses.replace(case, module=module)
