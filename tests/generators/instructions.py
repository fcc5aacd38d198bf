"""A seeded random instruction of any opcode, on any element type that the verifier accepts for it.

The table of makers below is keyed by op class. tools/list_operations.py asks it which types each opcode takes.
"""

import contextlib
import math
import random

import numpy as np

from hlo_tools.errors import HloError
from hlo_tools.ir import attributes, ops
from hlo_tools.ir.attributes import Direction, Distribution, FftType, Ordering, ShuffleMode
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.compression import SIDES, SPARSITY_FIELDS, scaling_text, sparsity_text
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.literal import Literal
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.shapes import TOKEN, ArrayShape, Layout, TupleShape
from hlo_tools.ir.types import ELEMENT_TYPES, F32, PRED, S32, U32, U64, Kind, integer_type
from hlo_tools.ir.verifier import verify
from tests.generators.callees import comparator, reducer
from tests.generators.element_types import TYPES
from tests.generators.programs import Generator

INTEGERS = [type for type in TYPES if type.is_integer]
MAKERS = {}


def random_values(rng, shape, *, small):
    """Any bit patterns; or small whole numbers, whose sums are exact. Some arrays also get NaN, infinities and -0."""
    type, dims = shape.type, shape.dims
    if type.is_complex:
        parts = random_values(rng, ArrayShape(type.real, (*dims, 2)), small=small)
        return parts.view(type.dtype).reshape(dims)
    if type is PRED:
        return np.asarray(rng.random(dims) < 0.5)
    if small or rng.random() < 0.4:
        values = (
            rng.integers(0 if type.kind is Kind.UNSIGNED else -2, 4, dims)
            if small
            else rng.integers(-40, 70, dims) / (4 if type.is_float else 1)
        )
        if type.is_float and not type.format.signed:
            values = 2.0 ** np.clip(values, -2, 2)
        values = np.asarray(values if type.is_float else np.asarray(values).astype(np.int64)).astype(type.dtype)
    else:
        values = np.asarray(rng.integers(0, 1 << type.bits, dims, f"u{type.itemsize}")).view(type.dtype)
    if type.is_float and rng.random() < 0.4:
        specials = rng.choice([math.nan, math.inf, -math.inf, -0.0, 0.0], dims)
        chosen = rng.random(dims) < min(0.3, 4 / max(shape.size, 1))
        values = np.where(chosen, np.asarray(specials).astype(type.dtype), values)
    return values


class OneInstruction(Generator):
    """Operands are parameters, or now and then constants. `small` says that their values must sum exactly."""

    def __init__(self, rng, type, form):
        super().__init__(rng, Builder(Computation("main")), [], type)
        self.numbers, self.arguments, self.small = np.random.default_rng(rng.getrandbits(32)), [], False
        self.form, self.run_time_sizes = form, {}

    def size(self):
        if self.form == "large" and self.flip():
            return self.rng.choice([64, 100, 129, 257, 1000])
        return self.rng.choice([0, 1, 1, 2, 2, 3, 3, 4, 5, 5, 7, 8, 9, 16, 17, 33, 70])

    def dims(self, least=0):
        while math.prod(dims := [self.size() for _ in range(least + self.rng.choice([0, 1, 1, 2, 2]))]) > (
            100_000 if self.form == "large" else 3000
        ):
            pass
        return dims

    def given(self, values):
        literal = Literal.from_array(values)
        if self.rng.random() < 0.12:
            return self.b.literal(literal)
        self.arguments.append(values)
        return self.b.parameter(literal.shape)

    def fresh(self, dims, type=None):
        shape = ArrayShape(type or self.type, dims)
        x = self.given(random_values(self.numbers, shape, small=self.small))
        for d, bound in enumerate(shape.dims if self.form == "dynamic" else ()):
            if bound not in self.run_time_sizes:  # dimensions of one size may go together, so they shrink together
                size = np.array(self.rng.randint(0, bound), np.int32)
                self.run_time_sizes[bound] = self.given(size) if bound > 3 and self.rng.random() < 0.7 else None
            if size := self.run_time_sizes[bound]:
                x = self.b.emit(ops.SetDimensionSize((d,)), x, size)
        return x

    def array(self, least_rank=0):
        return self.fresh(self.dims(least_rank))

    def counts(self, dims, limit, type=None):
        """Integers that are mostly in range."""
        values = self.numbers.integers(-1, limit + 2, dims)
        return self.given(np.asarray(values).astype((type or self.rng.choice(INTEGERS)).dtype))

    def starts(self, count):
        type = self.rng.choice(INTEGERS)
        return [self.fresh((), type) for _ in range(count)]

    def whole(self, x):
        return x

    unsigned_zero = whole

    def flip(self):
        return self.rng.random() < 0.5

    def one_of(self, choices):
        return self.rng.choice(list(choices))


