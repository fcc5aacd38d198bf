"""What `hlo-watch` found, as text and as JSON."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from hlo_tools.debug.watch.findings import Finding
from hlo_tools.debug.watch.recompilations import is_made_anew, reasons
from hlo_tools.debug.watch.summary import Function, Summary, Totals
from hlo_tools.report.tables import render, source_text, table

if TYPE_CHECKING:
    from hlo_tools.debug.nans.findings import NanFinding
    from hlo_tools.ir.module import Module

_ROWS = 12
_REASONS = 4
_NAMES = 4
_LARGE_SHARE = 0.25  # of all the time
_LONG_SECONDS = 1
_HEADINGS = ("function", "calls", "compilations", "compiling", "running", "defined at")


def report_json(summary: Summary) -> dict[str, Any]:
    functions = sorted(summary.functions.items(), key=lambda x: (x[0].is_builtin, -x[1].seconds))
    return {
        "findings": [
            {"kind": x.kind, "function": x.function, "call": x.call, "instruction": x.instruction}
            | {"source": x.source, "pass": x.pass_name, "reproducer": x.reproducer}
            for x in summary.findings
        ],
        "functions": [{"name": x.name, "calls": y.calls, "compilations": y.compilations} for x, y in functions],
    }


def finding_text(finding: Finding, inf: bool) -> str:
    what = "gives a wrong result" if finding.kind == "mismatch" else f"makes a NaN{' or an infinity' * inf}"
    return f"{finding.function}, call {finding.call}, {what}.\n{finding.text}"


def nan_text(
    module: Module | None, origins: Sequence[NanFinding], counts: Mapping[int, int], names: Sequence[str], doubt: str
) -> str:
    """The earliest origin in full, and the results that the backend gave NaNs, by JAX's `names` if it has them."""
    from hlo_tools.debug.watch.nans import failed_primitive
    from hlo_tools.report.nans import origin_text, source_of

    lines = [doubt] if doubt else []
    if module and origins:
        if primitive := failed_primitive(origins[0].origin.instr):
            why = "an index is out of range" if primitive == "gather" else "it has no answer for its operands"
            lines.append(f"JAX's {primitive} gives NaN where {why}.")
        lines.append(origin_text(module, origins[0].origin))
        later = [f"%{x.origin.instr.name} ({source_of(module, x.origin) or 'no source'})" for x in origins[1:]]
        lines += [f"Later instructions that make some: {_some(later)}"] if later else []
    reached = [f"{count} in {names[i] if names else f'result {i}'}" for i, count in counts.items()]
    return "\n".join([*lines, f"Elements in the results: {_some(reached)}"])


def functions_text(summary: Summary) -> str:
    """JAX's own functions, which a program calls by the hundred, share a row unless one stands out."""
    ranked = sorted(summary.functions, key=lambda x: -summary.functions[x].seconds)
    shown = [x for x in ranked if not x.is_builtin or _stands_out(summary, x)][:_ROWS]
    rows = [_row(x.name, summary.functions[x], source_text(x.source)) for x in shown]
    for is_builtin, noun in ((False, "more function"), (True, "eager operation")):
        if rest := [x for x in ranked if x not in shown and x.is_builtin == is_builtin]:
            totals = sum((summary.functions[x] for x in rest), Totals())
            rows.append(_row(f"({_counted(len(rest), noun)})", totals, ""))
    why = [line for x in shown for line in _reason_lines(summary, x)]
    return "\n".join([render([table(_HEADINGS, rows, numeric=_HEADINGS[1:-1])]).rstrip(), *[""] * bool(why), *why])


def coverage_lines(summary: Summary, *, nan: bool, check: bool) -> Iterator[str]:
    """What was looked at, so that no finding is not taken for more than it is."""
    totals, kinds = sum(summary.functions.values(), Totals()), {x.kind for x in summary.findings}
    if nan and "nan" not in kinds:
        yield f"No NaN was {'found to be ' * bool(totals.untraced)}made in {_counted(totals.calls, 'call')}."
        yield from _calls_that(summary, lambda x: x.passed_on, "passed on NaNs from arguments or constants")
        yield from _calls_that(summary, lambda x: x.untraced, "returned NaNs that were not traced")
    if check and "mismatch" not in kinds:
        compared = _counted(totals.compared, "call")
        yield f"No wrong result in the {compared} compared." if totals.compared else "No call was compared."


def _calls_that(summary: Summary, count: Callable[[Totals], int], what: str) -> Iterator[str]:
    if names := [x.name for x, totals in summary.functions.items() if count(totals)]:
        yield f"{_counted(sum(map(count, summary.functions.values())), 'call')} {what} ({_some(names)})."


def _stands_out(summary: Summary, function: Function) -> bool:
    totals, whole = summary.functions[function], sum(x.seconds for x in summary.functions.values())
    if totals.seconds > max(_LARGE_SHARE * whole, _LONG_SECONDS):
        return True
    return totals.compilations > 2 and is_made_anew(function, summary.variants.get(function, []))


def _reason_lines(summary: Summary, function: Function) -> Iterator[str]:
    variants = summary.variants.get(function, [])
    if found := reasons(function, variants):
        is_ambiguous = function.source and sum(x.name == function.name for x in summary.functions) > 1
        where = f" ({source_text(function.source)})" if is_ambiguous else ""
        yield f"{function.name}{where} was compiled {len(variants)} times:"
        yield from (f"  {x}" for x in found[:_REASONS])
        if len(found) > _REASONS:
            yield f"  and {_counted(len(found) - _REASONS, 'more difference')}"


def _row(name: str, totals: Totals, source: str) -> list[object]:
    return [name, totals.calls, totals.compilations, _time(totals.compile_seconds), _time(totals.run_seconds), source]


def _time(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _some(items: Sequence[str]) -> str:
    return ", ".join(items[:_NAMES]) + f", and {len(items) - _NAMES} more" * (len(items) > _NAMES)
