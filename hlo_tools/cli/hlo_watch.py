"""The command `hlo-watch`."""

from __future__ import annotations

import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from hlo_tools.cli import streams
from hlo_tools.cli.command import Status, command
from hlo_tools.cli.flags import switch

if TYPE_CHECKING:
    from hlo_tools.watch.launch import Outcome
    from hlo_tools.watch.ledger import Settings

_CALLS = 3
_REMARKS = 8
_FOLDER = "hlo_watch"

_NOTES = """
The flags come before the program's name. The program keeps stdin and stdout, and the report goes to stderr, also after
a crash or Ctrl-C. Without a finding, the status after Ctrl-C is 130. A --plugin is loaded in the program's process.

The JSON has `findings`, each with `kind` (nan or mismatch), `function`, `call` (from 1), `instruction`, `source`
(FILE:LINE), `pass` and `reproducer`; what is not known is null. `reproducer` is the path of a module, beside which lie
its arguments (.npz) and a script that runs it (.sh). `functions` has each one's `name`, `calls` and `compilations`,
summed over all processes.
"""


@command(
    "hlo-watch",
    example="hlo-watch --nan -- python train.py\nhlo-watch --check --report=watch.json -- python train.py",
    notes=_NOTES,
)
@click.argument("program", nargs=-1, metavar="-- COMMAND...")
@switch("--nan", help="Stop at the first call that makes a NaN, trace it, and save the call.")
@switch("--inf", help="Like --nan, and for an infinity too.")
@switch("--check", help="Compare the first calls of each compiled function with the interpreter.")
@click.option("--calls", type=click.IntRange(1), metavar="N", help=f"How many --check compares. Default: {_CALLS}.")
@click.option(
    "--ignore", metavar="NAME,...", multiple=True, help="Only count the calls of these functions. * is a wildcard."
)
@click.option("--report", metavar="FILE", help="Also write the findings and the functions as JSON.")
@click.option("--reproducers", metavar="DIR", default=_FOLDER, help=f"Where to save them. Default: {_FOLDER}.")
def main(
    program: tuple[str, ...],
    nan: bool,
    inf: bool,
    check: bool,
    calls: int | None,
    ignore: tuple[str, ...],
    report: str | None,
    reproducers: str,
) -> Status:
    """Run a JAX program as it is, find its first NaN or its wrong results, and say what it compiled, and why.

    Exit status: 0 fine; 1 a finding; 2 bad usage, or the program cannot be watched; 3 the program failed.
    """
    from hlo_tools.plugins.loading import plugin_files
    from hlo_tools.report.watch import report_json
    from hlo_tools.watch.launch import watch
    from hlo_tools.watch.ledger import Settings

    if not program:
        raise click.UsageError("name the program after --, as in: hlo-watch --nan -- python train.py")
    if calls and not check:
        raise click.UsageError("--calls needs --check")
    if report is not None:
        streams.check_writable(report)
        streams.refuse_overwriting([report], program)
    if nan or inf or check:
        streams.check_makeable(Path(reproducers))
    settings = Settings(
        nan=nan or inf,
        inf=inf,
        checked_calls=(calls or _CALLS) if check else 0,
        ignored=tuple(name for names in ignore for name in names.split(",")),
        reproducers=str(Path(reproducers).absolute()),
        plugins=plugin_files(),
    )
    outcome = watch(program, settings)
    try:
        _tell(outcome, settings, program[0])
    finally:
        if report is not None:
            streams.write_json(report_json(outcome.summary), report)
    if outcome.summary.findings:
        return Status.DIFFERENT
    if outcome.signal == signal.SIGINT:
        return Status.INTERRUPTED
    return Status.CRASH if outcome.code else Status.FINE


main.allow_interspersed_args = False  # the flags after the program's name are its own, even without --


def _tell(outcome: Outcome, settings: Settings, name: str) -> None:
    """On stderr, since stdout is the program's. What matters most comes last."""
    from hlo_tools.report import watch

    summary = outcome.summary
    if summary.functions:
        streams.say(f"\n{watch.functions_text(summary)}\n")
        for line in watch.coverage_lines(summary, nan=settings.nan, check=settings.checked_calls > 0):
            streams.say(line)
    else:
        streams.warn(_why_nothing(outcome))
    for remark in summary.remarks[:_REMARKS]:
        streams.warn(remark)
    if len(summary.remarks) > _REMARKS:
        streams.warn(f"and {len(summary.remarks) - _REMARKS} more like those")
    if outcome.code and not outcome.was_stopped:
        code = outcome.code
        streams.warn(f"{name} " + (f"ended with status {code}" if code > 0 else f"was ended by {_signal_name(-code)}"))
    for number, finding in enumerate(summary.findings):
        heading, _, details = watch.finding_text(finding, settings.inf).partition("\n")
        streams.say("\n" * bool(number) + heading, "red")
        streams.say(details)


def _why_nothing(outcome: Outcome) -> str:
    if outcome.summary.processes:
        return "nothing was watched: the program imported JAX, but compiled nothing"
    if outcome.started_python:
        return "nothing was watched: the program never imported JAX, or only in a Python that lost PYTHONPATH"
    return (
        "nothing was watched: the command started no Python that reads PYTHONPATH\n"
        "hint: a script must add to PYTHONPATH rather than replace it, and python must not get -E, -I or -S"
    )


def _signal_name(number: int) -> str:
    return f"signal {number} ({signal.strsignal(number)})"


if __name__ == "__main__":
    main()
