"""Random nests of loops, branches and updates, on which any wrong sharing of memory changes a result."""

import itertools
import random

import numpy as np
import pytest

import hlo_tools

VECTOR = "s32[8]"


def tuple_shape(count):
    return f"({', '.join([VECTOR] * count)})"


class Writer:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.numbers = itertools.count()
        self.computations = []

    def emit(self, lines, shape, text):
        name = f"v{next(self.numbers)}"
        lines.append(f"  {name} = {shape} {text}")
        return name

    def finish(self, lines, header=""):
        name = f"c{next(self.numbers)}"
        lines[-1] = f"  ROOT{lines[-1]}"
        self.computations.append(f"{header}{name} {{\n" + "\n".join(lines) + "\n}")
        return name

    def pick(self, values, count):
        return [self.random.choice(values[-3:] if self.random.random() < 0.5 else values) for _ in range(count)]

    def unpack(self, lines, whole, count):
        return [self.emit(lines, VECTOR, f"get-tuple-element({whole}), index={i}") for i in range(count)]

    def grow(self, lines, values, depth):
        values = list(values)
        kinds = [self.arithmetic, self.arithmetic, self.update, self.update, self.reverse, self.constant]
        for _ in range(self.random.randrange(7)):
            values += self.random.choice(kinds + [self.loop, self.branch] * (depth < 3))(lines, values, depth + 1)
        return values

    def arithmetic(self, lines, values, depth):
        x, y = self.pick(values, 2)
        return [self.emit(lines, VECTOR, f"{self.random.choice(['add', 'subtract'])}({x}, {y})")]

    def reverse(self, lines, values, depth):
        return [self.emit(lines, VECTOR, f"reverse({self.pick(values, 1)[0]}), dimensions={{0}}")]

    def constant(self, lines, values, depth):
        return [self.emit(lines, VECTOR, f"constant({{{','.join(map(str, self.random.sample(range(99), 8)))}}})")]

    def update(self, lines, values, depth):
        x, y = self.pick(values, 2)
        part = self.emit(lines, "s32[3]", f"slice({y}), slice={{[2:5]}}")
        start = self.emit(lines, "s32[]", f"constant({self.random.randrange(6)})")
        return [self.emit(lines, VECTOR, f"dynamic-update-slice({x}, {part}, {start})")]

    def loop(self, lines, values, depth):
        count = self.random.randint(1, 4)
        shape = f"({tuple_shape(count)[1:-1]}, s32[])"
        test, body = [], []
        counter = self.emit(
            test, "s32[]", f"get-tuple-element({self.emit(test, shape, 'parameter(0)')}), index={count}"
        )
        limit = self.emit(test, "s32[]", f"constant({self.random.randrange(4)})")
        self.emit(test, "pred[]", f"compare({counter}, {limit}), direction=LT")
        state = self.emit(body, shape, "parameter(0)")
        before = self.unpack(body, state, count)
        inner = self.grow(body, before, depth)
        after = [self.random.choice([x, *self.pick(inner, 4)]) for x in before]
        counter = self.emit(body, "s32[]", f"get-tuple-element({state}), index={count}")
        counter = self.emit(body, "s32[]", f"add({counter}, {self.emit(body, 's32[]', 'constant(1)')})")
        self.emit(body, shape, f"tuple({', '.join(after)}, {counter})")
        zero = self.emit(lines, "s32[]", "constant(0)")
        first = self.emit(lines, shape, f"tuple({', '.join(self.pick(values, count))}, {zero})")
        last = self.emit(lines, shape, f"while({first}), condition={self.finish(test)}, body={self.finish(body)}")
        return self.unpack(lines, last, count)

    def branch(self, lines, values, depth):
        count, operands, branches = self.random.randint(1, 3), [], []
        for _ in range(self.random.randint(2, 3)):
            taken, body = self.random.randint(1, 3), []
            operands.append(self.emit(lines, tuple_shape(taken), f"tuple({', '.join(self.pick(values, taken))})"))
            inner = self.grow(
                body, self.unpack(body, self.emit(body, tuple_shape(taken), "parameter(0)"), taken), depth
            )
            self.emit(body, tuple_shape(count), f"tuple({', '.join(self.pick(inner, count))})")
            branches.append(self.finish(body))
        first = self.emit(lines, "s32[1]", f"slice({self.pick(values, 1)[0]}), slice={{[3:4]}}")
        selector = self.emit(lines, "s32[]", f"reshape({first})")
        selector = self.emit(lines, "s32[]", f"and({selector}, {self.emit(lines, 's32[]', 'constant(3)')})")
        text = f"conditional({selector}, {', '.join(operands)}), branch_computations={{{', '.join(branches)}}}"
        return self.unpack(lines, self.emit(lines, tuple_shape(count), text), count)

    def module(self):
        lines = []
        values = [self.emit(lines, VECTOR, f"parameter({i})") for i in range(3)]
        values = self.grow(lines, self.grow(lines, values, 0), 0)
        self.emit(lines, tuple_shape(3), f"tuple({', '.join(self.pick(values, 3))})")
        self.finish(lines, "ENTRY ")
        aliases = ", ".join(f"{{{i}}}: ({p}, {{}}, may-alias)" for i, p in enumerate(self.random.sample(range(3), 3)))
        return "\n".join([f"HloModule random, input_output_alias={{ {aliases} }}", *self.computations])


@pytest.mark.parametrize("seed", range(40))
def test_random_control_flow_agrees_with_the_interpreter(seed):
    module = hlo_tools.parse(Writer(seed).module())
    args = list(np.random.default_rng(seed).integers(-999, 999, (3, 8), np.int32))
    kept = [x.copy() for x in args]
    expected = hlo_tools.compile(module, "interpreter").run(args)
    executable = hlo_tools.compile(module, options={"xla_disable_hlo_passes": "simplification" * (seed % 2)})
    np.testing.assert_array_equal(executable.run(args), expected)
    np.testing.assert_array_equal(args, kept)
    np.testing.assert_array_equal(executable.run(kept, donate=True), expected)
