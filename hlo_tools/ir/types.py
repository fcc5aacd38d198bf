"""Element types: what kind of number each is, how wide, and how NumPy stores it."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np
import numpy.typing as npt

from hlo_tools.errors import UnsupportedError

Array = npt.NDArray[Any]


class Kind(enum.Flag):
    """A family of element types. Unions of them say what an operation accepts."""

    PRED = enum.auto()
    SIGNED = enum.auto()
    UNSIGNED = enum.auto()
    FLOAT = enum.auto()
    COMPLEX = enum.auto()
    INTEGER = SIGNED | UNSIGNED
    INEXACT = FLOAT | COMPLEX
    NUMBER = INTEGER | INEXACT
    ANY = PRED | NUMBER


class Specials(enum.Enum):
    """Which bit patterns of a float format are not finite numbers."""

    IEEE = "the top exponent holds the infinities and NaNs"
    NAN_ALL_ONES = "no infinity; all ones after the sign is NaN"
    NAN_NEGATIVE_ZERO = "no infinity and no -0, whose pattern is NaN"
    NONE = "every pattern is finite"


@dataclass(frozen=True)
class FloatFormat:
    exponent_bits: int
    mantissa_bits: int
    bias: int
    specials: Specials = Specials.IEEE
    signed: bool = True  # without a sign, a negative number is NaN

    @property
    def has_zero(self) -> bool:
        """And subnormals. Only f8e8m0fnu lacks them: with no mantissa, each pattern is a power of two."""
        return self.mantissa_bits > 0

    @property
    def exponents(self) -> tuple[int, int]:
        """Those of the least and of the greatest power of two that it holds."""
        greatest = (1 << self.exponent_bits) - 1 - self.bias
        top_is_finite = self.specials is not Specials.IEEE and self.has_zero
        return self.has_zero - self.bias - self.mantissa_bits, greatest if top_is_finite else greatest - 1


ELEMENT_TYPES: dict[str, ElementType] = {}


class ElementType:
    """One of HLO's primitive types. There is one object for each, so compare with `is`."""

    def __init__(self, name: str, kind: Kind, bits: int, numpy_name: str, format: FloatFormat | None = None) -> None:
        self.name = name
        self.kind = kind
        self.bits = bits
        self.numpy_name = numpy_name
        self.format = format
        self.itemsize = (bits + 7) // 8  # in arrays, a sub-byte element has the low bits of a byte of its own
        self.is_signed = kind is Kind.SIGNED
        self.is_integer = kind in Kind.INTEGER
        self.is_float = kind is Kind.FLOAT
        self.is_complex = kind is Kind.COMPLEX
        self.is_inexact = kind in Kind.INEXACT
        ELEMENT_TYPES[name] = self

    @cached_property
    def in_numpy(self) -> bool:
        """Whether NumPy has this type without ml_dtypes, which is slow to import."""
        return hasattr(np, self.numpy_name)

    @cached_property
    def dtype(self) -> np.dtype[Any]:
        if self.in_numpy:
            return np.dtype(self.numpy_name)
        import ml_dtypes

        if not hasattr(ml_dtypes, self.numpy_name):
            problem = f"arrays of {self} need {self.numpy_name}, which ml_dtypes {ml_dtypes.__version__} lacks"
            raise UnsupportedError(problem, hint="upgrade ml_dtypes")
        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, self.numpy_name))
        return dtype

    @property
    def real(self) -> ElementType:
        """The type of a complex number's parts; any other type is its own."""
        return ELEMENT_TYPES[f"f{self.bits // 2}"] if self.is_complex else self

    @property
    def limits(self) -> tuple[int, int]:
        """The least and greatest value of an integer type or pred."""
        half = 1 << (self.bits - 1)
        return (-half, half - 1) if self.is_signed else (0, 1 if self is PRED else 2 * half - 1)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> str:
        return self.name.upper()


def _float(name: str, numpy_name: str, format: FloatFormat) -> ElementType:
    return ElementType(
        name, Kind.FLOAT, format.signed + format.exponent_bits + format.mantissa_bits, numpy_name, format
    )


