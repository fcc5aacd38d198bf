"""The kinds of flag, and the flags that several commands take. Each is declared once, so the commands agree."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from hlo_tools.cli import module_output, streams, xla_flags
from hlo_tools.cli.quantities import Quantity
from hlo_tools.errors import HloError, nearest_hint

if TYPE_CHECKING:
    from hlo_tools.formats.selection import Selection

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Decorator = Callable[[_Function], _Function]

_INPUT_FORMATS = "hlo txt pb pbtxt textproto stablehlo mhlo riegeli snapshot module.pbtxt".split()  # noqa: SIM905
_LONGEST_WAIT_SECONDS = 1e6  # the system's calls that wait take little more


class Switch(click.Option):
    """A boolean as XLA writes it: `--name`, `--name=true` or `--name=false`."""


class _Amount(click.types.FloatParamType):
    """Not click's FloatRange, which lets NaN pass."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if not number >= 0:
            self.fail(f"{value} is not 0 or more")
        return number


AMOUNT = _Amount()


class BoolOrWord(click.types.BoolParamType):
    """For a switch that has a third setting."""

    def __init__(self, word: str) -> None:
        self.word = word

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return value if value == self.word else super().convert(value, param, ctx)


def check_value(flag: click.Option, written: str, value: str) -> None:
    """Refuse a value that the flag does not take, in our words rather than click's."""
    try:
        flag.type.convert(value, flag, None)
    except click.BadParameter:
        hint = nearest_hint(value, flag.type.choices) if isinstance(flag.type, click.Choice) else None
        raise HloError(f"{written} takes {_wanted(flag.type)}, not {value!r}", hint=hint) from None


def _wanted(kind: click.ParamType[Any]) -> str:
    match kind:
        case Quantity():
            return kind.wanted
        case click.Choice():
            return f"one of {', '.join(filter(None, kind.choices))}"
        case BoolOrWord():
            return f"true, false or {kind.word}"
        case click.types.BoolParamType():
            return "true or false"
        case click.IntRange(max=None):
            return f"an integer from {kind.min} up"
        case click.IntRange():
            return f"an integer from {kind.min} to {kind.max}"
        case click.types.IntParamType():
            return "an integer"
        case click.FloatRange():
            return f"a number between {kind.min} and {kind.max}"
    return "a number, 0 or more"


def switch(*names: str, help: str, default: bool | None = False, **settings: Any) -> _Decorator[Any]:
    """A boolean flag. `help` says what it does when it is not left at its default."""
    return click.option(*names, cls=Switch, default=default, help=help, **{"type": bool} | settings)


def json_report(help: str = "Print the report as JSON.") -> _Decorator[Any]:
    return switch("--json", "as_json", help=help)


def accept_rounding() -> _Decorator[Any]:
    return switch("--accept_rounding", help="A mismatch that rounding explains is no failure.")


