"""The encoding of each elementwise operation agrees with the interpreter.

`python -m tests.debug.proof.test_scalar_operations FIRST LAST` tries every op on every type, for each seed.
"""

import itertools
import sys

import numpy as np
import pytest
import z3

from hlo_tools.debug.proof import scalars
from hlo_tools.debug.proof.functions import function_of
from hlo_tools.debug.proof.operations import apply, encodes, sees_nan_bits
from hlo_tools.debug.proof.tactics import subterms
from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.numbers import widen
from hlo_tools.interpreter.rules import step_for
from hlo_tools.ir import ops
from hlo_tools.ir.op import OPCODES, Trait
from hlo_tools.ir.types import BF16, C64, ELEMENT_TYPES, F16, F32, F64, PRED, S8, S32, S64, U64
from tests.generators.elements import ELEMENTWISE, TYPES, instruction, random_instruction, random_patterns

CLASSES = [*ELEMENTWISE, ops.BitcastConvert]


def interpret(instr, points):
    types = [x.array.type for x in instr.operands]
    with np.errstate(all="ignore"):
        return np.asarray(step_for(instr)(None, *map(scalars.array_of, types, points)))


def encode(instr):
    """The result, and a variable for the bits of each operand."""
    types = [x.array.type for x in instr.operands]
    variables = [z3.BitVec(f"operand{i}", type.bits) for i, type in enumerate(types)]
    return apply(instr.op, instr.array.type, list(map(scalars.from_bits, types, variables))), variables


def with_definitions(term):
    """The term with each defined Function written out, and the applications of the opaque ones."""
    written = []
    for application in subterms(term, {}):
        if function := function_of(application.decl()):
            value = function.define(*(z3.substitute(x, *written) for x in application.children()))
            written += [] if value is None else [(application, value)]
    term = z3.substitute(term, *written)
    return term, [x for x in subterms(term, {}) if function_of(x.decl())]


def evaluate(term, variables, points):
    """An opaque function takes the interpreter's value, and the open bits of a NaN are z3's choice."""
    term, opaque = with_definitions(term)
    for point in zip(*points, strict=True):
        model, values = z3.Model(), []
        for variable, pattern in zip(variables, point, strict=True):
            model.update_value(variable, z3.BitVecVal(pattern, variable.size()))
        for x in opaque:
            operands = [model.eval(z3.substitute(operand, *values), True) for operand in x.children()]
            values.append((x, function_of(x.decl()).at(*operands)))
        yield model.eval(z3.substitute(term, *values) if values else term, True).as_long()


def ignoring_nan_bits(array):
    if np.iscomplexobj(array):
        return list(zip(ignoring_nan_bits(array.real), ignoring_nan_bits(array.imag), strict=True))
    with np.errstate(all="ignore"):
        return np.where(np.isnan(widen(array)), None, np.array(scalars.patterns_of(array), object)).tolist()


