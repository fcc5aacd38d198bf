"""Print the figures of docs/proving.md. It needs the extra `dev`.

    python -m tools.proofs [--every N] CORPUS [FIGURE...]

CORPUS is the folder that holds `programs` and `reports`. Exits with 1 if a figure misses its bound.
"""

from __future__ import annotations

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hlo_tools
from hlo_tools.debug.bisection.pipeline_proofs import prove_pipeline
from hlo_tools.debug.bisection.step_proofs import StepProver
from hlo_tools.debug.proof.verdicts import Outcome
from hlo_tools.options import Options
from hlo_tools.platforms.registry import transforms
from tools.proofs import audit
from tools.proofs.claims import audited_rules

Figures = Iterator[tuple[str, bool]]  # a line of text, and whether its bound is kept

WRONG_RULES = Path(__file__).with_name("wrong_rules")
LONG_RUNS = {"test_scalar_operations": 1, "test_elements": 1, "test_mutations": 10}  # and how many seeds
LEAST_PROVED = 0.9
MEDIAN_SECONDS = 10
STEP_SECONDS = 10  # the default of hlo-opt


def report_of(command: str, *words: object) -> dict[str, Any]:
    """What a command prints under --json."""
    start = f"from hlo_tools.cli.{command.replace('-', '_')} import main; main()"
    done = subprocess.run([sys.executable, "-c", start, "--json", *map(str, words)], capture_output=True, text=True)
    if not done.stdout:
        sys.exit(f"{command} failed: {done.stderr}")
    return json.loads(done.stdout)


def xla_faults(corpus: Path, every: int) -> Figures:
    """The cases are those where `algsimp` is blamed when the failing inputs are given. They are too few to sample."""
    missed, count = [], 0
    with tempfile.TemporaryDirectory() as folder:
        flags = ["--platform=xla", "--reduce_seconds=0", f"--dump_path={folder}"]
        for path in sorted((corpus / "reports").glob("*.hlo")):
            if report_of("hlo-bisect", *flags, path, f"--inputs={path.with_suffix('.npz')}")["pass"] == "algsimp":
                count += 1
                missed += [path.stem] * (report_of("hlo-bisect", *flags, path, "--prove")["pass"] != "algsimp")
    yield f"{count - len(missed)} of {count} faults of algsimp are refuted with no inputs", len(missed) <= 1 < count
    yield from ((f"  not refuted: {name}", True) for name in missed)


def rules(corpus: Path, every: int) -> Figures:
    records = audit.audit([*audit.case_runs(), *audit.random_runs(range(0, audit.SEEDS, every))])
    exact = [name for name, rule in audited_rules().items() if not rule.floats_need]
    rest = [name for name in exact if name not in records or not records[name].is_proved]
    firings = sum((record.exact for record in records.values()), Counter[Outcome]())
    yield (
        f"{len(exact) - len(rest)} of {len(exact)} exact rules are proved at every firing "
        f"({firings[Outcome.PROVED]:,} of {firings.total():,} firings)",
        len(rest) <= len(exact) * (1 - LEAST_PROVED),
    )
    yield from (
        (f"  {name}: {records[name].doubts[0].text if name in records else 'no firing'}", True) for name in rest
    )
    licensed = [name for name in audited_rules() if name not in exact]
    needed = sum(name in records and records[name].licensed[Outcome.REFUTED] > 0 for name in licensed)
    yield f"{needed} of {len(licensed)} licensed rules are refuted without the licence", needed == len(licensed)
    refuted = firings[Outcome.REFUTED]
    yield f"{refuted} exact firings are refuted", not refuted


def wrong_rules(corpus: Path, every: int) -> Figures:
    flags = [f"--plugin={WRONG_RULES}.py", "--passes=algsimp", "--verify_passes=prove", "--split-input-file"]
    proofs = report_of("hlo-opt", *flags, f"{WRONG_RULES}.hlo")["proofs"]
    refuted = sum(any(x["rule"] == proof["name"] and x["counterexample"] for x in proof["steps"]) for proof in proofs)
    yield f"{refuted} of {len(proofs)} wrong rules are refuted", refuted == len(proofs)


def encoding(corpus: Path, every: int) -> Figures:
    """The long runs of the prover's own tests. Each prints its totals last."""
    for name, seeds in LONG_RUNS.items():
        command = [sys.executable, "-m", f"tests.debug.proof.{name}", "0", str(math.ceil(seeds / every))]
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
        lines = (done.stdout + done.stderr * bool(done.returncode)).splitlines()
        yield f"{name}: {lines[-1]}", not done.returncode


def simplification(corpus: Path, every: int) -> Figures:
    """Each module starts with no answer remembered. Time is this process's CPU time."""
    by_rules, whole, seconds = Counter[Outcome](), Counter[Outcome](), []
    for path in sorted((corpus / "programs").glob("*.hlo"))[::every]:
        module, start = hlo_tools.load(path), time.process_time()
        proofs = prove_pipeline(module, transforms(["simplification"]), Options(), StepProver(STEP_SECONDS))
        seconds.append(time.process_time() - start)
        for step, verdict, *_ in proofs:
            (by_rules if step.rule else whole)[verdict.outcome] += 1
            if verdict.outcome is not Outcome.PROVED:
                yield f"  {path.stem}: {step.label} is {verdict.outcome.value}: {verdict.reason}", True
    steps = by_rules + whole
    parts = (f"{x[Outcome.PROVED]:,} of {x.total():,}" for x in (steps, by_rules, whole))
    text = "{} steps of simplification are proved: {} rewrites by rules, and {} whole passes".format(*parts)
    yield text, steps[Outcome.PROVED] >= LEAST_PROVED * steps.total() > 0
    yield f"{steps[Outcome.REFUTED]} steps are refuted", not steps[Outcome.REFUTED]
    median = statistics.median(seconds)
    text = f"the median of {len(seconds)} modules takes {median:.2f} s, and the slowest {max(seconds):.1f} s"
    yield text, median < MEDIAN_SECONDS


FIGURES = {figure.__name__: figure for figure in (xla_faults, rules, wrong_rules, encoding, simplification)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, metavar="CORPUS")
    parser.add_argument("figures", nargs="*", metavar="FIGURE", help=f"Only these: {', '.join(FIGURES)}.")
    parser.add_argument("--every", type=int, default=1, metavar="N", help="Take every Nth module and seed.")
    flags = parser.parse_args()
    if unknown := set(flags.figures).difference(FIGURES):
        parser.error(f"no such figure: {', '.join(sorted(unknown))}")
    if flags.every < 1 or not all(any((flags.corpus / x).glob("*.hlo")) for x in ("programs", "reports")):
        parser.error("--every must be 1 or more, and CORPUS must have modules in `programs` and `reports`")
    all_kept = True
    for name in flags.figures or FIGURES:
        for text, is_kept in FIGURES[name](flags.corpus, flags.every):
            print(text if is_kept else f"{text}: MISSED", flush=True)
            all_kept &= is_kept
    return int(not all_kept)


if __name__ == "__main__":
    sys.exit(main())