def random_instruction(opcode, type, seed, form="small"):
    """A valid module around one such instruction, and its arguments. None if the verifier always objects.

    The form of the operands is "small", "large" (enough for several threads) or "dynamic" (with run-time sizes).
    """
    rng, cls = random.Random(f"{opcode} {type} {seed}"), OPCODES[opcode]
    make = next(MAKERS[base] for base in cls.__mro__ if base in MAKERS)
    for _ in range(40):
        g = OneInstruction(rng, type, form)
        with contextlib.suppress(HloError), np.errstate(all="ignore"):
            if (root := make(g, cls)) is not None:
                verify(module := Module(opcode.replace("-", "_"), g.b.finish(root)))
                return module, g.arguments
    return None


def makes(*classes, small=False):
    def register(maker):
        def make(g, cls):
            g.small = small
            return maker(g, cls)

        MAKERS.update(dict.fromkeys(classes, make))
        return maker

    return register


for _cls, _method in {
    ops.Broadcast: Generator.make_broadcast,
    ops.Concatenate: Generator.make_concatenate,
    ops.Copy: Generator.make_relayout,
    ops.DynamicSlice: Generator.make_dynamic_slice,
    ops.Gather: Generator.make_gather,
    ops.Pad: Generator.make_pad,
    ops.Reshape: Generator.make_reshape,
    ops.Reverse: Generator.make_reverse,
    ops.Slice: Generator.make_slice,
    ops.Transpose: Generator.make_transpose,
}.items():
    makes(_cls)(lambda g, cls, method=_method: method(g, g.array()))

makes(ops.Unary, ops.OptBarrier)(lambda g, cls: g.b.emit(cls(), g.array()))
makes(ops.Binary)(lambda g, cls: g.b.emit(cls(), x := g.array(), g.fresh(x.array.dims)))
makes(ops.Parameter, ops.Constant)(lambda g, cls: g.array())
makes(ops.ReplicaId, ops.PartitionId)(lambda g, cls: g.b.emit(cls()))
makes(ops.Iota)(lambda g, cls: g.b.iota(ArrayShape(g.type, dims := g.dims(1)), g.rng.randrange(len(dims))))
makes(ops.Convert)(lambda g, cls: g.b.convert(g.array(), g.one_of(TYPES)))
makes(ops.ReducePrecision)(lambda g, cls: g.b.emit(cls(g.rng.randint(1, 9), g.rng.randint(0, 11)), g.array()))
makes(ops.Tuple, ops.GetTupleElement)(lambda g, cls: g.b.element(g.b.tuple_of([g.array(), g.array()]), int(g.flip())))
makes(ops.AfterAll, ops.AddDependency)(lambda g, cls: g.b.emit(ops.AddDependency(), g.array(), token(g)))
makes(ops.Domain)(lambda g, cls: g.b.emit(cls('{kind="sharding", entry={replicated}, exit={replicated}}'), g.array()))
makes(ops.CustomCall)(lambda g, cls: g.b.emit(cls("Sharding"), x := g.array(), shape=x.shape))


def token(g):
    return g.b.emit(ops.AfterAll())


@makes(ops.Power, ops.Atan2)
def angles(g, cls):
    """The angle of a complex result is lost to rounding if an exponent, or the ratio of two parts, is huge."""
    g.small = g.type.is_complex and cls is ops.Atan2
    x, g.small = g.array(), g.type.is_complex
    return g.b.emit(cls(), x, g.fresh(x.array.dims))


@makes(ops.Compare)
def compare(g, cls):
    x, ordering = g.array(), g.one_of([None, Ordering.TOTALORDER, Ordering.WEAKORDER]) if g.type.is_float else None
    return g.b.emit(cls(g.one_of(Direction), ordering), x, g.fresh(x.array.dims))


