"""The edits of a compiling pipeline that an autotuner may make. Each keeps the pipeline exact and complete.

An edit is a line of words: `omit PASS`, `add PASS`, `move PASS before PASS` or `set PASS OPTION VALUE`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from hlo_tools.errors import HloError, InternalError
from hlo_tools.passes.pipelines import PARTITIONER, PREPARE, REQUIRED, check_order
from hlo_tools.passes.registry import Pass
from hlo_tools.passes.specs import parse_specs

# They help some modules and harm others, so no pipeline has them by default.
_EXTRA = ("batch-dot-simplification", "convert-mover", "dot-merger", "reshape-mover", "transpose-folding")
_LOWERING = "contraction-type-expander"  # from here on, each pass relies on the forms that those before it leave
# Each option that only weighs costs, with its largest value.
_OPTIONS = {
    "fusion": {"memory_cost": 1 << 10, "kernel_cost": 1 << 24, "row_bytes": 1 << 22, "parallel_rows": 1 << 16},
    "hlo-memory-scheduler": {"small_bytes": 1 << 30},
    "while_loop_unroller": {"max_trips": 256, "max_size": 20_000, "min_elements": 1 << 30},
}


def edited(pipeline: Sequence[str], edits: Iterable[str]) -> tuple[str, ...]:
    """Raises HloError if an edit is not one that this pipeline allows."""
    specs = list(pipeline)
    for edit in edits:
        if not _apply(specs, edit.split()):
            raise HloError(f"the pipeline allows no edit {edit!r}")
    try:
        check_order(specs)
    except InternalError as error:
        raise HloError(str(error)) from None
    return tuple(specs)


def possible_edits(pipeline: Sequence[str]) -> Iterator[str]:
    """The likeliest to gain come first. Some of the moves may break the order of the passes."""
    names = list(map(_name, pipeline))
    for spec in pipeline:
        for option, most in _OPTIONS.get(_name(spec), {}).items():
            ((entry, given),) = parse_specs([spec])
            assert isinstance(entry, Pass)
            now = given.get(option, entry.defaults[option])
            values = {now // 4, now * 4, now * 32} if now else {1 << 14, 1 << 20}
            yield from (f"set {_name(spec)} {option} {value}" for value in sorted(values) if value <= most)
    yield from (f"add {name}" for name in _EXTRA if name not in names)
    yield from (f"omit {name}" for name in dict.fromkeys(names) if _is_optional(name))
    movable = [names[n] for n in _plain_range(names)]
    yield from (f"move {name} before {other}" for name in movable for other in (movable[0], _LOWERING) if name != other)


def _apply(specs: list[str], words: list[str]) -> bool:
    names = list(map(_name, specs))
    plain = {names[n]: n for n in _plain_range(names)}
    match words:
        case ["omit", name] if name in names and _is_optional(name):
            specs[:] = [spec for spec in specs if _name(spec) != name]
        case ["add", name] if name in _EXTRA and name not in names and _LOWERING in names:
            specs.insert(names.index(_LOWERING), name)
        case ["move", name, "before", other] if name in plain and (other in plain or other == _LOWERING):
            old, new = plain[name], plain.get(other, names.index(_LOWERING))
            specs.insert(new - (old < new), specs.pop(old))
        case ["set", name, option, value] if option in _OPTIONS.get(name, {}) and _is_within(value, name, option):
            specs[:] = [_with_option(spec, option, value) if _name(spec) == name else spec for spec in specs]
        case _:
            return False
    return True


def _name(spec: str) -> str:
    return spec.partition("{")[0]


def _is_optional(name: str) -> bool:
    return name not in REQUIRED and name not in PARTITIONER and not name.endswith(("-combiner", "-expander"))


def _plain_range(names: list[str]) -> range:
    """The passes that take plain HLO and give plain HLO, and so can run in any order."""
    return range(names.index(PREPARE.name) + 1, names.index(_LOWERING)) if _LOWERING in names else range(0)


def _is_within(value: str, name: str, option: str) -> bool:
    return value.isascii() and value.isdigit() and len(value) < 12 and int(value) <= _OPTIONS[name][option]


def _with_option(spec: str, option: str, value: str) -> str:
    name, _, settings = spec.rstrip("}").partition("{")
    kept = [x for x in settings.split(",") if x and x.partition("=")[0] != option]
    return f"{name}{{{','.join([*kept, f'{option}={value}'])}}}"
