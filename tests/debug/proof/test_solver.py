"""Identities between scalars are proved, and near misses get models that the interpreter confirms."""

import numpy as np
import pytest
import z3

from hlo_tools.debug.proof import scalars
from hlo_tools.debug.proof.operations import apply
from hlo_tools.debug.proof.solver import solve
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, Ordering
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.types import ELEMENT_TYPES, F32, F64
from tests.debug.proof.test_scalar_operations import ignoring_nan_bits, interpret
from tests.generators.elements import ELEMENTWISE, instruction, random_instruction, random_patterns

_OPS = {name.replace("-", "_"): cls for name, cls in OPCODES.items()}
_SHORT = {"sub": "subtract", "mul": "multiply", "div": "divide", "rem": "remainder", "neg": "negate", "pow": "power"}
_SHORT |= {"max": "maximum", "min": "minimum", "exp": "exponential", "both": "and", "round": "round_nearest_even"}


class Formulas(dict):
    """The names of a formula such as `add(x, 1)`. Each value is a Scalar; a number takes the type of its neighbours."""

    def __init__(self, type, variables, apply):
        super().__init__(zip("xyz", variables, strict=True), inf=np.inf)
        self.type, self.apply = type, apply

    def __missing__(self, name):
        if name in ELEMENT_TYPES:
            return self.operation(ops.Convert(), ELEMENT_TYPES[name])
        if name.startswith("as_"):
            return self.operation(ops.BitcastConvert(), ELEMENT_TYPES[name[3:]])
        if name.removeprefix("total_").upper() in Direction.__members__:
            ordering = Ordering.TOTALORDER if name.startswith("total_") else None
            return self.operation(ops.Compare(Direction[name.removeprefix("total_").upper()], ordering))
        if name == "reduce_precision":
            return lambda x, *bits: self.operation(ops.ReducePrecision(*bits))(x)
        return self.operation(_OPS[_SHORT.get(name, name)]())

    def operation(self, op, result=None):
        def call(*operands):
            operands = [self.scalar(x, operands) for x in operands]
            return self.apply(instruction(op, result, *(x.type for x in operands)), operands)

        return call

    def scalar(self, x, neighbours):
        types = [y.type for y in neighbours if isinstance(y, scalars.Scalar)]
        return x if isinstance(x, scalars.Scalar) else scalars.constant(types[-1] if types else self.type, x)

    def sides(self, claim):
        sides = [eval(side, {}, self) for side in claim.split(" = ")]
        return [self.scalar(side, sides) for side in sides]


def ask(question, **options):
    name, claim = question.split(": ")
    type = ELEMENT_TYPES[name]
    variables = [scalars.unknown(variable, type) for variable in "xyz"]
    a, b = Formulas(type, variables, lambda instr, xs: apply(instr.op, instr.array.type, xs)).sides(claim)
    return solve(z3.Not(scalars.same(a, b)), **{"timeout": 300} | options), variables


def differs_on_the_interpreter(question, values):
    def run(instr, operands):
        points = [scalars.patterns_of(scalars.value_in(z3.Model(), x).reshape(1)) for x in operands]
        return scalars.constant(instr.array.type, interpret(instr, points)[0])

    name, claim = question.split(": ")
    type = ELEMENT_TYPES[name]
    sides = Formulas(type, [scalars.constant(type, value) for value in values], run).sides(claim)
    a, b = (ignoring_nan_bits(scalars.value_in(z3.Model(), side).reshape(1)) for side in sides)
    return a != b


