"""Corner values of the elementwise ops and conversions."""

import itertools

import numpy as np
import pytest

from hlo_tools.interpreter.evaluator import evaluate_op
from hlo_tools.ir import floats, ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.shapes import ArrayShape, Layout
from hlo_tools.ir.types import BF16, ELEMENT_TYPES, F32, F64, PRED, S4, S8, S32, S64, U4, U8, U16, U32, U64

inf, nan = np.inf, np.nan
INTEGERS = [type for type in ELEMENT_TYPES.values() if type.is_integer]


def array(type, values):
    return Literal.of(type, np.array(values, object) if type in (S64, U64) else values).array()


def apply(op, type, *operands, result=None):
    arrays = [array(type, x) for x in operands]
    return Literal.from_array(evaluate_op(op, ArrayShape(result or type, arrays[0].shape), arrays)).values()


def assert_same(actual, expected):
    """Equal, the signs of zeros included."""
    expected = np.array(expected, actual.dtype)
    np.testing.assert_array_equal(actual, expected)
    if actual.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[actual == 0]))


def quotient(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


INTEGER_FORMULAS = {
    ops.Add: lambda x, y, n: x + y,
    ops.Subtract: lambda x, y, n: x - y,
    ops.Multiply: lambda x, y, n: x * y,
    ops.Mulhi: lambda x, y, n: x * y >> n,
    ops.Divide: lambda x, y, n: quotient(x, y) if y else -1,
    ops.Remainder: lambda x, y, n: x - quotient(x, y) * y if y else x,
    ops.Power: lambda x, y, n: pow(x, y, 2**n) if y >= 0 else x ** (y % 2) if abs(x) == 1 else 0,
    ops.Maximum: lambda x, y, n: max(x, y),
    ops.Xor: lambda x, y, n: x ^ y,
    ops.ShiftLeft: lambda x, y, n: x << min(y % 2**n, n),
    ops.ShiftRightLogical: lambda x, y, n: x % 2**n >> min(y % 2**n, n),
    ops.ShiftRightArithmetic: lambda x, y, n: (x + 2 ** (n - 1)) % 2**n - 2 ** (n - 1) >> min(y % 2**n, n),
}


@pytest.mark.parametrize("type", INTEGERS, ids=str)
def test_integer_ops_match_unbounded_arithmetic(type):
    low, high = type.limits
    values = sorted({x for x in (low, low + 1, -3, -1, 0, 1, 2, 3, type.bits, high // 3, high) if low <= x <= high})
    xs, ys = zip(*itertools.product(values, values), strict=True)
    for cls, formula in INTEGER_FORMULAS.items():
        expected = [(formula(x, y, type.bits) - low) % 2**type.bits + low for x, y in zip(xs, ys, strict=True)]
        assert apply(cls(), type, xs, ys).tolist() == expected, cls
    patterns = [x % 2**type.bits for x in values]
    for cls, counts in (
        (ops.Popcnt, [x.bit_count() for x in patterns]),
        (ops.CountLeadingZeros, [type.bits - x.bit_length() for x in patterns]),
    ):
        assert apply(cls(), type, values).tolist() == [(n - low) % 2**type.bits + low for n in counts]


@pytest.mark.parametrize("type", [BF16, F32, F64], ids=str)
@pytest.mark.parametrize(
    ("op", "operands", "expected"),
    [
        (ops.Maximum(), ([0.0, -0.0, -0.0, nan, 1], [-0.0, 0.0, -0.0, 1, nan]), [0.0, 0.0, -0.0, nan, nan]),
        (ops.Minimum(), ([0.0, -0.0, nan, 1], [-0.0, 0.0, 1, nan]), [-0.0, -0.0, nan, nan]),
        (ops.Clamp(), ([3, 0], [0, nan], [1, 1]), [1, nan]),
        (ops.Sign(), ([-0.0, nan, -inf],), [-0.0, nan, -1]),
        (ops.Negate(), ([0.0, -inf],), [-0.0, inf]),
        (ops.RoundNearestAfz(), ([-0.25, 0.5, 2.5, -2.5, inf],), [-0.0, 1, 3, -3, inf]),
        (ops.RoundNearestEven(), ([-0.5, 2.5, 3.5],), [-0.0, 2, 4]),
        (ops.Remainder(), ([-4, 5, 1, 1], [2, -3, 0, inf]), [-0.0, 2, nan, 1]),
        (ops.Power(), ([-0.0, -inf, -8, nan], [0.5, 0.5, 0.5, 0]), [0.0, inf, nan, 1]),
        (ops.Logistic(), ([-inf, 0, inf],), [0, 0.5, 1]),
        (ops.Rsqrt(), ([-0.0, inf],), [-inf, 0]),
        (ops.ReducePrecision(5, 2), ([1.125, 1.375, 61440, -(2.0**-15), nan],), [1, 1.5, inf, -0.0, nan]),
    ],
)
def test_special_floats(type, op, operands, expected):
    assert_same(apply(op, type, *operands), expected)


def test_total_order():
    rising = [-nan, -inf, -1, -0.0, 0.0, 1, inf, nan]
    less = ops.Compare(Direction.LT, Ordering.TOTALORDER)
    for type in (ELEMENT_TYPES["f8e5m2"], BF16, F64):
        assert apply(less, type, rising[:-1], rising[1:], result=PRED).all()
        assert not apply(less, type, rising, rising, result=PRED).any()


@pytest.mark.parametrize(
    ("source", "values", "target", "expected"),
    [
        (F32, [nan, inf, -inf, -1.9, 3e9], S32, [0, 2**31 - 1, -(2**31), -1, 2**31 - 1]),
        (F64, [2.0**64, 2.0**63, -5], U64, [2**64 - 1, 2**63, 0]),
        (F32, [100, -100, 7.9], S4, [7, -8, 7]),
        (S32, [9, -9], S4, [-7, 7]),
        (F32, [nan, -0.0], PRED, [True, False]),
        (F64, [1 + 2**-8 + 2**-40, 1 + 2**-8], BF16, [1 + 2**-7, 1]),
        (S64, [2**62 + 2**54 + 1, -(2**62) - 2**54], BF16, [2.0**62 + 2.0**55, -(2.0**62)]),
        (F32, [1000], ELEMENT_TYPES["f8e4m3fn"], [nan]),
        (F32, [1000], ELEMENT_TYPES["f4e2m1fn"], [6]),
    ],
)
def test_convert(source, values, target, expected):
    assert_same(apply(ops.Convert(), source, values, result=target), expected)


@pytest.mark.parametrize("type", [t for t in ELEMENT_TYPES.values() if t.is_float and t.bits <= 16], ids=str)
def test_every_narrow_float_survives_f64(type):
    values = floats.decode(type, np.arange(1 << type.bits))
    assert_same(apply(ops.Convert(), type, values, result=F64), values)
    assert_same(apply(ops.Convert(), F64, values, result=type), values)


def test_complex_special_values():
    c128 = ELEMENT_TYPES["c128"]
    assert_same(apply(ops.Power(), c128, [0, 0, nan], [0, 2, 0]), [1, 0, 1])
    assert_same(apply(ops.Divide(), c128, [1e300 + 1e300j, 1], [1e300 + 1e300j, complex(inf, inf)]), [1, 0])
    found = apply(ops.ExponentialMinusOne(), c128, [complex(-inf, 1), complex(-inf, inf)])
    assert_same(found, [-1, complex(np.nan, np.nan)])
    np.testing.assert_allclose(apply(ops.LogPlusOne(), c128, [1e-20 + 1e-20j]).real, [1e-20], rtol=1e-15)


def test_stochastic_convert_rounds_the_size_up_below_the_fraction():
    x, random = array(F32, [1.25, 1.25, -1.25, 300]), array(U32, [2**30 - 1, 2**30, 0, 0])
    assert evaluate_op(ops.StochasticConvert(), ArrayShape(S8, [4]), [x, random]).tolist() == [2, 1, -2, 127]


@pytest.mark.parametrize(("narrow", "pieces"), [(U8, [0x34, 0x12]), (U4, [4, 3, 2, 1])], ids=str)
def test_bitcast_convert_puts_low_bits_first(narrow, pieces):
    split = evaluate_op(ops.BitcastConvert(), ArrayShape(narrow, [len(pieces)]), [array(U16, 0x1234)])
    assert split.tolist() == pieces
    assert evaluate_op(ops.BitcastConvert(), ArrayShape(U16), [split]) == 0x1234


def test_bitcast_reads_by_layout():
    shape = ArrayShape(S32, [2, 3], Layout((0, 1)))
    assert evaluate_op(ops.Bitcast(), shape, [array(S32, range(6))]).tolist() == [[0, 2, 4], [1, 3, 5]]


def test_simple_powers_are_correctly_rounded_wherever_the_exponent_stands():
    x = np.random.default_rng(0).uniform(0.1, 9, 20_000)
    for exponent, expected in ((2, x * x), (-1, 1 / x), (0.5, np.sqrt(x))):
        assert_same(apply(ops.Power(), F64, x, np.full_like(x, exponent)), expected)
    signalling_nan = np.array([0x7FF0_0000_0000_0001], np.uint64).view(np.float64)[0]
    assert_same(apply(ops.Power(), F64, [signalling_nan, 1.0], [0.0, signalling_nan]), [1, 1])
