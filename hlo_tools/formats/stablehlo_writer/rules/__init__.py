"""The rule for each opcode. Importing a file registers its rules."""

from hlo_tools.formats.stablehlo_writer.rules import (
    collectives,
    contractions,
    control,
    custom_calls,
    elementwise,
    plain,
    reductions,
    transfers,
    values,
)

__all__ = [
    "collectives",
    "contractions",
    "control",
    "custom_calls",
    "elementwise",
    "plain",
    "reductions",
    "transfers",
    "values",
]