BY_LEMMAS = [
    "f64: mul(add(x, y), z) = mul(z, add(y, x))",
    "f64: mul(x, neg(neg(y))) = mul(max(y, y), x)",
    "f64: div(neg(x), neg(y)) = div(x, y)",
    "f64: mul(neg(x), 3) = mul(x, -3)",
    "f64: mul(abs(x), abs(x)) = mul(x, x)",
    "f64: add(x, neg(y)) = sub(x, y)",
    "f64: add(x, -0.0) = x",
    "f64: mul(x, 1) = div(x, 1)",
    "f64: div(x, -8) = mul(x, -0.125)",
    "f64: mul(x, 2) = add(x, x)",
    "f64: add(add(exp(x), y), 0) = add(exp(x), y)",
    "f64: add(add(x, 0), mul(y, y)) = add(x, mul(y, y))",
    "f64: pow(x, 0) = 1",
    "f64: pow(x, 2) = mul(x, x)",
    "f32: pow(x, -1) = div(1, x)",
    "f32: floor(round(x)) = round(x)",
    "f64: min(max(x, 0), 6) = clamp(0, x, 6)",
    "f64: clamp(y, clamp(y, x, z), z) = clamp(y, x, z)",
    "f64: lt(abs(x), 0) = False",
    "f64: rem(rem(x, y), y) = rem(x, y)",
    "f64: tanh(neg(x)) = neg(tanh(x))",
    "f32: abs(logistic(x)) = logistic(x)",
    "f32: f32(f64(x)) = x",
    "f32: f16(f64(x)) = f16(x)",
    "bf16: f4e2m1fn(f32(x)) = f4e2m1fn(x)",
    "f8e4m3fn: f8e4m3fn(f32(x)) = x",
    "f6e3m2fn: rem(rem(x, 5), 5) = rem(x, 5)",
    "f6e2m3fn: pow(x, 2) = mul(x, x)",
    "s16: s32(f32(x)) = s32(x)",
    "f32: reduce_precision(x, 8, 7) = f32(bf16(x))",
    "f32: as_s32(neg(neg(x))) = as_s32(x)",
    "c64: abs(neg(x)) = abs(x)",
    "c64: pow(x, 0) = 1",
    "s64: add(mul(x, z), mul(y, z)) = mul(add(x, y), z)",
    "s64: pow(x, 3) = mul(mul(x, x), x)",
    "s64: rem(rem(x, 12), 4) = rem(x, 4)",
    "s64: rem(rem(x, 7), 9) = rem(x, 7)",
    "s64: div(div(x, 3), 5) = div(x, 15)",
    "s32: add(mul(div(x, 7), 7), rem(x, 7)) = x",
    "s32: rem(rem(x, y), y) = rem(x, y)",
    "s64: div(max(x, 0), 8) = shift_right_logical(max(x, 0), 3)",
    "u32: div(x, 3) = shift_right_logical(mulhi(x, 0xAAAAAAAB), 1)",
    "s32: rem(both(x, 15), max(y, 16)) = both(x, 15)",
]
BY_DEFINITIONS = [
    "f16: mul(mul(x, 2), 4) = mul(x, 8)",
]
FALSE = [
    "f64: add(x, 0) = x",
    "f64: mul(x, 0) = 0",
    "f64: sub(x, x) = 0",
    "f64: div(x, 3) = mul(x, 1 / 3)",
    "f16: mul(mul(x, 0.5), 2) = x",
    "f16: div(x, 2.0**-16) = mul(x, inf)",
    "f32: add(add(x, y), z) = add(x, add(y, z))",
    "f32: fma(x, x, -1) = add(mul(x, x), -1)",
    "f32: max(x, y) = select(gt(x, y), x, y)",
    "f32: neg(sub(x, y)) = sub(y, x)",
    "f4e2m1fn: div(2, x) = div(x, 2)",
    "f32: f32(bf16(x)) = x",
    "f64: f16(f32(x)) = f16(x)",
    "s32: bf16(f32(x)) = bf16(x)",
    "f32: total_lt(abs(x), 0) = total_lt(select(lt(x, 0), neg(x), select(eq(x, 0), 0, x)), 0)",
    "s64: rem(rem(x, 12), 5) = rem(x, 5)",
    "s64: div(x, 8) = shift_right_arithmetic(x, 3)",
    "s32: div(mul(x, 3), 3) = x",
    "s32: div(x, x) = 1",
    # What XLA's simplifier does, or has done.
    "f32: sqrt(mul(x, x)) = abs(x)",
    "f32: mul(exp(x), exp(y)) = exp(add(x, y))",
    "f32: log(pow(x, y)) = mul(log(abs(x)), y)",
    "f32: atan2(x, x) = mul(sign(x), 0.785398163)",
    "f32: log(exp(x)) = x",
    "f32: pow(x, 0.5) = sqrt(x)",
    "f32: div(1, sqrt(x)) = rsqrt(x)",
    "c64: pow(x, y) = exp(mul(y, log(x)))",
]


