"""All that the solver is told about a Function is true of the interpreter.

`python -m tests.debug.proof.test_lemmas` tries all float types, on more values.
"""

import functools
import operator

import numpy as np
import pytest
import z3

from hlo_tools.debug.proof import scalars
from hlo_tools.debug.proof.functions import function_of
from hlo_tools.debug.proof.tactics import subterms
from hlo_tools.ir import ops
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import BF16, C64, C128, F16, F32, F64, S8, U32
from tests.debug.proof.test_scalar_operations import encode, ignoring_nan_bits, interpret
from tests.generators.elements import ELEMENTWISE, instruction, random_patterns

FUNCTIONS = [cls for cls in ELEMENTWISE if cls.traits & Trait.TRANSCENDENTAL]
ARITHMETIC = [ops.Add, ops.Multiply, ops.Divide, ops.Remainder]


def _signed(x, width):
    return x ^ np.uint64(1 << (width - 1))


def _concatenate(term, *parts):
    whole = np.uint64(0)
    for part, child in zip(parts, term.children(), strict=True):
        whole = whole << np.uint64(child.size()) | part
    return whole


def _folding(operation):
    return lambda term, *operands: functools.reduce(operation, operands)


_NUMPY = {
    z3.Z3_OP_TRUE: lambda term: np.True_,
    z3.Z3_OP_FALSE: lambda term: np.False_,
    z3.Z3_OP_BNUM: lambda term: np.uint64(term.as_long()),
    z3.Z3_OP_ITE: lambda term, *operands: np.where(*operands),
    z3.Z3_OP_CONCAT: _concatenate,
    z3.Z3_OP_EXTRACT: lambda term, x: x >> np.uint64(term.params()[1]),
    z3.Z3_OP_SLEQ: lambda term, x, y: _signed(x, term.arg(0).size()) <= _signed(y, term.arg(0).size()),
    **dict.fromkeys((z3.Z3_OP_NOT, z3.Z3_OP_BNOT), lambda term, x: ~x),
    **dict.fromkeys((z3.Z3_OP_AND, z3.Z3_OP_BAND), _folding(operator.and_)),
    **dict.fromkeys((z3.Z3_OP_OR, z3.Z3_OP_BOR), _folding(operator.or_)),
    z3.Z3_OP_BXOR: _folding(operator.xor),
    z3.Z3_OP_EQ: _folding(operator.eq),
    z3.Z3_OP_ULEQ: _folding(operator.le),
    z3.Z3_OP_BADD: _folding(operator.add),
    z3.Z3_OP_BMUL: _folding(operator.mul),
    z3.Z3_OP_BLSHR: _folding(operator.rshift),
}


def evaluate_at_once(term, variables, points):
    """A term of at most 64 bits at many points, with NumPy. Functions take the interpreter's values."""
    values = {x.get_id(): np.array(patterns, np.uint64) for x, patterns in zip(variables, points, strict=True)}
    term = z3.simplify(term)
    for x in subterms(term, dict.fromkeys(values)):
        operands = [values[operand.get_id()] for operand in x.children()]
        if function := function_of(x.decl()):
            value = np.array(function.evaluate(*np.broadcast_arrays(*map(np.atleast_1d, operands))), np.uint64)
        else:
            with np.errstate(all="ignore"):
                value = _NUMPY[x.decl().kind()](x, *operands)
        values[x.get_id()] = value & np.uint64((1 << x.size()) - 1) if z3.is_bv(x) else value
    return np.broadcast_to(values[term.get_id()], len(points[0]))


@functools.cache
def points_of(type, arity, count=3000):
    """Every pattern, where there is one operand of 16 bits."""
    if arity == 1 and type.bits <= 16:
        return [np.arange(1 << type.bits, dtype=np.uint64)]
    rng = np.random.default_rng(type.bits)
    points = [np.array(random_patterns(rng, type, count), np.uint64) for _ in range(arity)]
    points[-1][:500] = points[0][:500]
    points[-1][:250] ^= np.uint64(1 << (type.bits - 1))
    return points


def check_lemmas(function, operands, variables, points):
    lemmas = list(function.lemmas(function.declaration(*operands), *operands))
    holds = evaluate_at_once(z3.And(lemmas), variables, points)
    assert holds.all(), f"{function.declaration} at {[hex(patterns[np.argmin(holds)]) for patterns in points]}"
    return len(lemmas)


