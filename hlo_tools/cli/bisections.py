"""The progress, reproducers and closing report of `hlo-bisect`."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import hlo_tools
from hlo_tools import formats
from hlo_tools.cli import streams
from hlo_tools.cli.command import Status
from hlo_tools.debug.arguments import saved
from hlo_tools.debug.bisection.compile_only import CompileOnlyBisector
from hlo_tools.debug.bisection.compilers import CompilerUnderTest
from hlo_tools.debug.bisection.findings import Blame, Finding
from hlo_tools.debug.bisection.folders import FolderBisector
from hlo_tools.debug.bisection.modules import ModuleBisector
from hlo_tools.debug.bisection.sandbox import PassCrash
from hlo_tools.debug.differential.compare import Bounds
from hlo_tools.debug.differential.liberties import Liberties
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.execution.devices import first_arguments
from hlo_tools.debug.reduction.delta_debugging import reduce_case
from hlo_tools.debug.reduction.reproducer import Reproducer, write_reproducer
from hlo_tools.debug.reduction.script import script_predicate
from hlo_tools.errors import HloError
from hlo_tools.formats.dump_folder import list_dump
from hlo_tools.formats.module_choice import choose_dumped, choose_loaded
from hlo_tools.formats.snippets import is_mlir
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.platforms.registry import find
from hlo_tools.plugins.loading import plugin_flags
from hlo_tools.report.bisection import finding_json, finding_text

_XLA_BOUNDS = 0.01, 0.1


@dataclass
class Bisections:
    """All fields but the last are the command's flags."""

    options: Options
    platform: str | None
    reference_platform: str
    passes: str | None
    inputs: tuple[str, ...]
    abs_error: float | None
    rel_error: float | None
    accept_rounding: bool
    module: str | None
    script: str | None
    dump_path: str | None
    output_format: str
    all_computations: bool
    reduce_seconds: float
    timeout: float | None
    reports: list[tuple[Finding, Reproducer | None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.dump_path:
            streams.check_makeable(self._folder)

    def run_file(self, path: str, selection: formats.Selection) -> None:
        case, remarks = self._load(path, selection)
        if self.script:
            finding = self._by_script(case, self.script)
        else:
            bisector = self._bisector(self._bounds)
            bisect = (
                bisector.search if isinstance(bisector, CompileOnlyBisector) and not self.inputs else bisector.bisect
            )
            finding = bisect(case, None if selection.entry else _stablehlo_of(case.module))
        finding.remarks[:0] = remarks
        reproducer = None
        if finding.blame.is_fault:
            command = [os.path.abspath(self.script)] if self.script else self._command(finding, self._bounds)
            reproducer = self._write(finding.reduced or finding.case or case, command, text=finding.stablehlo)
        self.reports.append((finding, reproducer))

    def run_folder(self, path: str) -> None:
        chosen = choose_dumped(list_dump(path), self.module)
        bounds = Bounds(self.abs_error, self.rel_error, self._liberties("xla"))
        identities = self.options.identity_custom_calls
        bisector = FolderBisector(bounds, self._seconds, list(self.inputs), streams.say, identities)
        compiler = self._bisector(bounds) if self.platform else None
        for dumped in chosen:
            finding = bisector.bisect(dumped)
            if compiler and finding.blame.is_fault:
                compiler.replay(finding)
            self.reports.append((finding, self._write_for_dump(finding, bounds)))
        if self.inputs and self._compared_nothing:
            for skipped in self.reports[-1][0].skipped[:1]:
                raise HloError(f"no module could be compared on these arguments: {skipped.reason}")

    def finish(self, as_json: bool) -> Status:
        self._warn_of_remarks()
        worst = max(self.reports, key=lambda report: (report[0].blame.is_fault, report[0].blame is not Blame.CLEAN))
        if as_json:
            streams.write_json(finding_json(*worst) | {"modules": [finding_json(*x) for x in self.reports]})
        else:
            streams.write_texts(finding_text(*report) for report in self.reports)
        if self._compared_nothing:
            raise HloError("nothing could be compared, so a fault is not ruled out")
        if worst[0].crash or worst[0].blame is Blame.TRANSLATION:
            return Status.CRASH
        return Status.DIFFERENT if worst[0].blame.is_fault else Status.FINE

    def _warn_of_remarks(self) -> None:
        for finding, _ in self.reports:
            for remark in finding.remarks:
                streams.warn(f"{finding.module}: {remark}" if len(self.reports) > 1 else remark)

    @property
    def _compared_nothing(self) -> bool:
        return all(finding.blame is Blame.INCONCLUSIVE and not finding.steps_compared for finding, _ in self.reports)

    @property
    def _platform(self) -> str:
        return self.platform or "cpu"

    @property
    def _only_compiles(self) -> bool:
        return find(self._platform).only_compiles(self.options)

    @property
    def _seconds(self) -> float:
        return self.timeout or math.inf

    @property
    def _bounds(self) -> Bounds:
        given = (self.abs_error, self.rel_error)
        absolute, relative = (default if x is None else x for x, default in zip(given, _XLA_BOUNDS, strict=True))
        return Bounds(absolute, relative, self._liberties(self.reference_platform.lower()))

    def _liberties(self, other: str) -> Liberties | None:
        return Liberties.of(self._platform.lower(), other) if self.accept_rounding else None

    @property
    def _folder(self) -> Path:
        return Path(self.dump_path or Path(tempfile.gettempdir(), "hlo_bisect"))

    def _load(self, path: str, selection: formats.Selection) -> tuple[Case, list[str]]:
        loaded, remarks = self._first_module(path, selection)
        arguments = first_arguments(loaded, list(self.inputs), self.options, remarks.append)
        return Case.of(loaded.module, arguments, self.options), remarks

    def _first_module(self, path: str, selection: formats.Selection) -> tuple[formats.Loaded, list[str]]:
        loaded, *others = choose_loaded(formats.load_all(path, selection), self.module)
        hlo_tools.verify(loaded.module)
        return loaded, [f"only the first of the {len(others) + 1} modules in {path} is bisected"] if others else []

    def _bisector(self, bounds: Bounds) -> ModuleBisector:
        passes = None if self.passes is None else (self.passes,)
        options = self.options.without_dumps()  # there would be some for each of the many compilations
        reference = find("interpreter" if self.reference_platform.lower() == "default" else self.reference_platform)
        return (CompileOnlyBisector if self._only_compiles else ModuleBisector)(
            CompilerUnderTest(find(self._platform), options, self._seconds, passes, forks=bool(self.timeout)),
            bounds,
            None if reference is find("interpreter") else CompilerUnderTest(reference, options, self._seconds),
            self._reduce if self.reduce_seconds else None,
            streams.say,
        )

    def _by_script(self, case: Case, script: str) -> Finding:
        fails = script_predicate(script, seconds=self.timeout)
        if not fails(case):
            return Finding(case.module.name, Blame.CLEAN, remarks=["the script succeeds on the whole module"])
        return Finding(case.module.name, Blame.SCRIPT, case, reduced=self._reduce(case, fails, []))

    def _reduce(self, case: Case, still_fails: Callable[[Case], bool], suspects: list[str]) -> Case:
        def progress(smaller: Case) -> None:
            elements = sum(x.size for x in smaller.arguments)
            streams.say(f"still fails with {smaller.instruction_count} instructions, on {elements:,} element(s)")

        return reduce_case(
            case,
            still_fails,
            seconds=self.reduce_seconds,
            suspects=suspects,
            progress=progress,
            any_entry=self.all_computations,
        )

    def _command(self, finding: Finding, bounds: Bounds) -> list[str]:
        """What shows the fault again. Only this command takes chosen passes, outlives ours, or hands XLA text."""
        platform = self.reference_platform if finding.in_reference else self._platform
        flags = [f"--platform={platform}", *bounds.as_flags()]
        flags += [f"--timeout={self.timeout:g}"] if finding.crash and self.timeout else []
        flags += self.options.without_dumps().as_flags() + plugin_flags()
        chosen = [] if self.passes is None or finding.in_reference else [f"--passes={self.passes}"]
        if chosen or finding.stablehlo or self._only_compiles or isinstance(finding.failure, PassCrash):
            return ["hlo-bisect", *chosen, "--reduce_seconds=0", *flags]
        return ["run-hlo-module", *flags]

    def _write(self, case: Case, command: list[str], folder: Path | None = None, text: str | None = None) -> Reproducer:
        return write_reproducer(
            case,
            folder or self._folder,
            command,
            output_format=self.output_format,
            stablehlo=text,
            inputs_flag=not self.script,
            warn=streams.warn,
        )

    def _write_for_dump(self, finding: Finding, bounds: Bounds) -> Reproducer | None:
        """With no compiler that has the fault, the reproducer is the wrong step and the right result."""
        folder = self._folder.absolute() / finding.module
        if finding.reduced:
            return self._write(finding.reduced, self._command(finding, bounds), folder)
        if (wrong := finding.wrong_dump) is None:
            return None
        expected = folder / "expected.npz"
        flags = ["--platform=interpreter", "--reference_platform=", f"--expected_outputs={expected}"]
        flags += Options(identity_custom_calls=self.options.identity_custom_calls).as_flags()
        command = ["run-hlo-module", *flags, *bounds.as_flags(), *plugin_flags()]
        reproducer = self._write(Case(wrong.module, wrong.arguments or []), command, folder)
        streams.write(saved.saved_results(wrong.results or []), str(expected))
        return reproducer


def _stablehlo_of(module: Module) -> str | None:
    """The text that it was read from, if that is MLIR."""
    places = (instr.place for instr in module.entry if instr.place)
    text = next((place.source.text for place in places), "")
    return text if is_mlir(text) else None
