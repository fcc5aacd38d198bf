"""Schedules: the choices that say how a fusion is computed, as plain values that can be printed and handed in.

Each kernel shape of a target declares its own kind, as a frozen dataclass of numbers, booleans, strings, None, tuples
and further such dataclasses. As text they are JSON, by the name of the fusion. A field with a default may be left out.
"""

from __future__ import annotations

import dataclasses
import json
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from hlo_tools.errors import HloError, nearest_hint


@dataclasses.dataclass(frozen=True)
class Schedule:
    kind: ClassVar[str]


class ScheduleError(HloError):
    """A schedule that was handed in cannot be read, or does not suit its fusion."""


def require(holds: object, problem: str) -> None:
    """Refuse a schedule. Each `emit_` function checks all that could make its code wrong or unsafe."""
    if not holds:
        raise ScheduleError(problem)


def require_range(name: str, value: int, least: int, most: int) -> None:
    allowed = least if least == most else f"from {least} to {most}"
    require(least <= value <= most, f"{name} must be {allowed}, but is {value}")


def require_power_of_two(name: str, value: int, most: int) -> None:
    problem = f"{name} must be a power of two up to {most}, but is {value}"
    require(1 <= value <= most and value.bit_count() == 1, problem)


def check_names(schedules: Mapping[str, Schedule], fusions: Collection[str]) -> None:
    for name in schedules.keys() - set(fusions):
        hint = nearest_hint(name, fusions) or "print the schedules of this module with hlo-opt --stage=schedules"
        raise ScheduleError(f"there is a schedule for {name!r}, but no such fusion", hint=hint)


def schedules_text(schedules: Mapping[str, Schedule]) -> str:
    """One line for each fusion."""
    data = {name: {"kind": x.kind, **dataclasses.asdict(x)} for name, x in schedules.items()}
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in data.items())
    return f"{{\n{lines}\n}}\n" if lines else "{}\n"


def read_schedules(text: str, source: str, kinds: Sequence[type[Schedule]]) -> dict[str, Schedule]:
    by_name, schedules = {kind.kind: kind for kind in kinds}, {}
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{source} is not JSON: {error}") from None
    require(isinstance(data, dict), f"{source} must hold an object with a schedule for each name of a fusion")
    for name, fields in data.items():
        kind = fields.pop("kind", None) if isinstance(fields, dict) else None
        require(kind in list(by_name), f"{source}: the kind of {name!r} must be one of {', '.join(by_name)}")
        schedules[name] = _value(by_name[str(kind)], fields, f"{source}: {name}")
    return schedules


def _value(type: Any, data: Any, path: str) -> Any:
    """JSON data as a value of the annotated type."""
    origin, parts = typing.get_origin(type), typing.get_args(type)
    if origin is types.UnionType:  # X | None
        return None if data is None else _value(parts[0], data, path)
    if origin is tuple:
        require(isinstance(data, list), f"{path} must be a list")
        parts = parts[:1] * len(data) if parts[-1] is Ellipsis else parts
        require(len(parts) == len(data), f"{path} must have {len(parts)} items")
        return tuple(_value(part, item, f"{path}[{n}]") for n, (part, item) in enumerate(zip(parts, data, strict=True)))
    if dataclasses.is_dataclass(type):
        hints, names = typing.get_type_hints(type), [field.name for field in dataclasses.fields(type)]
        needed = {field.name for field in dataclasses.fields(type) if field.default is dataclasses.MISSING}
        is_complete = isinstance(data, dict) and needed <= set(data) <= set(names)
        require(is_complete, f"{path} must have just the fields {names}")
        return typing.cast(Any, type)(**{name: _value(hints[name], data[name], f"{path}.{name}") for name in data})
    if origin is typing.Literal:
        require(isinstance(data, str) and data in parts, f"{path} must be one of {', '.join(parts)}")
    else:
        require(data.__class__ is type, f"{path} must be of type {type.__name__}, but is {json.dumps(data)[:40]}")
    return data
