"""What `hlo-diff` does with two modules, and with each pair of modules in two dump folders."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from hlo_tools.cli import streams
from hlo_tools.debug.arguments.fake import fill_elided_constants
from hlo_tools.debug.diff.changes import differences
from hlo_tools.debug.diff.folders import AFTER, BEFORE, Member, load_pair, pair_modules
from hlo_tools.debug.diff.runs import require_same_signature, run_difference
from hlo_tools.debug.differential.compare import Bounds
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import first_arguments
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.formats.dump_folder import list_dump
from hlo_tools.formats.loaded import Loaded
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
        a, b = first.module, second.module
        if not self.run:
            return diff_data(a, b, ignore_shape=self.ignore_shape)
        require_same_signature(a, b)
        giver = second if first.arguments is None and second.arguments is not None else first
        arguments = first_arguments(giver, self.inputs, self.options, streams.warn)
        if not self.inputs and giver.arguments is None:
            for warning in fill_elided_constants(b):
                streams.warn(warning)
        _require_constants(a, b)
        cases = Case.of(a, arguments, self.options), Case.of(b, arguments, self.options)
        found = run_difference(*cases, self.bounds, self.timeout or math.inf)
        for remark in found.remarks:
            streams.warn(f"{b.name}: {remark}")
        return run_data(a, b, found, self.accept_rounding)

    def of_folders(self, first: str, second: str, wanted: str) -> dict[str, Any]:
        """`wanted` is part of a module's number or name, in either folder."""
        held = list_dump(first), list_dump(second)
        pairing = pair_modules(*held)
        chosen = [pair for pair in pairing.pairs if any(wanted in x.dumped.title for x in pair)]
        ours, theirs = ([x.dumped.title for x in side if wanted in x.dumped.title] for side in pairing[1:])
        if not (chosen or ours or theirs):
            hint = nearest_hint(wanted, [dumped.name for side in held for dumped in side])
            raise HloError(f"no module in either folder has {wanted!r} in its name", hint=hint)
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
        arguments = None
        if self.run:
            if not differences(a, b):
                return {"same": True}
            try:
                require_same_signature(a, b)
            except HloError as error:
                return {"same": False, "reason": error.message}
            _require_constants(a, b)
            if snapshot := first.snapshot or second.snapshot:
                arguments = snapshot.arguments
        data = self.of_modules(Loaded(a, arguments), Loaded(b))
        return {"same": data["same"], "comparison": data}


def _require_constants(*modules: Module) -> None:
    for constant in (x for module in modules for x in elided_constants(module)):
        hint = "hlo-dump --capture keeps constants, and so does --xla_dump_hlo_as_proto"
        raise HloError(f"the value of %{constant.name} is elided", place=constant.place, hint=hint)
