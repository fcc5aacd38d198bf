"""Flags that take a count with an optional unit, such as `16GiB` or `1e12`."""

from __future__ import annotations

import re
from decimal import Decimal
from typing import Any

import click

_PREFIXES = "kmgtpe"


class Quantity(click.ParamType):  # type: ignore[type-arg]  # the oldest click takes no type argument
    """`k`, `M`, `G` and so on are powers of 1000, and `Ki`, `Mi` and `Gi` of 1024. A fraction is rounded down."""

    name = "quantity"

    def __init__(self, unit: str, wanted: str) -> None:
        number = r"(?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?"
        self._pattern = re.compile(rf"({number}) ?(?:([{_PREFIXES}])(i?))?(?:{unit})?", re.ASCII)
        self.wanted = wanted

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if len(text := str(value).strip().lower()) > 64 or not (found := self._pattern.fullmatch(text)):
            self.fail(f"{value} is not {self.wanted}")
        number, prefix, is_binary = found.groups()
        scale: int = (1024 if is_binary else 1000) ** (_PREFIXES.index(prefix) + 1) if prefix else 1
        return int(Decimal(number) * scale)


BYTES = Quantity("b|bytes", "a size such as 16GiB, 500MB or 1e9")
FLOPS = Quantity("flops?", "a count such as 1e12 or 2.5T")
