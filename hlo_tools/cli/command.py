"""What all commands share: XLA's spelling of flags, help, exit statuses, and turning errors into messages."""

from __future__ import annotations

import atexit
import contextlib
import difflib
import enum
import gc
import os
import re
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import click

from hlo_tools._tuning import claim_process
from hlo_tools.cli import streams
from hlo_tools.cli.flags import Switch, check_value
from hlo_tools.errors import CompilerFailure, HloError, InternalError, PlatformCrash, PluginError, PluginWarning
from hlo_tools.formats.output_files import is_disk_full
from hlo_tools.options import flag_name, takes_value
from hlo_tools.plugins import loading

_TYPESET_DASHES = ("\N{EN DASH}", "\N{EM DASH}")  # what word processors make of --


class Status(enum.IntEnum):
    """Where several modules end in several ways, the highest is the command's."""

    FINE = 0
    DIFFERENT = 1
    BAD_INPUT = 2
    CRASH = 3
    UNKNOWN = 4  # the prover cannot tell; a refutation in another module outranks it
    INTERRUPTED = 130  # this and the next are what a shell shows for the signal
    CLOSED_PIPE = 141


def diagnose(error: Exception) -> tuple[Status, str]:
    """Whose fault an error is, and what to tell the user. Only our own bugs get a traceback."""
    match error:
        case CompilerFailure(is_internal=True):
            return Status.CRASH, f"error: {error}"
        case HloError():
            return Status.BAD_INPUT, str(error) if error.place else f"error: {error}"
        case click.MissingParameter(param=click.Option() as flag):
            return Status.BAD_INPUT, f"error: {usage(flag)} is required\nhint: {flag.help}"
        case click.UsageError():
            hint = f"\nhint: {error.ctx.command.name} --help lists the flags" if error.ctx else ""
            return Status.BAD_INPUT, f"error: {error.format_message()}{hint}"
        case OSError(filename=str(name)):
            return Status.BAD_INPUT, f"error: {name}: {error.strerror}"
        case OSError() if is_disk_full(error) or "No usable temporary directory" in str(error):
            return Status.BAD_INPUT, f"error: cannot write a temporary file: {error.strerror}"
        case MemoryError():
            return Status.BAD_INPUT, f"error: out of memory. {error}".rstrip()
        case PlatformCrash() | PluginError():
            return Status.CRASH, f"error: {error}"
        case InternalError():
            return Status.CRASH, f"internal error: {error}"
    import traceback

    trace = "".join(traceback.format_exception(error))
    return Status.CRASH, f"{trace}internal error: this is a bug in hlo_tools or in the platform, not in the input"


def command(
    name: str, *, example: str, help: str | None = None, notes: str = ""
) -> Callable[[Callable[..., Status | None]], click.Command]:
    """Declare a command. Its help is by default its docstring. The tests run each line of `example`.

    `notes` are paragraphs that follow the flags: how those work together, and the keys of the JSON.
    """

    def declare(function: Callable[..., Status | None]) -> click.Command:
        epilog = f"{notes}\n\b\nFor example:\n{textwrap.indent(example, '  ')}"
        made = click.command(name, _Command, help=help, epilog=epilog, add_help_option=False)(function)
        made.context_settings["max_content_width"] = 110
        made = click.option(
            "--plugin",
            metavar="FILE.py",
            multiple=True,
            expose_value=False,
            callback=lambda ctx, flag, paths: _load_plugins(paths),
            help="Load passes, platforms or custom calls from a Python file. May be repeated.",
        )(made)
        with_version = _answer("--version", help="Show the version.", text=_version)(made)
        return _answer("-h", "--help", help="Show this help.", text=click.Context.get_help)(with_version)

    return declare


def _answer(*names: str, help: str, text: Callable[[click.Context], str]) -> Callable[[click.Command], click.Command]:
    """A flag that prints a text and ends the command. click's own would not report a failed write as we do."""

    def show(ctx: click.Context, flag: click.Parameter, asked: bool) -> None:
        if asked:
            streams.write(f"{text(ctx)}\n")
            ctx.exit()

    return click.option(*names, is_flag=True, is_eager=True, expose_value=False, callback=show, help=help)


def _version(ctx: click.Context) -> str:
    from importlib.metadata import version

    return f"{ctx.info_name}, version {version('hlo_tools')}"


def usage(flag: click.Option) -> str:
    """As the docs write it: `--top=N`, or `--run=false` for a switch that is on."""
    names = ", ".join(sorted(flag.opts, key=lambda name: name.startswith("--")))
    if flag.is_flag or isinstance(flag, Switch):
        return f"{names}=false" if flag.default is True else names
    return f"{names}={flag.metavar or '|'.join(getattr(flag.type, 'choices', ['VALUE']))}"