def array_files(name: str, help: str) -> _Decorator[Any]:
    """The flag may be repeated, and a comma separates two names unless the whole is the name of a file."""

    def split(ctx: click.Context, flag: click.Parameter, lists: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(path for text in lists for path in ([text] if os.path.exists(text) else text.split(",")) if path)

    return click.option(name, metavar="FILE,...", multiple=True, callback=split, help=help)


def time_limit(what: str, default: int, for_proofs: int | None = None) -> _Decorator[Any]:
    """`--timeout`, which the command gets as None if there is no limit."""
    defaults = f"{default}, or {for_proofs} for a proof" if for_proofs else default
    return click.option(
        "--timeout",
        type=AMOUNT,
        default=default,
        metavar="SECONDS",
        callback=lambda ctx, flag, seconds: min(seconds, _LONGEST_WAIT_SECONDS) if 0 < seconds < math.inf else None,
        help=f"The limit for {what}; 0 is none. Default: {defaults}.",
    )


def proof_seconds(timeout: float | None, default: float) -> float:
    """The limit for one proof, in a command where `--timeout` has a longer default for runs."""
    is_given = click.get_current_context().get_parameter_source("timeout") is not click.core.ParameterSource.DEFAULT
    return (timeout or _LONGEST_WAIT_SECONDS) if is_given else default


def top_rows(default: str) -> _Decorator[Any]:
    help = f"Rows in each list; 0 is all. Default: {default}."
    return click.option("--top", type=click.IntRange(0), metavar="N", help=help)


def one_input(argument: str | None, flagged: str | None) -> str:
    """For the commands whose namesake in XLA has `--input`."""
    if argument is not None and flagged:
        raise click.UsageError(f"two inputs: {argument} and {flagged}")
    return streams.input_path(flagged or argument)


output_file = click.option(
    "-o", "--output", default=streams.STANDARD, metavar="FILE", help="Where to write. Default: stdout."
)
output_format = click.option(
    "--output_format",
    type=click.Choice(module_output.FORMATS),
    default=module_output.FORMATS[0],
    metavar="FORMAT",
    help="long_txt (the default); short_txt, with no signatures or metadata; stablehlo; pb or pbtxt, an HloProto; "
    "snapshot; dot, a graph; html, a page to browse.",
)
# XLA's tools must be told a file's format. Ours see it, and take the flag for the sake of existing scripts.
input_format = click.option(
    "--input_format", "--format", type=click.Choice([*_INPUT_FORMATS, ""]), expose_value=False, hidden=True
)


def selection_flags(function: _Function) -> _Function:
    """`--entry` and `--dimensions`, which the command gets from `selection`."""

    def keep(ctx: click.Context, flag: click.Parameter, value: object) -> None:
        ctx.meta[str(flag.name)] = value

    kept: dict[str, Any] = {"expose_value": False, "callback": keep}
    entry = click.option("--entry", metavar="NAME", help="The function of an MLIR module. Default: main.", **kept)
    help = "The values of symbolic sizes in an MLIR module."
    return entry(click.option("--dimensions", metavar="b=8,...", multiple=True, help=help, **kept)(function))


def selection(inputs: tuple[str, ...] = (), literals_file: str | None = None) -> Selection:
    """Without `--dimensions`, symbolic sizes are those of the real arguments in these files."""
    from hlo_tools.formats.selection import Selection

    given, dimensions = click.get_current_context().meta, dict[str, int]()
    for pair in filter(None, ",".join(given["dimensions"]).split(",")):
        if not (found := re.fullmatch(r"\s*([^=\s]+)\s*=\s*([0-9]{1,18})\s*", pair)):
            raise HloError(f"--dimensions takes names with sizes, as in b=8,n=128, not {pair!r}")
        if dimensions.setdefault(found[1], int(found[2])) != int(found[2]):
            raise HloError(f"--dimensions gives {found[1]} two sizes")
    chosen = Selection.of(given["entry"], dimensions)
    if not inputs and not literals_file:
        return chosen
    from hlo_tools.debug.arguments.saved import SavedSizes

    return chosen._replace(argument_sizes=SavedSizes(inputs, literals_file))


def module_choice(default: str) -> Callable[[_Function], _Function]:
    help = f"The modules with this number or name, or else with it in their name. Default: {default}."
    return click.option("--module", metavar="NAME", help=help)


def debug_options(function: _Function) -> _Function:
    """Give the command `options`, made of these flags, its `--xla_*` flags and XLA_FLAGS."""
    as_option: dict[str, Any] = {"is_eager": True, "expose_value": False, "callback": _set_option}
    declarations = [
        click.option(
            "--debug_options_file",
            "options",
            metavar="FILE",
            callback=lambda ctx, flag, path: xla_flags.gather(ctx.meta["xla_flags"], path),
            help="A dump's *.debug_options. XLA_FLAGS overrides it, and --xla_* flags override both.",
        ),
        switch(
            "--is_spmd_partitioned_module",
            default=None,
            help="The module is already per device; with =false, it is not. Default: tell by its looks.",
            **as_option,
        ),
        click.option(
            "--arch",
            metavar="X.Y",
            help="For cuda, cuda-sim and xla:gpu: the GPU's compute capability, such as 9.0 or sm_90.",
            **as_option,
        ),
        click.option(
            "--identity_custom_calls",
            metavar="TARGET,...",
            help="Run these custom calls, such as a vendor's markers, as identities.",
            **as_option,
        ),
        click.option(
            "--schedules",
            metavar="FILE",
            help="Compile fusions with these schedules, as hlo-opt --stage=schedules prints them.",
            **as_option,
        ),
        click.option(
            "--autotune_results",
            metavar="FILE",
            help="Compile with the schedules and passes that hlo-tune has found.",
            **as_option,
        ),
        click.option(
            "--bisect_limit",
            type=click.IntRange(-1),
            metavar="N",
            help="Stop optimising after step N, as numbered by hlo-bisect.",
            **as_option,
        ),
    ]
    for declare in reversed(declarations):
        function = declare(function)
    return function


def _set_option(ctx: click.Context, flag: click.Parameter, value: object) -> None:
    if value is not None:
        ctx.meta["xla_flags"][flag.name] = str(value)
