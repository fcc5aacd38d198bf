"""Hold each of our rules to the prover, wherever it fires in its tests and on random programs.

    python -m tools.proofs.audit [--seeds=N] [RULE...]

Exits with 1 unless all that docs/passes.md says of the rules is true: an exact rule is proved at every firing, and so
is a licensed one on integers, while on floats it is refuted without its licence. `claims.py` has the exceptions.
Nor may a step of any other pass be refuted in its test cases.
"""

from __future__ import annotations

import argparse
import re
import sys
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import hlo_tools
from hlo_tools.debug.bisection.pipeline_proofs import licences, prove_pipeline
from hlo_tools.debug.bisection.step_proofs import RewriteProver, StepProver
from hlo_tools.debug.proof.cones import wide_cones
from hlo_tools.debug.proof.verdicts import Outcome
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.registry import Pass, Replacement
from hlo_tools.passes.rewriting import involves_floats
from hlo_tools.platforms.registry import transforms
from tests.generators.bounded_chains import BoundedChain
from tests.generators.chains import Chain
from tests.generators.indexed_chains import IndexedChain
from tests.generators.programs import random_module
from tools.proofs.claims import UNPROVED, audited_rules

CASES = Path(__file__).parents[2] / "tests" / "passes" / "cases"
SEEDS = 150  # as many as the rules' own random tests take
SECONDS = 120.0  # the slowest proofs take a tenth of that, on an idle machine
_UNPROVED_SECONDS = 10.0
_PASS_SECONDS = 1.0


class Run(NamedTuple):
    source: str
    module: Module
    passes: str
    options: Options = Options()


def case_runs(pattern: str = "*") -> Iterator[Run]:
    for case in sorted(CASES.glob(f"{pattern}.hlo")):
        (command,) = re.findall(r"^// RUN: hlo-opt %s (.*) \| FileCheck %s$", case.read_text(), re.MULTILINE)
        flags = dict(flag.removeprefix("--").split("=", 1) for flag in command.split())
        yield Run(case.name, hlo_tools.load(case), flags.pop("passes"), Options.of(flags))


def random_runs(seeds: Iterable[int]) -> Iterator[Run]:
    for seed in seeds:
        yield Run(f"indexed chain {seed}", IndexedChain(seed).module(steps=16), "algsimp")
        yield Run(f"bounded chain {seed}", BoundedChain(seed).module(steps=16), "algsimp")
        yield Run(f"chain {seed}", Chain(seed).module(steps=20), "simplification")
        yield Run(f"program {seed}", random_module(seed), "simplification")


class Doubt(NamedTuple):
    """A firing that should have been proved."""

    outcome: Outcome
    text: str
    pair: tuple[Module, Module]


@dataclass
class Record:
    """How the firings of one rule fared, all with no licence granted."""

    exact: Counter[Outcome] = field(default_factory=Counter)
    licensed: Counter[Outcome] = field(default_factory=Counter)  # those on floats, if it needs a licence there
    doubts: list[Doubt] = field(default_factory=list)

    @property
    def is_proved(self) -> bool:
        return bool(self.exact) and not self.doubts


class _Auditor(Observer):
    def __init__(self, wanted: Collection[str], seconds: float) -> None:
        self.records: defaultdict[str, Record] = defaultdict(Record)
        self.source = ""
        self._rules = {name: rule for name, rule in audited_rules().items() if name in wanted or not wanted}
        self._provers = StepProver(seconds), StepProver(min(seconds, _UNPROVED_SECONDS))

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        self._rewrites = [RewriteProver(prover, module) for prover in self._provers]
        return True

    def before_replacement(self, rule: str, instr: Instruction, replacement: Replacement) -> None:
        if rule not in self._rules:
            return
        rewrites = self._rewrites[rule in UNPROVED]
        verdict, record = rewrites.verdict(instr, replacement.new), self.records[rule]
        is_licensed = self._rules[rule].floats_need and involves_floats(instr)
        (record.licensed if is_licensed else record.exact)[verdict.outcome] += 1
        if not is_licensed and verdict.outcome is not Outcome.PROVED:
            text = f"{self.source}: {instr!r}: {verdict.reason}"
            first, second = (x.clone() for x in wide_cones(rewrites.module, instr, replacement.new))
            record.doubts.append(Doubt(verdict.outcome, text, (first, second)))


def audit(runs: Iterable[Run], wanted: Collection[str] = (), seconds: float = SECONDS) -> dict[str, Record]:
    auditor = _Auditor(wanted, seconds)
    for run in runs:
        auditor.source = run.source
        transforms([run.passes]).optimize(run.module, run.options, [auditor])
    return dict(auditor.records)


def faults(records: dict[str, Record]) -> Iterator[str]:
    """Where the records contradict the claims."""
    rules = audited_rules()
    for name, record in records.items():
        for doubt in record.doubts:
            if doubt.outcome is Outcome.REFUTED or name not in UNPROVED:
                yield f"{name} is {doubt.outcome.value} in {doubt.text}"
        if rules[name].floats_need and not record.licensed[Outcome.REFUTED]:
            yield f"{name} has a licence, but is not refuted without it"


def refuted_steps(runs: Iterable[Run]) -> Iterator[str]:
    """Most expanders are beyond the prover, so its search for counterexamples gets little time."""
    for run in runs:
        prover = StepProver(_PASS_SECONDS, licences(run.options))
        for step, verdict, *_ in prove_pipeline(run.module, transforms([run.passes]), run.options, prover):
            if verdict.outcome is Outcome.REFUTED:
                yield f"{step.label} is refuted in {run.source}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rules", nargs="*", metavar="RULE", help="Only these. Their doubtful firings are printed.")
    parser.add_argument("--seeds", type=int, default=SEEDS, help="How many random programs of each kind.")
    parser.add_argument("--timeout", type=float, default=SECONDS, help="Seconds for each firing.")
    flags = parser.parse_args()
    if unknown := set(flags.rules).difference(audited_rules()):
        parser.error(f"no such rule: {', '.join(sorted(unknown))}")
    records = audit([*case_runs(), *random_runs(range(flags.seeds))], flags.rules, flags.timeout)
    for doubt in (x for name in flags.rules for x in records.get(name, Record()).doubts[:3]):
        for module in doubt.pair:
            module.name_uniquely()
        print(f"// {doubt.text}", *(module.to_text() for module in doubt.pair), sep="\n")
    found = [*faults(records), *(f"{x} never fired" for x in flags.rules or audited_rules() if x not in records)]
    if not flags.rules:
        found += refuted_steps(run for run in case_runs() if not run.passes.startswith("algsimp"))
    for name in UNPROVED:
        if records.get(name, Record()).is_proved:
            print(f"note: {name} is listed as unproved, but these firings are all proved")
    total = sum((record.exact for record in records.values()), Counter[Outcome]())
    print(*found, f"{total[Outcome.PROVED]:,} of {total.total():,} exact firings are proved", sep="\n")
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
