"""The `backend_config` of XLA:GPU's library calls: a protobuf message, written as JSON in text and in protos alike."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.graph import Instruction

_CAPITAL = re.compile(r"(?<=[a-z0-9])[A-Z]")


class Config:
    """One message. A field that is left out has its default, and 64-bit integers and enums may be text or numbers."""

    def __init__(self, fields: object) -> None:
        if not isinstance(fields, dict):
            raise UnsupportedError(f"its backend_config has {fields!r:.60} where a JSON object belongs")
        self._fields: dict[str, Any] = {_CAPITAL.sub(r"_\g<0>", key).lower(): value for key, value in fields.items()}

    @staticmethod
    def of(instr: Instruction, part: str = "") -> Config:
        """Since 2024 a library's settings are one `part` of the configuration. Before, they were all of it."""
        try:
            whole = Config(json.loads(instr.backend_config or "{}"))
        except (ValueError, RecursionError):
            raise UnsupportedError(f"its backend_config is not JSON: {instr.backend_config!r:.60}") from None
        return whole.part(part) if part in whole else whole

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def part(self, name: str) -> Config:
        return Config(self._fields.get(name, {}))

    def number(self, name: str, default: float = 0.0) -> float:
        try:
            return float(self._fields.get(name, default))
        except (TypeError, ValueError, OverflowError):
            raise self._wrong(name, "a number") from None

    def integer(self, name: str) -> int:
        if not _is_natural(value := str(self._fields.get(name, 0)).removeprefix("-")):
            raise self._wrong(name, "an integer")
        return int(self._fields.get(name, value))

    def dimensions(self, name: str) -> tuple[int, ...]:
        values = self._fields.get(name, [])
        if not isinstance(values, list) or not all(_is_natural(str(x)) for x in values):
            raise self._wrong(name, "a list of dimensions")
        return tuple(map(int, values))

    def flag(self, name: str) -> bool:
        if not isinstance(value := self._fields.get(name, False), bool):
            raise self._wrong(name, "true or false")
        return value

    def text(self, name: str) -> str:
        return str(self._fields.get(name, ""))

    def choice(self, name: str, choices: Sequence[str]) -> str:
        """The value of an enum, whose `choices` are listed by their numbers."""
        value = str(self._fields.get(name, 0))
        if _is_natural(value) and int(value) < len(choices):
            return choices[int(value)]
        for choice in choices:
            if choice.replace("_", "") == value.replace("_", ""):  # BIAS_RELU was once BIASRELU
                return choice
        raise self._wrong(name, f"one of {', '.join(choices)}")

    def _wrong(self, name: str, wanted: str) -> UnsupportedError:
        return UnsupportedError(f"{name} in its backend_config is {self._fields[name]!r:.60}, which is not {wanted}")


def _is_natural(text: str) -> bool:
    return bool(re.fullmatch(r"[0-9]{1,18}", text))
