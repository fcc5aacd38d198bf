"""The translation of bit-vectors to integers keeps each term's value."""

import operator
import random

import z3

from hlo_tools.debug.proof.int_blasting import IntBlasting
from hlo_tools.debug.proof.tactics import subterms

WIDTH = 6
OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.truediv, z3.UDiv, z3.URem, z3.SRem),
    lambda x, y: ~x,
    lambda x, y: x >> 2,
    lambda x, y: z3.If(x < y, x, y),
    lambda x, y: z3.If(z3.ULT(x, y), y, x),
    lambda x, y: z3.Concat(z3.Extract(4, 1, x), z3.Extract(1, 0, y)),
    lambda x, y: z3.Extract(8, 3, z3.SignExt(WIDTH, x) * z3.ZeroExt(WIDTH, y)),
    lambda x, y: z3.Int2BV(z3.BV2Int(x, True) * 3 - z3.BV2Int(y), WIDTH),
]


def random_term(rng, leaves, depth):
    if not depth or rng.random() < 0.15:
        return rng.choice([*leaves, z3.BitVecVal(rng.randint(-9, 9), WIDTH)])
    return rng.choice(OPERATIONS)(random_term(rng, leaves, depth - 1), random_term(rng, leaves, depth - 1))


def translation(formula):
    formula = z3.simplify(formula)
    return z3.And(IntBlasting(formula, list(subterms(formula, {}))).formulas)


def test_random_terms_keep_their_values(seeds=40):
    numbers, result = z3.Ints("i j"), z3.Int("result")
    leaves = [z3.Int2BV(number, WIDTH) for number in numbers]
    decided = 0
    for seed in range(seeds):
        rng = random.Random(seed)
        term = z3.BV2Int(random_term(rng, leaves, 3))
        translated = translation(term == result)
        for _ in range(6):
            point = [(x, z3.IntVal(rng.choice([0, -1, -32, rng.randint(-32, 31)]))) for x in numbers]
            value = z3.simplify(z3.substitute(term, *point))
            for claimed, expected in ((value, True), (value + 1, False)):
                outcome = z3.simplify(z3.substitute(translated, *point, (result, claimed))).sexpr()
                assert outcome == str(expected).lower() or "int#" in outcome, (seed, point)
                decided += "int#" not in outcome
    assert decided > 10 * seeds


def test_what_it_cannot_express_is_an_unknown_function():
    x, y, z = z3.BitVecs("x y z", 8)
    for formula, status in ((x ^ y == 3, z3.sat), (z3.And(y == z, x << y != x << z), z3.unsat)):
        solver = z3.SimpleSolver()
        solver.add(translation(formula))
        assert solver.check() == status
