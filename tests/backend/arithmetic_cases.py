"""Corner values for the elementwise operations, and the comparison with the interpreter."""

import itertools

import numpy as np

from hlo_tools.interpreter.evaluator import evaluate_op
from hlo_tools.ir import ops
from hlo_tools.ir.op import OPCODES, Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import C64, PRED
from tests.backend.elementwise_runner import run

PLAIN_OPS = [
    cls()
    for cls in OPCODES.values()
    if issubclass(cls, (ops.Unary, ops.Binary)) and cls not in (ops.Compare, ops.Complex)
]


def corner_values(type):
    if type is PRED:
        return np.array([False, True])
    if type.is_integer:
        low, high = type.limits
        sizes = [0, 1, 2, 3, 7, type.bits - 1, type.bits, 64, 100, 2**30 + 2**22 + 1, 2**60 + 2**52 + 1, high - 1, high]
        numbers = {low, *(n for size in sizes for n in (size, -size) if low <= n <= high)}
        return np.array(sorted(numbers), "i8" if type.is_signed else "u8").astype(type.dtype)
    if type.is_complex:
        parts = [0.0, -0.0, 1e-4, 0.3, -0.75, 1, -1, 2.5, -7]
        return np.array([complex(*z) for z in itertools.product(parts, parts)], type.dtype)
    if type.bits <= 8:
        return np.arange(1 << type.bits, dtype=np.uint8).view(type.dtype)
    sizes = np.array([0, 1e-320, 1e-40, 1e-6, 0.1, 0.5 - 2**-25, 0.5, 1, 1.5, 2.5, 127.9, 256, 2**23 + 1])
    sizes = np.array([*sizes, 2**31 - 0.5, 2**32, 2**63, 2**64, 3e38, 1e308, np.inf, np.nan], np.float64)
    return np.concatenate([sizes, -sizes]).astype(type.dtype)


def combinations(*arrays):
    return [x.ravel() for x in np.meshgrid(*arrays)]


def assert_agrees(op, type, *arrays, rtol=0.0, atol=0.0, run=run, **how):
    arguments = np.broadcast_arrays(*arrays)
    expected = np.asarray(evaluate_op(op, ArrayShape(type, arguments[0].shape), arguments))
    actual = run(op, type, *arrays, **how)
    wide = np.complex128 if type.is_complex else np.float64 if type.is_float else np.int64
    expected, actual = expected.astype(wide), actual.astype(wide)
    agrees = actual == expected
    if type.is_inexact:
        slack = atol + rtol * np.nan_to_num(np.abs(expected), posinf=0)
        parts = [np.isclose(part(actual), part(expected), 0, slack, equal_nan=True) for part in (np.real, np.imag)]
        agrees = parts[0] & parts[1]
    if type.is_float:
        agrees &= np.isnan(expected) | (np.signbit(actual) == np.signbit(expected))
    wrong = [(*(x[i] for x in arguments), actual[i], expected[i]) for i in np.flatnonzero(~agrees)[:4]]
    assert not wrong, f"{op.opcode} of {arrays[0].dtype} gives {type}: (operands, actual, expected) are {wrong}"


def tolerances(op, type):
    if type.is_complex:
        cancels = isinstance(op, ops.Atan2)  # it takes the logarithm of a rounded number near 1
        return {"rtol": 1e-6 if type is C64 else 1e-13, "atol": 1e-15 if cancels else 0}
    if not type.is_float or not op.traits & Trait.TRANSCENDENTAL:
        return {}
    step = 2.0**-type.format.mantissa_bits * (4 if type.bits >= 32 else 1)
    return {"rtol": step, "atol": step * 2.0 ** (1 - type.format.bias)}
