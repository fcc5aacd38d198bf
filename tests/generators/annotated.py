"""Seeded random programs for passes: dense in what rules look for, and with all that a pass must take care of.

They have any layout on any instruction, bitcasts that observe it, calls, fusions, shardings and control edges.
"""

import math
import random

import numpy as np

import hlo_tools
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction, FusionKind
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation, post_order, predecessors
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Layout, TupleShape
from hlo_tools.ir.types import PRED, S32
from hlo_tools.sharding.forms import Maximal
from hlo_tools.sharding.sharding import REPLICATED, Sharding
from tests.generators.programs import INDEX_TYPES, TYPES, Generator

MOST_ELEMENTS = 600
SHARDINGS = [REPLICATED, Sharding(Maximal(0))]


class Patterns(Generator):
    def __init__(self, rng, b, values, type, *, depth=0):
        super().__init__(rng, b, values, type, in_loop=depth > 0)
        self.depth = depth

    def grow(self, steps):
        """A maker often runs twice in a row, since many rules merge two of a kind."""
        maker = self.rng.choice(self.makers)
        for _ in range(steps):
            x = self.values[-1] if self.rng.random() < 0.75 else self.rng.choice(self.values)
            maker = maker if self.rng.random() < 0.2 else self.rng.choice(self.makers)
            y = maker(x)
            if y is not None and y.array.size <= MOST_ELEMENTS and (y.array.size or self.rng.random() < 0.2):
                self.values.append(y)

    def size(self):
        return self.rng.choice([1, 1, 2, 2, 3, 4, 5])

    def fresh(self, dims, type=None):
        shape, kind = ArrayShape(type or self.type, dims), self.rng.random()
        if kind < 0.2:
            specials = [-0.0, 0.5, -1, math.inf, -math.inf, math.nan] if shape.type.is_float else shape.type.limits
            return self.b.full(shape, self.rng.choice([0, 0, 1, 1, 2, *specials]))
        if kind < 0.3 and shape.size < 100:
            return self.b.constant(shape.type, np.reshape(self.rng.choices(range(5), k=shape.size), dims))
        if kind < 0.35 and shape.rank:
            return self.b.iota(shape, self.rng.randrange(shape.rank))
        return super().fresh(dims, type)

    def make_repeat(self, x):
        """The same instruction again, or the same operand twice."""
        again = x if x.op.opcode == "parameter" else self.b.computation.add(x.copy(x.operands))
        return self.b.emit(self.rng.choice([ops.Subtract, ops.Add, ops.Maximum, ops.Divide])(), x, again)

    def make_bitcast(self, x):
        dims = self.rng.choice([self.make_reshape, self.make_transpose])(x).array.dims
        return self.b.emit(ops.Bitcast(), x, shape=ArrayShape(self.type, dims))

    def make_tuple(self, x):
        inner = self.b.tuple_of([self.rng.choice(self.values), x])
        if self.rng.random() < 0.3:
            inner = self.b.emit(self.rng.choice([ops.Copy, ops.OptBarrier])(), inner)
        return self.b.element(self.b.element(self.b.tuple_of([inner, x]), 0), 1)

    def make_map(self, x):
        op = ops.Map(dimensions=tuple(range(x.array.rank)), to_apply=scalar_computation(ops.Subtract(), self.type))
        return self.b.emit(op, x, self.fresh(x.array.dims))

    def make_call(self, x):
        """A call that may share its callee with another, or a fusion. Either may give a tuple."""
        if self.depth < 2:
            operands, b = [x, self.rng.choice(self.values)], Builder(Computation("callee"))
            fused = self.rng.random() < 0.4
            results = self.nested(b, [b.parameter(y.shape) for y in operands], flat=fused)
            callee = b.finish(self.rng.choice([results[0], b.tuple_of(results)]))
            op = ops.Fusion(FusionKind.LOOP, callee) if fused else ops.Call(callee)
            for _ in range(1 if fused else self.rng.randint(1, 2)):
                y = self.b.emit(op, *operands)
                operands[0] = self.b.element(y, 0) if isinstance(y.shape, TupleShape) else y
            return operands[0]

    def make_branch(self, x):
        if self.depth < 2 and self.rng.random() < 0.5:
            return super().make_branch(x)
        if self.depth < 2:
            state, branches = self.b.tuple_of([x, self.rng.choice(self.values)]), []
            for b in (Builder(Computation("branch")) for _ in range(2)):
                parameter = b.parameter(state.shape)
                branches.append(b.finish(b.tuple_of(self.nested(b, [b.element(parameter, n) for n in range(2)]))))
            choice = self.b.convert(self.fresh(()), PRED)
            op = ops.Conditional(branch_computations=tuple(branches))
            return self.b.element(self.b.emit(op, choice, state, state), 0)

    def make_loop(self, x):
        """The counter has any start, step and type. The state may be constant, unchanged, swapped or unused."""
        if self.depth == 2:
            return None
        type, start, step = self.rng.choice(INDEX_TYPES), self.rng.randint(0, 2), self.rng.randint(1, 2)
        arrays = [x, *(self.rng.choice([x, self.fresh(x.array.dims)]) for _ in range(self.rng.randint(0, 3)))]
        state = self.b.tuple_of([self.b.constant(type, start), *arrays])
        test, body = Builder(Computation("test")), Builder(Computation("body"))
        count, bound = test.element(test.parameter(state.shape), 0), test.constant(type, self.rng.randint(0, 4))
        test.finish(test.compare(self.rng.choice([Direction.LT, Direction.LE]), count, bound))
        carried = body.parameter(state.shape)
        count, *parts = (body.element(carried, n) for n in range(len(arrays) + 1))
        computed = self.nested(body, [body.convert(count, self.type), *parts])[1:]
        results = [self.rng.choice([new, new, old, parts[0]]) for old, new in zip(parts, computed, strict=True)]
        body.finish(body.tuple_of([body.emit(ops.Add(), count, body.constant(type, step)), *results]))
        loop = self.b.emit(ops.While(condition=test.computation, body=body.computation), state)
        self.values.append(self.b.convert(self.b.convert(self.b.element(loop, 0), S32), self.type))
        return self.b.element(loop, self.rng.randint(1, len(arrays)))

    def nested(self, b, values, flat=False):
        inner = Patterns(self.rng, b, list(values), self.type, depth=2 if flat else self.depth + 1)
        inner.grow(self.rng.randint(0, 4))
        return [inner.fitted(self.rng.choice([x, *inner.values[-2:]]), x.array.dims) for x in values]

    def fitted(self, x, dims):
        return x if x.array.dims == tuple(dims) else super().fitted(x, dims)