def check_agreement(rng, instr, count):
    result, variables = encode(instr)
    points = [random_patterns(rng, x.array.type, count) for x in instr.operands]
    if len(points) > 1 and instr.operands[0].shape is instr.operands[1].shape:
        points[1][: count // 8] = points[0][: count // 8]
    expected, type = interpret(instr, points), result.type
    # A result is checked to the bit wherever the encoding claims to know a NaN's bits.
    is_open = any(x.decl().name().startswith("nan.") for x in subterms(scalars.bits(result), {}))
    term = scalars.bits(scalars.Scalar(type, result.terms, result.terms) if is_open else result)
    found = scalars.array_of(type, list(evaluate(term, variables, points)))
    view = ignoring_nan_bits if is_open else scalars.patterns_of
    for point, a, b in zip(zip(*points, strict=True), view(found), view(expected), strict=True):
        assert a == b, f"{instr.op} from {instr.operands[-1].shape} to {type} at {list(map(hex, point))}"


def test_every_elementwise_op_is_encoded_for_every_kind_that_the_interpreter_takes():
    rng, missing = np.random.default_rng(0), []
    for cls, type in itertools.product(CLASSES, [PRED, S32, U64, F32, C64]):
        if instr := random_instruction(rng, cls, type):
            try:
                encode(instr)
            except UnsupportedError:
                missing.append(f"{instr.op.opcode} of {type}")
            assert encodes(instr.op)
    assert not missing, "encode these in debug/proof/operations.py, or list them there as opaque"
    assert [cls for cls in OPCODES.values() if cls.traits & Trait.ELEMENTWISE and cls not in CLASSES] == [ops.Map]
    assert not encodes(ops.Reshape())


@pytest.mark.parametrize("cls", CLASSES, ids=lambda cls: cls.opcode)
def test_an_op_agrees_with_the_interpreter(cls):
    rng = np.random.default_rng(list(cls.opcode.encode()))
    families = [[t for t in TYPES if not t.is_inexact], [F16, BF16, F32, F64]]
    if not cls.traits & Trait.TRANSCENDENTAL:
        families.append([t for t in TYPES if t.is_complex or (t.is_float and t.bits < 16)])
    checked = 0
    for family in families:
        instructions = (random_instruction(rng, cls, family[i]) for i in rng.permutation(len(family)))
        for instr in itertools.islice(filter(None, instructions), 4 if cls in (ops.Compare, ops.Convert) else 1):
            check_agreement(rng, instr, 8 if cls.traits & Trait.TRANSCENDENTAL else 20)
            checked += 1
    assert checked


@pytest.mark.parametrize("pair", ["s64 bf16", "u64 f32", "s32 f16", "f32 bf16", "f64 f16", "f32 f8e4m3fn", "f64 s64"])
def test_a_conversion_rounds_and_saturates_as_the_interpreter_does(pair):
    source, target = map(ELEMENT_TYPES.get, pair.split())
    check_agreement(np.random.default_rng(1), instruction(ops.Convert(), target, source), 64)


def test_a_conversion_keeps_the_sign_of_a_nan():
    for source, target in itertools.permutations([F16, BF16, F32, F64], 2):
        instr, sign = instruction(ops.Convert(), target, source), 1 << (source.bits - 1)
        signalling = scalars.constant(source, np.inf).term.as_long() + 1
        points = [[signalling, sign | signalling, sign - 1, 2 * sign - 1]]
        found = scalars.bits(apply(instr.op, target, [scalars.from_bits(source, x := z3.BitVec("x", source.bits))]))
        for patterns in (evaluate(found, [x], points), scalars.patterns_of(interpret(instr, points))):
            assert [pattern >> (target.bits - 1) for pattern in patterns] == [0, 1, 0, 1]


def test_a_constant_comes_back_from_a_model_to_the_bit():
    rng = np.random.default_rng(2)
    for type in (PRED, S8, S64, BF16, F64, C64):
        for value in scalars.array_of(type, random_patterns(rng, type, 8)):
            assert scalars.value_in(z3.Model(), scalars.constant(type, value)).tobytes() == value.tobytes()


def check_nan_blindness(rng, instr):
    """Give each NaN operand the other sign and another payload."""
    types = [x.array.type for x in instr.operands]
    points = [random_patterns(rng, type, 256) for type in types]
    others = []
    for type, patterns in zip(types, points, strict=True):
        parts = scalars.array_of(type, patterns).view(type.real.dtype)
        changed = np.array(scalars.patterns_of(parts), np.uint64) ^ (1 << (type.real.bits - 1))
        changed = scalars.array_of(type.real, changed | 1 << 3)
        others.append(scalars.patterns_of(np.where(parts != parts, changed, parts).view(type.dtype)))
    is_blind = ignoring_nan_bits(interpret(instr, points)) == ignoring_nan_bits(interpret(instr, others))
    assert is_blind or sees_nan_bits(instr.op, instr.array.type, types[0]), instr.op


def test_only_the_ops_that_say_so_see_the_bits_of_a_nan():
    rng = np.random.default_rng(3)
    for cls, type in itertools.product(CLASSES, [F64, C64]):
        if instr := random_instruction(rng, cls, type):
            check_nan_blindness(rng, instr)
    check_nan_blindness(rng, instruction(ops.Convert(), ELEMENT_TYPES["f4e2m1fn"], F32))


if __name__ == "__main__":
    tried = wrong = 0
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        rng = np.random.default_rng(seed)
        for cls, type in itertools.product(CLASSES, TYPES):
            for _ in range(6 if cls in (ops.Compare, ops.Convert) else 1):
                if instr := random_instruction(rng, cls, type):
                    tried += 1
                    try:
                        check_agreement(rng, instr, 16 if cls.traits & Trait.TRANSCENDENTAL else 64)
                    except AssertionError as error:
                        wrong += 1
                        print(f"seed {seed}: {error}")
    print(f"{tried - wrong} of {tried} scalar instructions agree")
    sys.exit(bool(wrong))
