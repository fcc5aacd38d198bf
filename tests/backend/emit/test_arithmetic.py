"""Generated elementwise code against the interpreter, on the values where the corners are."""

import itertools

import numpy as np
import pytest

from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.evaluator import evaluate_op
from hlo_tools.ir import floats, ops, types
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.op import Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import BF16, C64, C128, ELEMENT_TYPES, F16, F32, F64, PRED, S32, integer_type
from tests.backend.arithmetic_cases import PLAIN_OPS, assert_agrees, combinations, corner_values, tolerances
from tests.backend.elementwise_runner import run
from tests.generators.element_types import TYPES

NARROW_FLOATS = [type for type in TYPES if type.is_float and type.bits <= 16]
COMPLEX_FUNCTIONS = [
    ops.Divide(),
    *(op for op in PLAIN_OPS if op.traits & Trait.TRANSCENDENTAL and C128.kind in op.kinds),
]


@pytest.fixture(autouse=True)
def quiet_numpy():
    with np.errstate(all="ignore"):
        yield


@pytest.mark.parametrize(
    "name", ["pred", "s4", "u2", "s8", "s32", "u32", "s64", "u64", "f8e4m3fn", "f16", "bf16", "f32", "f64", "c64"]
)
def test_every_operation(name):
    type = ELEMENT_TYPES[name]
    for op in PLAIN_OPS:
        if type.kind in op.kinds and not (type.is_complex and isinstance(op, ops.Remainder)):
            arrays = combinations(*[corner_values(type)] * (1 + isinstance(op, ops.Binary)))
            assert_agrees(op, op.result_type(type), *arrays, lanes=4, **tolerances(op, type))


@pytest.mark.parametrize("name", ["f4e2m1fn", "f6e2m3fn", "f6e3m2fn"])
def test_an_invalid_operation_gives_plus_zero_in_a_type_without_nan(name):
    type = ELEMENT_TYPES[name]
    for op, *numbers in [(ops.Log(), -1), (ops.Asin(), 2), (ops.Divide(), 0, 0), (ops.Remainder(), -1, 0)]:
        arrays = [np.array([number], type.dtype) for number in numbers]
        judged = evaluate_op(op, ArrayShape(type, (1,)), arrays)
        assert judged.tobytes() == run(op, type, *arrays).tobytes() == b"\0", op


@pytest.mark.parametrize("op", COMPLEX_FUNCTIONS, ids=lambda op: op.opcode)
def test_complex_infinities_and_nans(op):
    parts = [0.0, -0.0, 0.3, 1.5, -2, np.inf, -np.inf, np.nan]
    values = np.array([complex(*z) for z in itertools.product(parts, parts)])
    arrays = combinations(*[values] * (1 + isinstance(op, ops.Binary)))
    assert_agrees(op, C128, *arrays, lanes=2, **tolerances(op, C128))


@pytest.mark.parametrize("name", ["s4", "s32", "u32", "bf16", "f32"])
def test_constant_operands(name):
    type = ELEMENT_TYPES[name]
    values, constants = corner_values(type), np.array([0, -0.0, -1, 3, np.nan] if type.is_float else [0, -1, 3, 32])
    chosen = [ops.Maximum(), ops.Minimum(), ops.Divide(), ops.ShiftRightLogical(), ops.ShiftRightArithmetic()]
    for op, constant in itertools.product(chosen, constants.astype(type.dtype)):
        if type.kind in op.kinds:
            assert_agrees(op, type, values, np.array(constant))
            assert_agrees(op, type, np.array(constant), values)


@pytest.mark.parametrize("type", [S32, F32, C64], ids=str)
def test_a_scalar_operand_meets_a_vector(type):
    values, scalar = corner_values(type), np.array(-3, type.dtype)
    for op in [ops.Power(), ops.Divide() if type.is_complex else ops.Remainder()]:
        assert_agrees(op, type, values, scalar, **tolerances(op, type))
        assert_agrees(op, type, scalar, values, **tolerances(op, type))


@pytest.mark.parametrize("name", ["pred", "s4", "u8", "s64", "f4e2m1fn", "f8e5m2", "f16", "f32", "c64"])
def test_compare_select_and_clamp(name):
    type = ELEMENT_TYPES[name]
    values = corner_values(type)
    for direction, ordering in itertools.product(Direction, [None, Ordering.TOTALORDER][: 1 + type.is_float]):
        assert_agrees(ops.Compare(direction, ordering), PRED, *combinations(values, values))
    assert_agrees(ops.Clamp(), type, *combinations(values[::5], values, values[::3]))
    assert_agrees(ops.Select(), type, *combinations(corner_values(PRED), values, values[::3]), lanes=3)


@pytest.mark.parametrize("type", TYPES, ids=str)
def test_convert(type):
    for other in (PRED, types.S64, F32, C128):
        assert_agrees(ops.Convert(), other, corner_values(type), lanes=4)
        assert_agrees(ops.Convert(), type, corner_values(other), lanes=1)


@pytest.mark.parametrize("type", NARROW_FLOATS, ids=str)
def test_narrow_floats_round_once_at_every_tie(type):
    patterns = np.arange(1 << type.bits, dtype=f"u{type.itemsize}")
    values = floats.decode(type, patterns)
    np.testing.assert_array_equal(run(ops.Convert(), F32, patterns.view(type.dtype), max_isa="SSE4_2"), values)
    ties = np.concatenate([(values[1:] + values[:-1]) / 2, values[1:] * 1.5 - values[:-1] / 2])
    for source in (F32, F64):
        near = ties.astype(source.dtype)
        near = np.concatenate([near, np.nextafter(near, -np.inf), np.nextafter(near, np.inf)])
        expected = floats.decode(type, floats.encode(type, near.astype(np.float64)))
        np.testing.assert_array_equal(run(ops.Convert(), type, near).astype(np.float64), expected)


@pytest.mark.parametrize("type", [types.F8E4M3FNUZ, F16, BF16, F32, F64], ids=str)
def test_reduce_precision(type):
    values = np.concatenate([corner_values(type), (1.07 ** np.arange(-300.0, 300)).astype(type.dtype)])
    for widths in [(1, 0), (2, 1), (4, 3), (5, 2), (5, 10), (6, 4), (8, 7), (8, 23), (11, 5), (20, 60)]:
        assert_agrees(ops.ReducePrecision(*widths), type, values)


@pytest.mark.parametrize("type", [BF16, F32, F64], ids=str)
def test_stochastic_convert(type):
    arrays = combinations(corner_values(type), corner_values(integer_type(type.bits, signed=False)))
    for target in (types.S8, S32):
        assert_agrees(ops.StochasticConvert(), target, *arrays)


@pytest.mark.parametrize(("source", "target"), [("f32", "s32"), ("s4", "f4e2m1fn"), ("u4", "s4"), ("pred", "u8")])
def test_bitcast_convert(source, target):
    assert_agrees(ops.BitcastConvert(), ELEMENT_TYPES[target], corner_values(ELEMENT_TYPES[source]))


def test_complex_remainder_is_refused_by_name():
    with pytest.raises(UnsupportedError, match="remainder"):
        run(ops.Remainder(), C64, corner_values(C64), corner_values(C64))