def _load_plugins(paths: tuple[str, ...]) -> None:
    loading.discover()
    for path in paths:
        loading.load_file(path)


@contextlib.contextmanager
def _showing_plugin_warnings() -> Iterator[None]:
    """Each once, and in the form of our other warnings."""
    usual, shown = warnings.showwarning, set[str]()

    def show(message: Warning | str, category: type[Warning], *where: Any, **more: Any) -> None:
        if category is not PluginWarning:
            usual(message, category, *where, **more)
        elif str(message) not in shown:
            shown.add(str(message))
            streams.warn(str(message))

    with warnings.catch_warnings(action="always", category=PluginWarning):
        warnings.showwarning = show
        yield


class _Command(click.Command):
    @property
    def _flags(self) -> list[click.Option]:
        return [x for x in self.params if isinstance(x, click.Option)]

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Options"):
            formatter.write_dl([(usage(flag), flag.help or "") for flag in self._flags if not flag.hidden])

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Respell the flags as click knows them, and set aside those that start with `--xla_`."""
        known = {flag_name(spelling): flag for flag in self._flags for spelling in flag.opts}
        ctx.meta["xla_flags"], respelled, words = {}, [], iter(args)
        for word in words:
            written = word.partition("=")[0]
            name = flag_name(written)
            flag = known.get(name)
            if word == "--":
                respelled += [word, *words]
            elif not word:
                raise HloError("an argument is empty", hint="is a variable of the shell not set?")
            elif word.startswith(_TYPESET_DASHES) and flag_name(written[1:]) in known:
                raise HloError(f"{written} starts with a typographic dash", hint=f"write --{word[1:].lstrip('-')}")
            elif word == "-" or not word.startswith("-"):
                respelled += [word] if self.allow_interspersed_args else [word, *words]
            elif flag and flag.is_flag:
                respelled.append(flag.opts[0])
            elif flag:
                value = _value(word, words, follows=not isinstance(flag, Switch))
                check_value(flag, written, value)
                respelled += [flag.opts[0], value]
            elif name.startswith("xla_"):
                ctx.meta["xla_flags"][name] = _value(word, words, follows=takes_value(name))
            elif word[1] in known and word[2:].isdecimal():  # as in -j4
                respelled.append(word)
            else:
                raise HloError(f"unknown flag {written}", hint=self._hint(name))
        with _exiting_on_broken_pipe():
            return super().parse_args(ctx, respelled)

    def _hint(self, mistyped: str) -> str:
        """The dashes that all flags start with would make any two look alike."""
        spellings = {flag_name(x): x for flag in self._flags if not flag.hidden for x in flag.opts}
        close = difflib.get_close_matches(mistyped, spellings, n=1) or [x for x in spellings if mistyped in x]
        return f"did you mean {spellings[close[0]]!r}?" if close else f"{self.name} --help lists the flags"

    def main(self, *args: Any, **keywords: Any) -> Any:
        claim_process()
        gc.set_threshold(100_000)  # GC tuning: a module is many long-lived objects, which the default rescans
        atexit.register(gc.freeze)  # nor need they be scanned on the way out
        streams.replace_closed()
        keywords["standalone_mode"] = False  # or click would report errors, and with its own statuses
        try:
            with _showing_plugin_warnings():
                status = super().main(*args, **keywords)
        except click.Abort:
            status = Status.INTERRUPTED
        except Exception as error:
            status, message = diagnose(error)
            with contextlib.suppress(OSError):  # the status must be right even if no one can be told
                streams.say(message)
        sys.exit(int(status or Status.FINE))

    def invoke(self, ctx: click.Context) -> Any:
        with _exiting_on_broken_pipe():
            return super().invoke(ctx)


def _value(word: str, rest: Iterator[str], *, follows: bool) -> str:
    """What comes after `=`, or else the next word. A switch that stands alone is true."""
    written, has_value, value = word.partition("=")
    if has_value:
        return os.path.expanduser(value) if value.startswith("~/") else value  # shells leave it alone after =
    if not follows:
        return "true"
    given = next(rest, None)
    if given is None or re.match("--[a-z]", given):  # the value was forgotten, or was an empty variable of the shell
        raise HloError(f"the flag {written} needs a value", hint=given and f"if {given} is it, write {written}={given}")
    return given


@contextlib.contextmanager
def _exiting_on_broken_pipe() -> Iterator[None]:
    """When the reader closes the pipe, click would exit with 1, which here means that results differ."""
    try:
        yield
    except BrokenPipeError:
        streams.abandon(sys.stdout, sys.stderr)
        raise click.exceptions.Exit(Status.CLOSED_PIPE) from None