def encoded_function(cls, type):
    arity = 3 if cls is ops.Fma else 2 if issubclass(cls, ops.Binary) else 1
    instr = instruction(cls(), None, *[type] * arity)
    result, variables = encode(instr)
    (function,) = filter(None, (function_of(x.decl()) for x in subterms(result.terms[0], {})))
    return instr, result, function, variables


@pytest.mark.parametrize("cls", [*FUNCTIONS, *ARITHMETIC, ops.Fma], ids=lambda cls: cls.opcode)
def test_the_lemmas_and_symmetries_of_a_float_function_hold(cls, types=(F16, F64)):
    for type in types:
        instr, result, function, variables = encoded_function(cls, type)
        points = points_of(type, len(variables))
        assert check_lemmas(function, variables, variables, points)
        found = scalars.array_of(type, evaluate_at_once(result.term, variables, points))
        expected = interpret(instr, points)
        with np.errstate(all="ignore"):
            agree = (found.view(f"u{type.itemsize}") == expected.view(f"u{type.itemsize}")) | (found != found)
            assert agree.all() and np.array_equal(found != found, expected != expected)


@pytest.mark.parametrize(
    ("cls", "constants"), [(ops.Power, [2, -1, 0.5]), (ops.Divide, [-8, 2.0**-15, 2.0**-16, 2.0**15])]
)
def test_the_lemmas_for_a_constant_operand_hold(cls, constants):
    for type in (F16, F64):
        _, _, function, (x, _) = encoded_function(cls, type)
        for value in constants:
            assert check_lemmas(function, [x, scalars.constant(type, value).term], [x], points_of(type, 1))


def test_the_lemma_for_doubling_holds():
    _, _, function, (x, _) = encoded_function(ops.Add, F16)
    assert check_lemmas(function, [x, x], [x], points_of(F16, 1))


def test_the_lemmas_of_integer_and_complex_functions_hold():
    for cls, type in ((ops.Power, S8), (ops.Power, U32), (ops.Power, C64), (ops.Abs, C64)):
        _, _, function, variables = encoded_function(cls, type)
        assert check_lemmas(function, variables, variables, points_of(type, len(variables)))


def test_the_size_of_a_complex_number_ignores_the_signs_of_its_parts():
    instr, points = instruction(ops.Abs(), None, C128), random_patterns(np.random.default_rng(0), C128, 5000)
    unsigned = [pattern & ~(1 << 127 | 1 << 63) for pattern in points]
    assert ignoring_nan_bits(interpret(instr, [points])) == ignoring_nan_bits(interpret(instr, [unsigned]))


@pytest.mark.parametrize("cls", [ops.Add, ops.Multiply, ops.Divide, ops.Sqrt, ops.Fma], ids=lambda cls: cls.opcode)
def test_the_circuit_of_a_definition_agrees_with_the_interpreter(cls, types=(F16,), count=16):
    """z3 evaluates constants by other code than it builds circuits with, and a proof rests on the circuits."""
    for type in types:
        _, _, function, variables = encoded_function(cls, type)
        result = z3.BitVec("result", type.bits)
        circuit = z3.Then("fpa2bv", "simplify")(result != function.define(*variables)).as_expr()
        points = [patterns[500 : 500 + count].tolist() for patterns in points_of(type, 3)[: len(variables)]]
        for point in zip(*points, function.evaluate(*points), strict=True):
            pins = [(x, z3.BitVecVal(v, type.bits)) for x, v in zip([*variables, result], point, strict=True)]
            solver = z3.SimpleSolver()
            solver.add(z3.simplify(z3.substitute(circuit, *pins)))
            status = solver.check()
            assert status == z3.unsat, list(map(hex, point))


if __name__ == "__main__":
    points_of = functools.partial(points_of, count=100_000)
    for cls in [*FUNCTIONS, *ARITHMETIC, ops.Fma]:
        test_the_lemmas_and_symmetries_of_a_float_function_hold(cls, (F16, BF16, F32, F64))
    for cls in [*ARITHMETIC, ops.Sqrt, ops.Fma]:
        test_the_circuit_of_a_definition_agrees_with_the_interpreter(cls, (F16, BF16, F32, F64), count=150)
