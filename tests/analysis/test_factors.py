"""The table of factors, held against the interpreter."""

import math

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.factor_rules import ALWAYS_WHOLE, RULES, STRUCTURAL, factors_of
from hlo_tools.ir.op import OPCODES, Trait
from hlo_tools.ir.types import F32, S32
from hlo_tools.sharding.factors import Role
from tests.generators.instructions import random_instruction

LOCAL = [name for name, cls in OPCODES.items() if cls in RULES and not cls.traits & Trait.COLLECTIVE]


def test_every_opcode_has_factors_or_is_declared_to_have_none():
    assert [name for name, cls in OPCODES.items() if (cls in RULES) + (cls in STRUCTURAL | ALWAYS_WHOLE) != 1] == []


def first_along(table, factor, dimensions, dims):
    """Which elements of an array are at position 0 of the factor. All are, if the array lacks it."""
    mask = np.ones(dims, bool)
    for d, numbers in enumerate(dimensions):
        if factor in numbers:
            stride = math.prod(table.factors[n].size for n in numbers[numbers.index(factor) + 1 :])
            mask &= np.indices(dims)[d] // stride % table.factors[factor].size == 0
    return mask


def check_parallel_factors(opcode, seed):
    """Position 0 of a parallel factor in the results depends on no other position of it in the operands.

    Gives the number of factors checked, which is 0 for scalars.
    """
    made = random_instruction(opcode, F32, seed, "small") or random_instruction(opcode, S32, seed, "small")
    if made is None or (instr := made[0].entry.root).op.opcode != opcode:
        return 0
    (module, arguments), table = made, factors_of(instr)
    run = hlo_tools.compile(module, "interpreter").run
    expected = run(arguments)
    for number, factor in enumerate(table.factors):
        if factor.role is not Role.PARALLEL or not factor.size:
            continue
        changed = list(arguments)
        for x, dimensions in zip(instr.operands, table.operands, strict=True):
            assert all(x.shape.dims[d] % factor.size == 0 for d, own in enumerate(dimensions) if number in own)
            if x.op.opcode == "parameter" and instr.operands.count(x) == 1:
                old = arguments[x.op.number]
                changed[x.op.number] = np.where(first_along(table, number, dimensions, old.shape), old, old == 0)
        for before, after, dimensions in zip(expected, run(changed), table.results, strict=True):
            assert any(number in own for own in dimensions), f"{instr}: a result lacks factor {number}"
            kept = first_along(table, number, dimensions, before.shape)
            wide = np.float32 if before.itemsize == 1 else before.dtype  # the oldest NumPy knows no 8-bit NaN
            after, before = after.astype(wide), before.astype(wide)
            np.testing.assert_array_equal(after[kept], before[kept], f"{instr}, seed {seed}, factor {number}")
    return sum(factor.role is Role.PARALLEL and factor.size > 1 for factor in table.factors)


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("opcode", LOCAL)
def test_parallel_factors_are_independent(opcode):
    least_seeds = 1 if OPCODES[opcode].traits & Trait.ELEMENTWISE else 6
    checked = sum(check_parallel_factors(opcode, seed) for seed in range(least_seeds))
    assert checked or any(check_parallel_factors(opcode, seed) for seed in range(least_seeds, 40))
