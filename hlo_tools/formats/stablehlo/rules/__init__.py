"""The rule for each operation. Importing a file registers its rules."""

from hlo_tools.formats.stablehlo.rules import (
    chlo,
    collectives,
    contractions,
    control,
    custom_calls,
    dynamic,
    host_dialects,
    mhlo,
    plain,
    reductions,
    shardy,
    special,
)
from hlo_tools.formats.stablehlo.rules.quantized import apply

__all__ = [
    "apply",
    "chlo",
    "collectives",
    "contractions",
    "control",
    "custom_calls",
    "dynamic",
    "host_dialects",
    "mhlo",
    "plain",
    "reductions",
    "shardy",
    "special",
]
