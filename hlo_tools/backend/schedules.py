"""Schedules: the choices that say how a fusion is computed, as plain values that can be printed and handed in.

Each kernel shape of a target declares its own kind, as a frozen dataclass of numbers, booleans, strings, None, tuples
and further such dataclasses. As text they are JSON, by the name of the fusion. A field with a default may be left out.
"""

from __future__ import annotations

import dataclasses
import json
import operator
import types
import typing
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, ClassVar

from hlo_tools.errors import HloError, nearest_hint


@dataclasses.dataclass(frozen=True)
class Schedule:
    kind: ClassVar[str]
    # The fields that can change the order of a sum, and so its rounding. None stands for all.
    ordering: ClassVar[tuple[str, ...] | None] = None

    def summation_order(self) -> Hashable:
        """Equal for two schedules of a fusion only if they give the same bits."""
        if self.ordering is None:
            return self
        return self.kind, *(operator.attrgetter(name)(self) for name in self.ordering)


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


def schedule_data(schedule: Schedule) -> dict[str, Any]:
    return {"kind": schedule.kind, **dataclasses.asdict(schedule)}


def schedules_text(schedules: Mapping[str, Schedule]) -> str:
    """One line for each fusion."""
    data = {name: schedule_data(x) for name, x in schedules.items()}
    lines = ",\n".join(f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in data.items())
    return f"{{\n{lines}\n}}\n" if lines else "{}\n"


def read_schedules(text: str, source: str, kinds: Sequence[type[Schedule]]) -> dict[str, Schedule]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ScheduleError(f"{source} is not JSON: {error}") from None
    require(isinstance(data, dict), f"{source} must hold an object with a schedule for each name of a fusion")
    return {name: read_schedule(fields, f"{source}: {name}", kinds) for name, fields in data.items()}


def read_schedule(data: Any, path: str, kinds: Sequence[type[Schedule]]) -> Schedule:
    """The inverse of `schedule_data`, after a trip through JSON or not."""
    by_name, fields = {kind.kind: kind for kind in kinds}, dict(data) if isinstance(data, dict) else {}
    require(
        (kind := fields.pop("kind", None)) in list(by_name), f"{path}: its kind must be one of {', '.join(by_name)}"
    )
    schedule: Schedule = _value(by_name[kind], fields, path)
    return schedule


def _value(type: Any, data: Any, path: str) -> Any:
    """JSON data as a value of the annotated type."""
    origin, parts = typing.get_origin(type), typing.get_args(type)
    if origin is types.UnionType:  # X | None
        return None if data is None else _value(parts[0], data, path)
    if origin is tuple:
        require(isinstance(data, list | tuple), f"{path} must be a list")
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
