"""What `hlo-diff` does with two modules, and with each pair of modules in two dump folders."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from hlo_tools.analysis.devices import is_partitioned
from hlo_tools.cli import streams
from hlo_tools.debug.diff.changes import differences
from hlo_tools.debug.diff.constants import copy_known_constants, share_constants
from hlo_tools.debug.diff.folders import AFTER, BEFORE, Member, load_pair, pair_modules
from hlo_tools.debug.diff.runs import run_difference, signature_difference, with_global_signatures
from hlo_tools.debug.differential.compare import Bounds
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import first_arguments
from hlo_tools.errors import HloError
from hlo_tools.formats.dump_folder import list_dump
from hlo_tools.formats.loaded import Loaded
from hlo_tools.formats.module_choice import choose_dumped
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.platform import elided_constants
from hlo_tools.report.diff import diff_data
from hlo_tools.report.run_diff import run_data


@dataclass
class Comparisons:
    """The fields are the command's flags."""

    options: Options
    run: bool
    ignore_shape: bool
    inputs: tuple[str, ...]
    bounds: Bounds
    accept_rounding: bool
    timeout: float | None

    def of_modules(self, first: Loaded, second: Loaded) -> dict[str, Any]:
        if not self.run:
            return diff_data(first.module, second.module, ignore_shape=self.ignore_shape)
        a, b = with_global_signatures(first.module, second.module, self.options)
        if reason := signature_difference(a, b):
            raise HloError(reason)
        if elided := [*elided_constants(a), *elided_constants(b)]:
            share_constants(a, b)
            streams.warn(
                f"{b.name}: elided constants, such as %{elided[0].name}, are taken to be equal in both, by order of use"
            )
        found = run_difference(*self._cases(a, b, first, second), self.bounds, self.timeout or math.inf, self.options)
        for remark in found.remarks:
            streams.warn(f"{b.name}: {remark}")
        return run_data(a, b, found, self.accept_rounding)

    def _cases(self, a: Module, b: Module, first: Loaded, second: Loaded) -> tuple[Case, Case]:
        """The arguments are those of a module that is not partitioned, if one is not, and else of a snapshot."""
        giver = min(first, second, key=lambda x: (is_partitioned(x.module, self.options), x.arguments is None))
        arguments = first_arguments(giver, self.inputs, self.options, streams.warn)
        given = Case.of(giver.module, arguments, self.options)

        def case(module: Module) -> Case:
            return replace(given, module=module) if module.partitioning else Case.of(module, arguments, self.options)

        return case(a), case(b)

    def of_folders(self, first: str, second: str, wanted: str) -> dict[str, Any]:
        """`wanted` may name a module of either folder."""
        held = list_dump(first), list_dump(second)
        pairing = pair_modules(*held)
        titles = {x.title for x in choose_dumped([*held[0], *held[1]], wanted)}
        chosen = [pair for pair in pairing.pairs if any(x.dumped.title in titles for x in pair)]
        ours, theirs = ([x.dumped.title for x in side if x.dumped.title in titles] for side in pairing[1:])
        if self.inputs and len(chosen) != 1:
            raise HloError(f"--inputs is for one pair of modules, not {len(chosen)}", hint="--module picks one")
        pairs = [self._of_pair(*pair) for pair in chosen]
        same = all(x["same"] for x in pairs) and not ours and not theirs
        return {"same": same, "pairs": pairs, "only_in_first": ours, "only_in_second": theirs}

    def _of_pair(self, first: Member, second: Member) -> dict[str, Any]:
        """Inputs that differ explain any later difference, so the optimised modules come second. None is unknown."""
        row: dict[str, Any] = {"first": first.dumped.title, "second": second.dumped.title, "same": None, "stage": None}
        row |= {"reason": "the two were dumped at different stages", "comparison": None}
        for stage in (x for x in (BEFORE, AFTER) if x in first.paths and x in second.paths):
            row |= {"stage": stage, "reason": None, "comparison": None}
            try:
                row |= self._of_stage(first, second, *load_pair(first, second, stage))
            except HloError as error:
                row |= {"same": None, "reason": error.message}
            if not row["same"]:
                break
        return row

    def _of_stage(self, first: Member, second: Member, a: Module, b: Module) -> dict[str, Any]:
        """One folder may elide the constants that the other has. Values that rest on a guess show no difference."""
        elided = [*elided_constants(a), *elided_constants(b)]
        copy_known_constants(a, b)
        if not self.run:
            data = self.of_modules(Loaded(a), Loaded(b))
        elif not differences(a, b):
            return {"same": True}
        elif reason := signature_difference(a, b):
            return {"same": False, "reason": reason}
        else:
            snapshot = first.snapshot or second.snapshot
            data = self.of_modules(Loaded(a, snapshot.arguments if snapshot else None), Loaded(b))
            if elided and not data["same"]:
                raise HloError(f"the results differ, but the value of %{elided[0].name} is elided")
        return {"same": data["same"], "comparison": data}