@makes(ops.Clamp, ops.Select)
def ternary(g, cls):
    dims = g.dims()
    if cls is ops.Select:
        return g.b.emit(cls(), g.fresh(g.one_of([dims, ()]), PRED), g.fresh(dims), g.fresh(dims))
    return g.b.emit(cls(), g.fresh(g.one_of([dims, ()])), g.fresh(dims), g.fresh(g.one_of([dims, ()])))


@makes(ops.Fma)
def fma(g, cls):
    dims = g.dims()
    return g.b.emit(cls(), g.fresh(dims), g.fresh(dims), g.fresh(dims))


@makes(ops.Shuffle)
def shuffle(g, cls):
    x = g.array(1)
    dimensions = tuple(g.subset(x.array.rank)) or (0,)
    return g.b.emit(cls(dimensions, ShuffleMode.ROTATE, tuple(g.rng.randint(-9, 9) for _ in dimensions)), x)


@makes(ops.DotGeneral, small=True)
def compressed_dot(g, cls):
    """Each operand has its contracting dimension at random, and at least one is sparse or scaled."""
    free, depth, contracting = (g.size(), g.size()), g.one_of([8, 16, 24]), (g.one_of([0, 1]), g.one_of([0, 1]))
    forms = g.one_of(["sparse", "scaled", "sparse scaled"]), g.one_of(["", "scaled", "sparse scaled"])
    stored, extra, scaling, sparsity = [], [], {}, {}
    for side, form, size, d in zip(SIDES, g.rng.sample(forms, 2), free, contracting, strict=True):
        order = slice(None, None, 1 if d else -1)
        length = depth // 2 if "sparse" in form else depth
        stored.append(g.fresh([size, length][order]))
        if "sparse" in form:
            sparsity[side] = dict(zip(SPARSITY_FIELDS, (1, 2, d, g.one_of([1, 2]), 2 + len(extra)), strict=True))
            extra.append(g.counts([size, length][order], 1))
        if "scaled" in form:
            count, fields = g.one_of(
                [
                    (length // 4, {}),
                    (length // 2, {"strides": [0, 2][order], "steps": [0, 1][order]}),
                    (length // 3 + 2, {"block_sizes": [1, 3][order]}),
                ]
            )
            scaling[side] = fields
            for name in ["scale_idx", "zero_idx"][: g.one_of([1, 2])]:
                fields[name] = 2 + len(extra)
                extra.append(g.fresh([size, count][order], g.one_of([g.type, F32])))
    op = cls(
        lhs_contracting_dims=contracting[:1],
        rhs_contracting_dims=contracting[1:],
        block_scaling_config=scaling_text(scaling),
        sparsity_config=sparsity_text(sparsity),
    )
    return g.b.emit(op, *stored, *extra, shape=ArrayShape(g.one_of([g.type, F32]), free))


@makes(ops.StochasticConvert)
def stochastic_convert(g, cls):
    x, bits = g.array(), ELEMENT_TYPES.get(f"u{g.type.bits}", U32)
    return g.b.emit(cls(), x, g.fresh(x.array.dims, bits), shape=x.array.with_type(g.one_of(INTEGERS)))


@makes(ops.BitcastConvert)
def bitcast_convert(g, cls):
    source, target, dims = g.type, g.one_of([g.type, *TYPES]), g.dims()
    pieces = [max(source.bits, target.bits) // min(source.bits, target.bits)]
    x = g.fresh(dims + pieces * (source.bits < target.bits))
    return g.b.emit(cls(), x, shape=ArrayShape(target, dims + pieces * (source.bits > target.bits)))


@makes(ops.Bitcast)
def bitcast(g, cls):
    def laid_out(type, dims):
        packing = f"E({type.bits})" if type.bits in (1, 2, 4) and g.flip() else ""
        return ArrayShape(type, dims, Layout(g.shuffled(len(dims)), packing))

    x = g.array()
    x = g.b.emit(ops.Copy(), x, shape=laid_out(g.type, x.array.dims))
    result = laid_out(g.one_of([g.type, g.one_of(TYPES)]), g.rng.sample(x.array.dims, x.array.rank))
    if result.stored_bits != x.array.stored_bits:
        count = (x.array.size * x.array.stored_bits + 7) // 8 * 8 // result.stored_bits
        result = ArrayShape(result.type, [count], Layout((0,), result.layout.details if result.layout else ""))
    return g.b.emit(cls(), x, shape=result)


@makes(ops.DynamicUpdateSlice)
def update(g, cls):
    x = g.array()
    return g.b.emit(cls(), x, g.fresh(g.part_of(x.array.dims)), *g.starts(x.array.rank))


@makes(ops.Dot, ops.Convolution, small=True)
def contraction(g, cls):
    """The result has the operands' type, or now and then a wider one."""
    product = g.make_dot(g.array()) if cls is ops.Dot else g.make_convolution(g.array(2))
    wider = [type for type in TYPES if type.kind is g.type.kind and type.bits > g.type.bits]
    if product is None or not wider or g.flip():
        return product
    return g.b.emit(product.op, *product.operands, shape=product.array.with_type(g.one_of(wider)))


@makes(ops.RaggedDot, small=True)
def ragged_dot(g, cls):
    batch, rows, terms, columns, groups = (min(g.size(), 9) for _ in range(5))
    ragged = g.rng.randrange(3)
    op = cls(lhs_batch_dims=(0,), lhs_contracting_dims=(2,), rhs_batch_dims=(0,), rhs_contracting_dims=(1,))
    op = op.replace(lhs_ragged_dims=(ragged,), rhs_group_dims=(3,) * (ragged == 1))
    rhs = g.fresh([batch, terms, columns, groups][: 3 + (ragged == 1)])
    return g.b.emit(op, g.fresh([batch, rows, terms]), rhs, g.counts([batch] * g.flip() + [groups], 3))


@makes(ops.ScaledDot, small=True)
def scaled_dot(g, cls):
    rows, columns, blocks, block, type = g.size(), g.size(), g.rng.randint(1, 3), g.one_of([1, 4]), g.one_of(TYPES)
    operands = [g.fresh([size, blocks * block]) for size in (rows, columns)]
    scales = [g.fresh(g.one_of([(), (size, blocks)]), type if type.is_float else F32) for size in (rows, columns)]
    op = cls(lhs_contracting_dims=(1,), rhs_contracting_dims=(1,))
    return g.b.emit(op, *operands, *scales, shape=ArrayShape(g.one_of([g.type, F32]), (rows, columns)))


def folded_arrays(g, dims):
    """One array, or two of different types, and a reducer for them."""
    types = [g.type, g.one_of(TYPES)][: g.one_of([1, 1, 2])]
    return [g.fresh(dims, type) for type in types], reducer(g, types)


@makes(ops.Reduce, ops.ReduceWindow, small=True)
def reduction(g, cls):
    arrays, function = folded_arrays(g, dims := g.dims())
    op = cls(tuple(g.subset(len(dims))), function) if cls is ops.Reduce else cls(window=(), to_apply=function)
    if cls is ops.ReduceWindow:
        op = op.replace(window=g.windows(dims))
    return g.b.emit(op, *arrays, *(g.fresh((), x.array.type) for x in arrays))


@makes(ops.Scatter, small=True)
def scatter(g, cls):
    if plain := g.make_scatter(g.array()):
        x, indices, updates = plain.operands
        arrays, function = folded_arrays(g, x.array.dims)
        updates = [g.fresh(updates.array.dims, x.array.type) for x in arrays]
        g.b.computation.remove(plain)
        return g.b.emit(plain.op.replace(to_apply=function), *arrays, indices, *updates)


@makes(ops.SelectAndScatter, small=True)
def select_and_scatter(g, cls):
    x, initial, combine = g.array(), g.fresh(()), reducer(g, [g.type])
    window = g.windows(x.array.dims)
    places = ops.ReduceWindow(window=window, to_apply=combine).infer(x.shape, initial.shape)
    op = cls(window=window, select=comparator(g, [g.type], g.one_of(Direction)), scatter=combine)
    return g.b.emit(op, x, g.fresh(places.dims), initial)


@makes(ops.Map, small=True)
def map_elements(g, cls):
    x = g.array()
    function = g.one_of([reducer(g, [g.type]), comparator(g, [g.type], Direction.LT)])
    return g.b.emit(cls(to_apply=function), x, g.fresh(x.array.dims))


@makes(ops.Sort)
def sort(g, cls):
    dims, types = g.dims(1), [g.type, g.one_of(TYPES), g.one_of(TYPES)][: g.rng.randint(1, 3)]
    before = comparator(g, types, g.one_of([Direction.LT, Direction.GT]))
    op = cls(dimensions=(g.rng.randrange(len(dims)),), is_stable=True, to_apply=before)
    return g.b.emit(op, *(g.fresh(dims, type) for type in types))


@makes(ops.TopK)
def top_k(g, cls):
    x = g.array(1)
    return g.b.emit(cls(g.rng.randint(0, x.array.dims[-1]), g.flip()), x)


def swapping(x, y):
    b = Builder(Computation("swap"))
    return b.finish(b.tuple_of([b.parameter(x), b.parameter(y)][::-1]))


def reversing(shape):
    b = Builder(Computation("reverse"))
    return b.finish(b.emit(ops.Reverse(tuple(range(shape.rank))), b.parameter(shape)))


@makes(ops.Scan)
def scan(g, cls):
    x = g.array(1)
    along = g.rng.randrange(x.array.rank)
    carry = g.fresh(size for d, size in enumerate(x.array.dims) if d != along)
    body = swapping(carry.shape, carry.shape)
    return g.b.emit(cls(dimensions=(along,), num_carries=1, is_reverse=g.flip(), to_apply=body), x, carry)


@makes(ops.Call, ops.Fusion)
def call(g, cls):
    x = g.array()
    return g.b.emit(
        cls(reversing(x.shape)) if cls is ops.Call else cls(attributes.FusionKind.LOOP, reversing(x.shape)), x
    )


@makes(ops.Conditional)
def conditional(g, cls):
    x, selector = g.array(), g.fresh((), g.one_of([PRED, S32]))
    return g.b.emit(cls((reversing(x.shape), reversing(x.shape))), selector, x, g.fresh(x.array.dims))


@makes(ops.While)
def loop(g, cls):
    state = g.b.tuple_of([g.counts((), 3, S32), x := g.array(), g.fresh(x.array.dims)])
    test, body = Builder(Computation("test")), Builder(Computation("body"))
    test.finish(test.compare(Direction.GT, test.element(test.parameter(state.shape), 0), test.constant(S32, 0)))
    carried = body.parameter(state.shape)
    count = body.emit(ops.Add(), body.element(carried, 0), body.constant(S32, -1))
    turned = body.emit(ops.Call(reversing(x.shape)), body.element(carried, 2))
    body.finish(body.tuple_of([count, turned, body.element(carried, 1)]))
    return g.b.emit(cls(test.computation, body.computation), state)


@makes(ops.GetDimensionSize, ops.SetDimensionSize, ops.DynamicReshape)
def sizes(g, cls):
    x = g.array(1)
    along = g.rng.randrange(x.array.rank)
    if cls is ops.DynamicReshape:
        size = g.given(np.array(g.rng.randint(0, x.array.dims[along]), np.int32))
        x = g.b.emit(ops.SetDimensionSize((along,)), x, size)
        count = g.b.emit(ops.Multiply(), size, g.b.constant(S32, x.array.size // max(x.array.dims[along], 1)))
        return g.b.emit(
            cls(), x, count, shape=ops.SetDimensionSize((0,)).infer(x.array.with_dims([x.array.size]), size.shape)
        )
    x = g.b.emit(ops.SetDimensionSize((along,)), x, g.counts((), x.array.dims[along], S32))
    return g.b.emit(cls((along,)), x) if cls is ops.GetDimensionSize else x


@makes(ops.BatchNorm, small=True)
def batch_norm(g, cls):
    x = g.array(1)
    feature = g.rng.randrange(x.array.rank)
    vectors = [g.fresh([x.array.dims[feature]]) for _ in range(2 if cls is ops.BatchNormTraining else 4)]
    if cls is ops.BatchNormGrad:
        vectors[-1] = g.fresh(x.array.dims)
    return g.b.emit(cls(g.one_of([0.25, 0.001]), feature), x, *vectors)


@makes(ops.Fft, small=True)
def fft(g, cls):
    kind, dims = g.one_of(FftType), g.dims(1)
    lengths = dims[-g.rng.randint(1, len(dims)) :]
    if kind is FftType.IRFFT and dims[-1]:
        dims[-1] = dims[-1] // 2 + 1
    return g.b.emit(cls(kind, tuple(lengths)), g.fresh(dims))


@makes(ops.Cholesky, ops.TriangularSolve, small=True)
def solve(g, cls):
    batch, size, other, left = g.dims()[:1], min(g.size(), 5), min(g.size(), 5), g.flip()
    a = g.fresh([*batch, size, size])
    if cls is ops.Cholesky:
        return g.b.emit(cls(g.flip()), a)
    op = cls(left, g.flip(), g.flip(), g.one_of(attributes.Transposition))
    return g.b.emit(op, a, g.fresh([*batch, *((size, other) if left else (other, size))]))


@makes(ops.Rng, ops.RngGetAndUpdateState, small=True)
def draws(g, cls):
    def draw():
        if cls is ops.RngGetAndUpdateState:
            return g.b.emit(cls(g.rng.getrandbits(63)))
        return g.b.emit(cls(g.one_of(Distribution)), g.fresh(()), g.fresh(()), shape=ArrayShape(g.type, g.dims()))

    return g.b.tuple_of([draw(), draw()])


@makes(ops.RngBitGenerator)
def bit_generator(g, cls):
    word = integer_type(g.one_of([32, 64, 64]), signed=False)
    state, bits = g.fresh([g.rng.randint(2, 3) * U64.bits // word.bits], word), ArrayShape(g.type, g.dims())
    shape = g.one_of([bits, TupleShape((state.shape, bits))])
    return g.b.emit(cls(g.one_of(attributes.RngAlgorithm)), state, shape=shape)


@makes(ops.Infeed, ops.Outfeed)
def feeds(g, cls):
    """The infeed takes the module's first argument."""
    g.arguments.append(random_values(g.numbers, shape := ArrayShape(g.type, g.dims()), small=False))
    x = g.b.element(g.b.emit(ops.Infeed(), token(g), shape=TupleShape((shape, TOKEN))), 0)
    return g.b.tuple_of([g.b.parameter(shape), x, g.b.emit(ops.Outfeed(), x, token(g))])


@makes(ops.Send, ops.SendDone, ops.Recv, ops.RecvDone)
def transfer(g, cls):
    x = g.array()
    if cls in (ops.Send, ops.SendDone):
        return g.b.emit(ops.SendDone(1), g.b.emit(ops.Send(1), x, token(g)))
    return g.b.emit(ops.RecvDone(1), g.b.emit(ops.Recv(1), token(g), shape=ops.Send().infer(x.shape, TOKEN)))


@makes(ops.CopyStart, ops.CopyDone)
def asynchronous_copy(g, cls):
    return g.b.emit(ops.CopyDone(), g.b.emit(ops.CopyStart(), g.array()))


@makes(ops.AsyncStart, ops.AsyncUpdate, ops.AsyncDone)
def asynchronous_call(g, cls):
    x = g.array()
    state = TupleShape((TupleShape([x.shape]), x.shape, ArrayShape(S32)))
    started = g.b.emit(ops.AsyncStart(calls=reversing(x.shape)), x, shape=state)
    return g.b.emit(ops.AsyncDone(), g.b.emit(ops.AsyncUpdate(), started, shape=state))


@makes(ops.Collective, ops.AllReduceDone, ops.AllGatherDone, ops.CollectivePermuteDone)
def collective(g, cls):
    cls, x = OPCODES[cls.opcode.replace("-done", "-start")], g.array(1)
    pairs, add = g.one_of([(), ((0, 0),)]), scalar_computation(ops.Add(), g.type)
    fields = {"to_apply": add, "dimensions": (0,), "source_target_pairs": pairs}
    op = cls(**{name: value for name, value in fields.items() if name in cls.__dataclass_fields__})
    is_pair = cls in (ops.AllGatherStart, ops.CollectivePermuteStart)
    result = g.b.emit(op, x, shape=TupleShape([x.shape] * 2) if is_pair else x.shape)
    return g.b.emit(OPCODES[cls.opcode.replace("-start", "-done")](), result) if "-start" in cls.opcode else result


@makes(ops.RaggedAllToAll)
def ragged_exchange(g, cls):
    x, count, type = g.array(1), g.rng.randint(0, 3), g.one_of(INTEGERS)
    output = g.fresh([g.size(), *x.array.dims[1:]])
    return g.b.emit(cls(), x, output, *(g.counts([count], 4, type) for _ in range(4)))
