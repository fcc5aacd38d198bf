"""The options of one compilation, as a frozen value that is passed down. There is no global configuration."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, fields, replace
from typing import Any

from hlo_tools.errors import HloError, nearest_hint

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_MAX_FILE_BYTES = 1 << 28


@dataclass(frozen=True)
class TextFile:
    """A file that an option names. It is read once, since it may be a pipe, and a child process may need it."""

    name: str = ""
    text: str = field(default="", repr=False)

    @staticmethod
    def read(name: str) -> TextFile:
        try:
            with nullcontext(sys.stdin.buffer) if name == "-" else open(name, "rb") as stream:
                return TextFile(name, stream.read(_MAX_FILE_BYTES).decode("utf-8-sig", errors="replace"))
        except OSError as error:
            raise HloError(f"cannot read {name}: {error.strerror}") from None

    def __bool__(self) -> bool:
        return bool(self.name)

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Options:
    """Each field is a flag under its own name, but for the last three."""

    arch: str = ""  # a GPU's compute capability, such as 9.0
    autotune_results: TextFile = TextFile()  # what hlo-tune wrote; platforms without schedules ignore it
    bisect_limit: int = -1  # optional passes and rewrites stop after this many steps
    identity_custom_calls: tuple[str, ...] = ()  # targets that only pass their operands on
    is_spmd_partitioned_module: bool | None = None  # None leaves it to what the module looks like
    schedules: TextFile = TextFile()  # in the form of `--stage=schedules`; it overrides the choice for its fusions
    xla_cpu_enable_fast_math: bool = False  # allow rewrites that may change NaN, infinities, signed zeros or rounding
    xla_cpu_max_isa: str = ""  # use no instructions beyond this level, such as AVX2
    xla_cpu_multi_thread_eigen: bool = True  # without it, the module compiles and runs on one thread
    xla_gpu_target_config_filename: str = ""  # a file that describes the GPU; `arch` overrides its compute capability
    xla_disable_hlo_passes: tuple[str, ...] = ()  # skip these passes or pipelines; unknown names are ignored
    xla_disable_all_hlo_passes: bool = False  # skip all passes but those that a backend cannot do without
    xla_enable_hlo_passes_only: tuple[str, ...] = ()  # skip all other passes
    xla_run_hlo_passes_starting_from: str = ""  # skip the passes before this one
    xla_dump_to: str = ""  # the folder for dumps, or `-` for stdout
    xla_dump_hlo_as_text: bool = False  # implied if no format or snapshot is asked for; with no folder, to stdout
    xla_dump_hlo_as_proto: bool = False  # as `.hlo.pb`
    xla_dump_hlo_as_dot: bool = False  # as a graph with its fusions open
    xla_dump_hlo_as_html: bool = False  # a page for each dumped step; the last page has all steps
    xla_dump_compress_protos: bool = False  # compress dumped modules with gzip
    xla_dump_hlo_snapshots: bool = False  # dump each run, with its arguments and result
    xla_dump_hlo_unoptimized_snapshots: bool = False  # dump each run's arguments before it starts, and no modules
    xla_dump_hlo_to_subfolder: bool = False  # dump into `NAME/HOST_PID/`
    xla_dump_hlo_module_re: str = ""  # dump only the matching modules
    xla_dump_hlo_pipeline_re: str = ""  # dump only the matching pipelines
    xla_dump_hlo_pass_re: str = ""  # dump around the matching passes too; `.*` leaves out those that changed nothing
    xla_dump_include_timestamp: bool = False  # put the time in file names
    xla_dump_max_hlo_modules: int = -1  # dump at most so many modules
    xla_dump_large_constants: bool = True  # without it, all printed HLO has `{...}` for constants of over 10 elements
    xla_dump_compact_gte: bool = False  # all printed HLO has `get-tuple-element` as an operand, `%t#0`
    xla_dump_hlo_as_long_text: bool = True  # without it, all printed HLO is `short_txt`
    xla_dump_disable_metadata: bool = False  # no printed HLO has metadata or source lines
    others: tuple[tuple[str, str], ...] = ()  # the `xla_*` flags that only real XLA knows
    in_jax: bool = False  # JAX runs the program, and so its Python callbacks and jaxlib's handlers are there
    # Makes the pages of `xla_dump_hlo_as_html`. Reports lie above the platforms, so `report/dumps.py` supplies it.
    html_renderer: Callable[..., str] | None = field(default=None, repr=False)

    @staticmethod
    def of(flags: Mapping[str, object] | None) -> Options:
        """Options from flag names and values, which may be text as on a command line.

        XLA has hundreds of `xla_*` flags, and scripts pass them freely, so those that mean nothing here are accepted.
        """
        chosen, others = {}, {}
        for flag, value in (flags or {}).items():
            name = flag_name(str(flag))
            if name in _DEFAULTS:
                chosen[name] = _convert(name, value, _DEFAULTS[name])
            elif name.startswith("xla_"):
                others[name] = ",".join(map(str, value)) if isinstance(value, (list, tuple)) else str(value)
            else:
                raise HloError(f"unknown option {flag!r}", hint=nearest_hint(name, _DEFAULTS))
        if chosen.get("xla_disable_hlo_passes") and chosen.get("xla_enable_hlo_passes_only"):
            raise HloError("give xla_disable_hlo_passes or xla_enable_hlo_passes_only, not both")
        return Options(**chosen, others=tuple(others.items()))

    @property
    def dumps(self) -> bool:
        """Whether anything is to be dumped."""
        snapshots = self.xla_dump_hlo_snapshots or self.xla_dump_hlo_unoptimized_snapshots
        return bool(self.xla_dump_to or self.xla_dump_hlo_as_text or self.xla_dump_hlo_as_proto or snapshots)

    def without_dumps(self) -> Options:
        kept = {name: value for name, value in self.changed().items() if not name.startswith("xla_dump_")}
        others = {name: value for name, value in self.others if not name.startswith("xla_dump_")}
        return replace(Options.of(kept | others), in_jax=self.in_jax)

    def without_schedules(self) -> Options:
        """For another module or another platform than the one that the schedules were written for."""
        return replace(self, schedules=TextFile())

    def as_flags(self) -> list[str]:
        """The words of a command line that gives these options."""
        spelled = {name: ",".join(x) if isinstance(x, tuple) else x for name, x in self.changed().items()}
        flags = {name: str(x).lower() if isinstance(x, bool) else x for name, x in spelled.items()} | dict(self.others)
        return [f"--{name}={value}" for name, value in flags.items()]

    def changed(self) -> dict[str, object]:
        """The options that are not at their defaults."""
        return {name: value for name, value in vars(self).items() if value != _DEFAULTS.get(name, value)}


_DEFAULTS = {x.name: x.default for x in fields(Options) if x.name not in ("others", "in_jax", "html_renderer")}


def flag_name(spelling: str) -> str:
    """`-` and `_` are alike in a flag, and its leading dashes do not count."""
    return spelling.lstrip("-").replace("-", "_")


def takes_value(name: str) -> bool:
    """Whether the word after a flag with no `=` is its value. Of a flag that only XLA knows, we cannot tell."""
    return not isinstance(_DEFAULTS.get(name), bool | None)


def _convert(name: str, value: object, default: object) -> Any:
    """The value, in the type of the option's default."""
    match default, value:
        case bool() | None, _ if str(value).lower() in _BOOLEANS:
            return _BOOLEANS[str(value).lower()]
        case int(), _ if type(default) is int and re.fullmatch(r"-?[0-9]{1,18}", str(value)):
            return int(str(value))
        case str(), str(text):
            return _checked_pattern(name, text) if name.endswith("_re") else text
        case str(), os.PathLike():
            return os.fspath(value)
        case TextFile(), TextFile():
            return value
        case TextFile(), str() | os.PathLike():
            return TextFile.read(os.fspath(value)) if value else default
        case tuple(), str(text):
            return tuple(filter(None, map(str.strip, text.split(","))))
        case tuple(), [*items] if all(isinstance(item, str) for item in items):
            return tuple(items)
    wanted = {int: "an integer", str: "a string", tuple: "a list of names", TextFile: "the name of a file"}
    raise HloError(f"option {name} takes {wanted.get(type(default), 'true or false')}, not {value!r}")


def _checked_pattern(name: str, pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
    except re.error as error:
        raise HloError(f"option {name} takes a regular expression, not {pattern!r}: {error}") from None
