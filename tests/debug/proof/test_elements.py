"""On random instructions and concrete values, a symbolic element is what the interpreter gives.

`python -m tests.debug.proof.test_elements FIRST LAST` tries more element types, for each seed.
"""

import random
import sys

import numpy as np
import pytest
import z3

from hlo_tools.analysis.affine import fixed
from hlo_tools.debug.proof import scalars
from hlo_tools.debug.proof.elements import Elements, converted
from hlo_tools.debug.proof.folds import fold_at
from hlo_tools.debug.proof.solver import solve
from hlo_tools.debug.proof.time_limit import TimeLimit
from hlo_tools.debug.proof.translation import Translator
from hlo_tools.debug.proof.value_graph import ValueGraph
from hlo_tools.debug.proof.values import Variable
from hlo_tools.interpreter.evaluator import evaluate_module
from hlo_tools.ir.types import BF16, C64, F16, F32, F64, PRED, S4, S8, S32, U8, U64
from tests.generators.instructions import random_instruction

OPCODES = """
    bitcast bitcast-convert broadcast call clamp concatenate conditional constant convolution copy dot dynamic-slice
    dynamic-update-slice fusion gather get-tuple-element iota map pad reduce reduce-window reshape reverse scatter
    select slice transpose
""".split()  # noqa: SIM905
MAX_ITEMS = 32  # the interpreter regroups longer reductions


class Interpretation:
    """Facts that give each unknown element its true value, added until a model needs no more."""

    def __init__(self, module, arguments):
        self.graph, self.arguments = ValueGraph(TimeLimit(600), max_trips=64), arguments
        self.function = Translator(self.graph).function(module.entry)
        self.elements, self.spelled_out, self.pinned = Elements(self.graph, set(self.function.values)), set(), set()

    def element(self, value, index):
        """Through a point that the solver is told, so that no index folds. None if it is not modelled."""
        point = self.elements.any_point(value.array.dims)
        self.elements.facts += [self.elements.index(i) == n for i, n in zip(point, index, strict=True)]
        found = self.elements.at(value, point)
        while waiting := [x for x in self.elements.unknowns if x not in self.spelled_out]:
            self.spelled_out.update(waiting)
            if not all(self.spell_out(*element) for element in waiting):
                return None
        return found

    def spell_out(self, value, point):
        if self.array(value) is not None:
            return True
        fold = fold_at(self.elements, value.producer, point)
        if fold is None or fold.count > MAX_ITEMS:
            return False
        total = converted(fold.unrolled()[self.graph.parts(value.producer).index(value)], value.array.type)
        self.elements.facts.append(scalars.same(self.elements.at(value, point), total))
        return True

    def array(self, value):
        if type(value.op) is Variable:
            return self.arguments[value.op.position]
        return self.graph.constants.of(value)

    def pin_what_is_read(self, timeout):
        """Whether the solver kept up."""
        while True:
            if (answer := solve(*self.elements.facts, timeout=timeout)).status == z3.unknown:
                return False
            assert answer.status == z3.sat
            count = len(self.pinned)
            for value, point in list(self.elements.unknowns):
                index = tuple(answer.model.eval(self.elements.index(i), model_completion=True).as_long() for i in point)
                self.pin(value, index)
            if count == len(self.pinned):
                return True

    def pin(self, value, index):
        is_inside = all(0 <= i < size for i, size in zip(index, value.array.dims, strict=True))
        if is_inside and (value, index) not in self.pinned and (array := self.array(value)) is not None:
            self.pinned.add((value, index))
            element = self.elements.unknown(value, tuple(map(fixed, index)))
            self.elements.facts.append(scalars.identical(element, scalars.constant(element.type, array[*index, ...])))


def agreements(opcode, type, seed, timeout=600):
    """How many elements were compared."""
    if (found := random_instruction(opcode, type, seed)) is None:
        return 0
    rng, count = random.Random(seed), 0
    for number, expected in enumerate(evaluate_module(*found)):
        if not expected.size:
            continue
        meaning, index = Interpretation(*found), tuple(map(rng.randrange, expected.shape))
        element = meaning.element(meaning.function.results[number], index)
        if element is not None and meaning.pin_what_is_read(timeout):
            is_right = scalars.same(element, scalars.constant(element.type, np.asarray(expected[index])))
            answer = solve(*meaning.elements.facts, z3.Not(is_right), timeout=timeout)
            assert answer.status != z3.sat, f"{opcode} {type} {seed}: {index} of\n{found[0].to_text()}"
            count += answer.status == z3.unsat
    return count


@pytest.mark.parametrize("opcode", OPCODES)
def test_an_element_agrees_with_the_interpreter(opcode):
    assert sum(agreements(opcode, type, seed) for type in (S32, F32) for seed in range(2))


if __name__ == "__main__":
    types, seeds = (PRED, S4, S8, U8, S32, U64, F16, BF16, F32, F64, C64), range(int(sys.argv[1]), int(sys.argv[2]))
    print(sum(agreements(name, type, n, 3) for n in seeds for name in OPCODES for type in types), "elements agree")
