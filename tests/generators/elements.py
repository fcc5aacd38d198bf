"""Bit patterns and elementwise operations, for holding the prover's scalars against the interpreter."""

import math

import numpy as np

from hlo_tools.debug.proof.scalars import patterns_of
from hlo_tools.errors import HloError
from hlo_tools.interpreter.numbers import convert
from hlo_tools.interpreter.rules import step_for
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import OPCODES, Trait
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES, PRED, integer_type
from tests.generators.element_types import TYPES

ELEMENTWISE = [cls for cls in OPCODES.values() if cls.traits & Trait.ELEMENTWISE and cls is not ops.Map]
_NUMBERS = [0, 0.5, 1, 1.5, 2, 2.5, 3, 7, 127, 128, 255.5, 2048, 2**15, 2**24, 2**31, 2**32, 2**53, 2**63, 2**64]


def special_patterns(type):
    """Round numbers, limits, infinities and NaNs of both signs, and the neighbours of each."""
    if type is PRED:
        return [0, 1]
    numbers = np.array([*_NUMBERS, math.inf, math.nan], np.float64)
    with np.errstate(all="ignore"):
        centres = patterns_of(convert(np.concatenate([numbers, -numbers]), type))
    if type.format:
        centres.append(1 << type.format.mantissa_bits)
    return sorted({(centre + step) % (1 << type.bits) for centre in centres for step in (-1, 0, 1)})


def random_patterns(rng, type, count):
    """A mix of the commonest special values, rarer ones, moderate numbers, ties of narrower floats, and any bits."""
    if type.is_complex:
        parts = zip(*(random_patterns(rng, type.real, count) for _ in range(2)), strict=True)
        return [imaginary << type.real.bits | real for real, imaginary in parts]
    if type is PRED:
        return rng.integers(0, 2, count).tolist()
    with np.errstate(all="ignore"):
        common = patterns_of(convert(rng.choice([0.0, -0.0, 1, -1, 2, math.inf, -math.inf, math.nan], count), type))
        moderate = patterns_of(convert(rng.normal(0, 8, count), type))
    moderate, special = np.array(moderate, np.uint64), rng.choice(np.array(special_patterns(type), np.uint64), count)
    anything, cut = rng.integers(0, 1 << type.bits, count, np.uint64), rng.integers(0, type.bits, count, np.uint64)
    ties = [(source >> cut | 1) << cut for source in (moderate, anything)]
    return np.choose(
        rng.integers(0, 6, count), [np.array(common, np.uint64), special, moderate, anything, *ties]
    ).tolist()


def random_instruction(rng, cls, type):
    """One on scalars, whose main operands are of `type`; None where the interpreter has no such thing."""
    op, result, operands = None, None, [type] * (2 if issubclass(cls, ops.Binary) else 1)

    def pick(choices):
        return choices[rng.integers(len(choices))]

    if cls in (ops.Clamp, ops.Fma, ops.Select):
        operands = [PRED if cls is ops.Select else type, type, type]
    elif cls is ops.Compare:
        orderings = [None, Ordering.TOTALORDER, Ordering.WEAKORDER] if type.is_float else [None]
        op = cls(pick(list(Direction)), pick(orderings))
    elif cls is ops.ReducePrecision:
        op = cls(int(rng.integers(1, 12)), int(rng.integers(0, type.format.mantissa_bits + 2 if type.format else 1)))
    elif cls is ops.Convert:
        result = pick(TYPES)
    elif cls is ops.BitcastConvert:
        result = pick([other for other in TYPES if (other.bits, other.is_complex) == (type.bits, type.is_complex)])
    elif cls is ops.StochasticConvert:
        if not type.is_float or f"u{type.bits}" not in ELEMENT_TYPES:
            return None
        result, operands = pick([t for t in TYPES if t.is_integer]), [type, integer_type(type.bits, signed=False)]
    return instruction(op or cls(), result, *operands)


def instruction(op, result, *operand_types):
    parameters = [Instruction(ops.Parameter(i), (), ArrayShape(type, ())) for i, type in enumerate(operand_types)]
    try:
        shape = ArrayShape(result, ()) if result else op.infer(*(x.shape for x in parameters))
        instr = Instruction(op, tuple(parameters), shape)
        step_for(instr)
        for x in (instr, *parameters):
            x.array.type.dtype  # noqa: B018  (an older ml_dtypes lacks some)
    except HloError:
        return None
    return instr