PRED = ElementType("pred", Kind.PRED, 8, "bool")
S1, S2, S4, S8, S16, S32, S64 = (ElementType(f"s{n}", Kind.SIGNED, n, f"int{n}") for n in (1, 2, 4, 8, 16, 32, 64))
U1, U2, U4, U8, U16, U32, U64 = (ElementType(f"u{n}", Kind.UNSIGNED, n, f"uint{n}") for n in (1, 2, 4, 8, 16, 32, 64))
F16 = _float("f16", "float16", FloatFormat(5, 10, 15))
BF16 = _float("bf16", "bfloat16", FloatFormat(8, 7, 127))
F32 = _float("f32", "float32", FloatFormat(8, 23, 127))
F64 = _float("f64", "float64", FloatFormat(11, 52, 1023))
F8E5M2 = _float("f8e5m2", "float8_e5m2", FloatFormat(5, 2, 15))
F8E4M3 = _float("f8e4m3", "float8_e4m3", FloatFormat(4, 3, 7))
F8E3M4 = _float("f8e3m4", "float8_e3m4", FloatFormat(3, 4, 3))
F8E4M3FN = _float("f8e4m3fn", "float8_e4m3fn", FloatFormat(4, 3, 7, Specials.NAN_ALL_ONES))
F8E4M3B11FNUZ = _float("f8e4m3b11fnuz", "float8_e4m3b11fnuz", FloatFormat(4, 3, 11, Specials.NAN_NEGATIVE_ZERO))
F8E5M2FNUZ = _float("f8e5m2fnuz", "float8_e5m2fnuz", FloatFormat(5, 2, 16, Specials.NAN_NEGATIVE_ZERO))
F8E4M3FNUZ = _float("f8e4m3fnuz", "float8_e4m3fnuz", FloatFormat(4, 3, 8, Specials.NAN_NEGATIVE_ZERO))
F8E8M0FNU = _float("f8e8m0fnu", "float8_e8m0fnu", FloatFormat(8, 0, 127, Specials.NAN_ALL_ONES, signed=False))
F8E5M3FNU = _float("f8e5m3fnu", "float8_e5m3fnu", FloatFormat(5, 3, 15, Specials.NAN_ALL_ONES, signed=False))
F6E2M3FN = _float("f6e2m3fn", "float6_e2m3fn", FloatFormat(2, 3, 1, Specials.NONE))
F6E3M2FN = _float("f6e3m2fn", "float6_e3m2fn", FloatFormat(3, 2, 3, Specials.NONE))
F4E2M1FN = _float("f4e2m1fn", "float4_e2m1fn", FloatFormat(2, 1, 1, Specials.NONE))
C64 = ElementType("c64", Kind.COMPLEX, 64, "complex64")
C128 = ElementType("c128", Kind.COMPLEX, 128, "complex128")

_BY_NUMPY_NAME = {type.numpy_name: type for type in ELEMENT_TYPES.values()}


def type_of(dtype: np.dtype[Any]) -> ElementType | None:
    """The element type that arrays of `dtype` hold, if HLO has one."""
    scalar: Any = dtype.type
    return _type_of_scalars(scalar)


@cache  # NumPy is slow to spell a name
def _type_of_scalars(scalar: Any) -> ElementType | None:
    return _BY_NUMPY_NAME.get(np.dtype(scalar).name)


def widens(source: ElementType, target: ElementType) -> bool:
    """Whether both are floats, and `target` holds every value. Bits do not tell: neither of f16 and bf16 does."""
    narrow, wide = source.format, target.format
    if not narrow or not wide or (wide.specials is not Specials.IEEE and source is not target):
        return False
    (least, greatest), (low, high) = narrow.exponents, wide.exponents
    return narrow.mantissa_bits <= wide.mantissa_bits and low <= least and greatest <= high


def integer_type(bits: int, *, signed: bool) -> ElementType:
    return ELEMENT_TYPES[f"{'s' if signed else 'u'}{bits}"]
