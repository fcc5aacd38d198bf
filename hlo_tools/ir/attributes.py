"""Attribute values that have more structure than a number or a list of numbers."""

from __future__ import annotations

from typing import NamedTuple, NewType

from hlo_tools.ir.op import Keyword
from hlo_tools.ir.shapes import ShapeIndex

Verbatim = NewType("Verbatim", str)  # an attribute kept exactly as written; a plain `str` is a quoted string


class Direction(Keyword):
    EQ = "EQ"
    NE = "NE"
    LT = "LT"
    LE = "LE"
    GT = "GT"
    GE = "GE"


class Ordering(Keyword):
    FLOAT = "FLOAT"
    TOTALORDER = "TOTALORDER"
    WEAKORDER = "WEAKORDER"  # as FLOAT, but all NaNs are equal, and greater than any number
    SIGNED = "SIGNED"
    UNSIGNED = "UNSIGNED"


class Order(Keyword):
    """How newer XLA spells an `Ordering`."""

    PARTIAL = "PARTIAL"
    TOTAL = "TOTAL"
    WEAK = "WEAK"


class ShuffleMode(Keyword):
    ROTATE = "rotate"


class Precision(Keyword):
    DEFAULT = "default"
    HIGH = "high"
    HIGHEST = "highest"


class FftType(Keyword):
    FFT = "FFT"
    IFFT = "IFFT"
    RFFT = "RFFT"
    IRFFT = "IRFFT"


class Transposition(Keyword):
    NO_TRANSPOSE = "NO_TRANSPOSE"
    TRANSPOSE = "TRANSPOSE"
    ADJOINT = "ADJOINT"


class Distribution(Keyword):
    UNIFORM = "rng_uniform"
    NORMAL = "rng_normal"


class RngAlgorithm(Keyword):
    DEFAULT = "rng_default"
    THREE_FRY = "rng_three_fry"
    PHILOX = "rng_philox"


class FusionKind(Keyword):
    LOOP = "kLoop"
    INPUT = "kInput"
    OUTPUT = "kOutput"
    CUSTOM = "kCustom"


class SliceDim(NamedTuple):
    start: int
    limit: int
    stride: int = 1


class PadDim(NamedTuple):
    low: int
    high: int
    interior: int = 0


class WindowDim(NamedTuple):
    size: int
    stride: int = 1
    low: int = 0
    high: int = 0
    lhs_dilate: int = 1
    rhs_dilate: int = 1
    reversal: bool = False

    @property
    def span(self) -> int:
        """How many elements it reaches over, once dilated."""
        return (self.size - 1) * self.rhs_dilate + 1


class DimLabels(NamedTuple):
    """Which dimension of a convolution's input, kernel and output plays which part."""

    input_batch: int
    input_feature: int
    input_spatial: tuple[int, ...]
    kernel_input: int
    kernel_output: int
    kernel_spatial: tuple[int, ...]
    output_batch: int
    output_feature: int
    output_spatial: tuple[int, ...]


class OperandAlias(NamedTuple):
    """A part of the result lives in the buffer of a part of an operand."""

    output: ShapeIndex
    operand: int
    operand_index: ShapeIndex = ()


class ReplicaGroups(NamedTuple):
    """The ids in each group; no groups means one group of all. `compact` is the iota or mesh form, if written so."""

    groups: tuple[tuple[int, ...], ...] = ()
    compact: str = ""