@pytest.mark.parametrize("question", BY_LEMMAS)
def test_an_identity_is_proved_without_ieee_arithmetic(question):
    assert ask(question, exact=False)[0].status == z3.unsat


@pytest.mark.parametrize("question", BY_DEFINITIONS)
def test_an_identity_is_proved_with_ieee_arithmetic(question):
    assert ask(question)[0].status == z3.unsat


@pytest.mark.parametrize("question", FALSE)
def test_a_near_miss_gets_a_real_counterexample(question):
    answer, variables = ask(question)
    assert answer.status == z3.sat and answer.is_real
    assert differs_on_the_interpreter(question, [scalars.value_in(answer.model, x) for x in variables])


def test_what_the_lemmas_do_not_decide_is_neither_proved_nor_real():
    answer, _ = ask("f32: gt(tanh(abs(x)), mul(abs(x), 2)) = False", exact=False)
    assert answer.status == z3.sat and not answer.is_real
    assert "tanh" in answer.reason


def test_elements_at_integer_indices():
    i, j = z3.Ints("i j")
    x, y = (scalars.unknown("array", F32, index) for index in (i, j))
    detour = apply(ops.Convert(), F32, [apply(ops.Convert(), F64, [x])])
    assert solve(j == (3 * i + 1) / 3, z3.Not(scalars.same(detour, y)), timeout=300).status == z3.unsat
    answer = solve(j == (3 * i + 3) / 3, z3.Not(scalars.same(detour, y)), timeout=300)
    assert answer.is_real and scalars.value_in(answer.model, x).tobytes() != scalars.value_in(answer.model, y).tobytes()


def test_an_integer_element_as_an_index():
    i, s64 = z3.Int("i"), ELEMENT_TYPES["s64"]
    third = scalars.to_index(apply(ops.Divide(), s64, [scalars.from_index(s64, i), scalars.constant(s64, 3)]))
    assert solve(i >= 0, i < 10**12, third != i / 3, timeout=300).status == z3.unsat
    assert solve(i > -10, i < 10**12, third != i / 3, timeout=300).model[i].as_long() < 0


def test_a_value_that_a_random_program_takes_is_never_ruled_out(seeds=range(12), exact=False):
    for seed in seeds:
        rng = np.random.default_rng(seed)
        type = ELEMENT_TYPES[rng.choice(["s8", "u16", "s32", "f16", "bf16", "f32", "f6e2m3fn"])]
        values = [(scalars.unknown(name, type), random_patterns(rng, type, 1)) for name in "xy"]
        while len(values) < 6:
            instr = random_instruction(rng, rng.choice([*ELEMENTWISE, *[ops.Divide, ops.Multiply] * 4]), type)
            if instr and all(x.array.type is type for x in (instr, *instr.operands)):
                terms, points = zip(*(values[rng.integers(len(values))] for _ in instr.operands), strict=True)
                values.append((apply(instr.op, type, terms), scalars.patterns_of(interpret(instr, points))))
        claims = [scalars.same(x, scalars.constant(type, scalars.array_of(type, point)[0])) for x, point in values[2:]]
        status = solve(*claims, timeout=10, exact=exact).status
        assert status != z3.unsat, seed


def test_running_out_of_time_is_unknown():
    answer, _ = ask("f64: mul(mul(x, 2), 4) = mul(x, 8)", timeout=0)
    assert (answer.status, answer.reason) == (z3.unknown, "timeout")
