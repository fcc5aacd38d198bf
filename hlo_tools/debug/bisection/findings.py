"""What a bisection finds."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field
from typing import NamedTuple

from hlo_tools.debug.bisection.failures import symptom
from hlo_tools.debug.differential.compare import Mismatch
from hlo_tools.debug.execution.case import Case
from hlo_tools.errors import InternalError, PlatformCrash
from hlo_tools.formats.loaded import Loaded
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sources import SourceLine


class Blame(enum.Enum):
    CLEAN = enum.auto()
    INCONCLUSIVE = enum.auto()  # nothing could be compared
    PASS = enum.auto()
    BACKEND = enum.auto()  # the module is still right after the last pass
    UNPLACED = enum.auto()  # the result is wrong, but the steps that could tell why cannot run
    TRANSLATION = enum.auto()  # what we hand to a foreign compiler no longer means what the input meant
    SCRIPT = enum.auto()  # all we know is that the user's script fails

    @property
    def is_fault(self) -> bool:
        return self not in (Blame.CLEAN, Blame.INCONCLUSIVE)


class CompilationStep(NamedTuple):
    """A point in a compilation, named after what happened last."""

    label: str  # tells it from the other steps: a dump's name, or a number and a pass
    pass_name: str | None = None
    rule: str | None = None
    rewritten: str | None = None  # the instruction that the rule replaced
    limit: int | None = None  # the --bisect_limit that stops here


class Skipped(NamedTuple):
    step: CompilationStep
    reason: str


class Divergence(NamedTuple):
    """An instruction whose operands are right and whose value is not."""

    instr: Instruction
    stack: list[SourceLine]  # innermost first
    iterations: tuple[int, ...] = ()  # of the loops around it, outermost first, from 0


@dataclass
class Finding:
    module: str
    blame: Blame
    case: Case | None = None  # the module and the arguments that show the fault
    mismatches: list[Mismatch] = field(default_factory=list)
    crash: str | None = None  # why there was no result to compare
    failure: PlatformCrash | None = None  # the error behind that
    step: CompilationStep | None = None  # the first that is wrong
    last_right: CompilationStep | None = None
    suspects: list[CompilationStep] = field(default_factory=list)  # the skipped steps between those two
    skipped: list[Skipped] = field(default_factory=list)
    steps_compared: int = 0
    divergence: Divergence | None = None
    reduced: Case | None = None
    stablehlo: str | None = None  # the input as it stands, if it is that which was judged, and not the module
    in_reference: bool = False  # it is the reference platform that is wrong
    wrong_dump: Loaded | None = None  # in a folder: the wrong step, its arguments, and the results that it should give
    remarks: list[str] = field(default_factory=list)

    @property
    def pass_name(self) -> str | None:
        return self.step.pass_name if self.step else None

    def is_same_fault(self, sought: Finding) -> bool:
        """A finding from dumps knows no rule, so any rule of its pass will do."""
        if sought.step and sought.step.rule and not (self.step and self.step.rule == sought.step.rule):
            return False
        return (self.blame, self.pass_name) == (sought.blame, sought.pass_name) and self.fails_like(sought)

    def fails_like(self, sought: Finding) -> bool:
        """Whether both have wrong results, or the same crash."""
        return self.blame.is_fault and symptom(self.crash) == symptom(sought.crash)

    def record(self, error: PlatformCrash | InternalError) -> None:
        """There is no result, for this reason."""
        self.crash = str(error)
        self.failure = error if isinstance(error, PlatformCrash) else PlatformCrash(self.crash)