def lay_out(rng, instr):
    """Any layout for a computed array. A tuple has those of its parts."""
    computation = instr.parent
    if isinstance(instr.op, ops.Tuple):
        computation.update(instr, shape=TupleShape(tuple(x.shape for x in instr.operands)))
    elif isinstance(instr.shape, ArrayShape) and not isinstance(instr.op, ops.Constant) and rng.random() < 0.4:
        order = tuple(rng.sample(range(instr.array.rank), instr.array.rank))
        computation.update(instr, shape=ArrayShape(instr.array.type, instr.array.dims, Layout(order, "")))


def annotate(rng, module):
    """Each kind of annotation is on some modules only, since it holds rules back."""
    has_layouts, has_shardings, has_edges = (rng.random() < chance for chance in (0.6, 0.3, 0.3))
    fused = {x.op.calls for x in module.instructions() if isinstance(x.op, ops.Fusion)}
    for computation in module.computations():
        computation.remove_dead(*computation)
        order = computation.post_order()
        for instr in order:
            instr.metadata = f'op_name="{instr.name}"'
            if has_layouts:
                lay_out(rng, instr)
            if has_shardings and isinstance(instr.shape, ArrayShape) and rng.random() < 0.3:
                instr.sharding = rng.choice(SHARDINGS)
        computed = [x for x in order if x.op.opcode != "parameter"]
        if has_edges and computation not in fused and len(computed) > 1:
            for _ in range(rng.randint(1, 3)):
                before = rng.choice(computed)
                earlier = set(post_order([before], predecessors))
                later = set(post_order([before], lambda x: (*x.users, *x.control_successors)))
                unordered = [x for x in computed if x not in earlier and x not in later]
                if choices := unordered or [x for x in computed if x not in earlier]:
                    computation.add_control_edge(before, rng.choice(choices))


def annotated_module(seed):
    rng, b = random.Random(seed), Builder(Computation("main"))
    generator = Patterns(rng, b, [], rng.choice(TYPES))
    values = generator.values
    values.append(b.parameter(ArrayShape(generator.type, generator.dims())))
    generator.grow(rng.choice([2, 4, 8, 12]))
    results = [values[-1], *rng.choices(values, k=rng.randint(0, 2))]
    module = Module(f"annotated_{seed}", b.finish(rng.choice([results[0], b.tuple_of(results)])))
    module.name_uniquely()
    annotate(rng, module)
    return hlo_tools.parse(module.to_text())
