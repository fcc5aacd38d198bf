"""Verdicts of the prover, on two modules or on the steps of a compilation, as text and as JSON."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from hlo_tools.debug.bisection.step_proofs import StepProof, overall
from hlo_tools.debug.proof.verdicts import Counterexample, Outcome, Verdict
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import braces
from hlo_tools.ir.types import Array
from hlo_tools.report.literals import literal_text
from hlo_tools.report.terminal import printable

_ELEMENTS_SHOWN = 16
_ARGUMENTS_SHOWN = 6
_STEPS_SHOWN = 20
_Data = dict[str, Any]


def verdict_data(verdict: Verdict) -> _Data:
    example = verdict.counterexample
    return {
        "verdict": verdict.outcome.value,
        "reason": verdict.reason or None,
        "counterexample": example and _counterexample_data(example),
    }


def _counterexample_data(example: Counterexample) -> _Data:
    """Values are text, since JSON has no NaN."""
    first, second = (_array_text(x).partition(" ")[2] for x in (example.first, example.second))
    arguments = [_array_text(x) for x in example.arguments]
    return {
        "result": example.result,
        "index": list(example.index),
        "of_sizes": example.of_sizes,
        "first": first,
        "second": second,
        "arguments": arguments,
    }


def _array_text(array: Array) -> str:
    """On one line. A large one is elided."""
    shape = Literal.viewing(array).shape
    return " ".join(literal_text(shape, iter([array])).split()) if array.size <= _ELEMENTS_SHOWN else f"{shape} {{...}}"


def verdict_lines(data: _Data) -> Iterator[str]:
    """Of two modules."""
    if example := data["counterexample"]:
        yield f"refuted: {_element(example)} is {example['first']} in the first, and {example['second']} in the second"
        yield from _argument_lines(example)
        yield printable(f"  saved for --inputs as {data['inputs']}")
    elif data["verdict"] == Outcome.PROVED.value:
        yield f"proved: the results are the same for all arguments{_under(data)}"
        yield from (f"  {reason}" for reason in filter(None, [data["reason"]]))
    else:
        yield printable(f"unknown: {data['reason']}")


def _under(data: _Data) -> str:
    return f", under the licences {' and '.join(data['licences'])}" if data["licences"] else ""


def _element(example: _Data) -> str:
    if example["of_sizes"]:
        return f"the size of result {example['result']}"
    return f"result {example['result']}" + (f" at {braces(example['index'])}" if example["index"] else "")


def _argument_lines(example: _Data) -> Iterator[str]:
    for number, text in enumerate(example["arguments"][:_ARGUMENTS_SHOWN]):
        yield f"  argument {number} = {text}"
    if more := example["arguments"][_ARGUMENTS_SHOWN:]:
        yield f"  and {len(more)} more argument(s)"


def steps_data(proofs: Sequence[StepProof]) -> _Data:
    """`steps` leaves out those that are proved, unless a rule is right only thanks to the rest of the module."""
    counts = Counter(proof.verdict.outcome for proof in proofs)
    listed = [x for x in proofs if x.verdict.outcome is not Outcome.PROVED or x.local]
    return {
        "verdict": overall(proofs).value,
        **{outcome.value: counts[outcome] for outcome in Outcome},
        "steps": [_step_data(proof) for proof in listed],
    }


def _step_data(proof: StepProof) -> _Data:
    step = proof.step
    names = {"step": step.label, "pass": step.pass_name, "rule": step.rule, "instruction": proof.where or None}
    return names | verdict_data(proof.verdict) | {"rule_refuted": proof.local is not None}


def steps_summary(data: _Data) -> str:
    total = sum(data[outcome.value] for outcome in Outcome)
    others = "".join(f", {data[x.value]} {x.value}" for x in (Outcome.REFUTED, Outcome.UNKNOWN) if data[x.value])
    return f"{data['proved']} of {total} step(s) proved{others}" if total else "no pass changed the module"


def steps_lines(data: _Data) -> Iterator[str]:
    """The steps that are not simply proved, the refuted first."""
    steps = sorted(data["steps"], key=lambda step: not step["counterexample"])
    for step in steps[:_STEPS_SHOWN]:
        yield f"  {step['verdict']}: {step['step']}" + (f" on {step['instruction']}" if step["instruction"] else "")
        if example := step["counterexample"]:
            yield f"    {_element(example)} was {example['first']} and is {example['second']}"
            yield from (f"  {line}" for line in _argument_lines(example))
        elif step["verdict"] == Outcome.PROVED.value:
            yield "    it is wrong for some operands, but that changes no result of this module"
        else:
            yield f"    {step['reason']}"
    if more := steps[_STEPS_SHOWN:]:
        yield f"  and {len(more)} more, which --json lists"
