"""Modules for the tests of the GPU's kernels."""

import random

import numpy as np

import hlo_tools
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim, SliceDim
from hlo_tools.ir.builder import Builder, scalar_computation
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import U8, U16, U32, U64
from tests.backend.scatter_cases import combiner
from tests.generators.programs import random_arguments

REDUCERS = """HloModule m
add { a = T[] parameter(0)  b = T[] parameter(1)  ROOT c = T[] add(a, b) }
max { a = T[] parameter(0)  b = T[] parameter(1)  ROOT c = T[] maximum(a, b) }
compose {
  a = u32[] parameter(0)  b = u32[] parameter(1)  c = u32[] parameter(2)  d = u32[] parameter(3)
  ac = u32[] multiply(a, c)  bc = u32[] multiply(b, c)  bcd = u32[] add(bc, d)
  ROOT t = (u32[], u32[]) tuple(ac, bcd)
}
"""


def listed(numbers):
    return ",".join(map(str, numbers))


def module_of(body, type="s32"):
    return hlo_tools.parse(f"{REDUCERS}ENTRY main {{{body}\n}}".replace("T[", f"{type}["))


def small_numbers(module):
    """Their sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(0, 4, x.shape).astype(x.dtype) for x in random_arguments(module, 0)]


def reduction(dims, reduced):
    kept = listed(size for d, size in enumerate(dims) if d not in reduced)
    return f"""
      x = T[{listed(dims)}] parameter(0)
      first = T[] parameter(1)
      ROOT s = T[{kept}] reduce(x, first), dimensions={{{listed(reduced)}}}, to_apply=add"""


def ordered_reduction(dims, reduced):
    """Composing functions `a * x + b` is associative, and no two terms commute."""
    kept, whole = listed(size for d, size in enumerate(dims) if d not in reduced), listed(dims)
    return f"""
      x = u32[{whole}] parameter(0)
      b = u32[{whole}] parameter(1)
      one = u32[] constant(1)
      zero = u32[] constant(0)
      ones = u32[{whole}] broadcast(one), dimensions={{}}
      a = u32[{whole}] or(x, ones)
      ROOT s = (u32[{kept}], u32[{kept}]) reduce(a, b, one, zero), dimensions={{{listed(reduced)}}}, to_apply=compose"""


def softmax(rows, length):
    whole = f"T[{rows},{length}]"
    return f"""
      x = {whole} parameter(0)
      zero = T[] constant(0)
      m = T[{rows}] reduce(x, zero), dimensions={{1}}, to_apply=max
      ms = {whole} broadcast(m), dimensions={{0}}
      d = {whole} subtract(x, ms)
      e = {whole} exponential(d)
      s = T[{rows}] reduce(e, zero), dimensions={{1}}, to_apply=add
      ss = {whole} broadcast(s), dimensions={{0}}
      ROOT y = {whole} divide(e, ss)"""


def transpose(dims, order):
    permuted = listed(dims[d] for d in order)
    return f"""
      x = T[{listed(dims)}] parameter(0)
      y = T[{permuted}] parameter(1)
      t = T[{permuted}] transpose(x), dimensions={{{listed(order)}}}
      ROOT z = T[{permuted}] add(t, y)"""


def random_rows(seed):
    """Chains of reductions whose results are spread over their operands again, as in norms and attention."""
    rng, b = random.Random(seed), Builder(Computation("main"))
    dims = [rng.choice([1, 3, 9, 40, 130]), rng.choice([1, 1, 2, 8, 20]), rng.choice([8, 16, 33, 70, 300])]
    values = [b.parameter(ArrayShape(U32, dims))]
    for _ in range(rng.randint(2, 6)):
        x, kind = values[-1], rng.randrange(6)
        dims = x.array.dims
        if kind == 0:  # costly enough to be staged
            values.append(b.emit(ops.Divide(), b.emit(ops.Multiply(), x, x), b.parameter(x.array)))
        elif kind == 1:
            values.append(b.transpose(x, rng.sample(range(3), 3)))
        elif kind == 2:
            weights = b.parameter(ArrayShape(U32, (dims[2], rng.choice([1, 2, 9]))))
            values.append(b.emit(ops.Dot(lhs_contracting_dims=(2,), rhs_contracting_dims=(0,)), x, weights))
        else:
            reduced = rng.choice([(2,), (2,), (1, 2), (0, 1, 2), (0,), (1,)])
            reduced_values = b.emit(ops.Reduce(reduced, scalar_computation(ops.Add(), U32)), x, b.constant(U32, 7))
            spread = b.broadcast(reduced_values, dims, [d for d in range(3) if d not in reduced])
            values += [reduced_values, b.emit(ops.Xor(), x, spread)]
    entry = b.finish(b.tuple_of([rng.choice(values[-2:]), *rng.choices(values, k=rng.randint(0, 1))]))
    return hlo_tools.parse(Module(f"rows_{seed}", entry).to_text())


def windows_module(type, opcode, count):
    """The windows overlap."""
    return f"""HloModule m
    {combiner([type], opcode)}
    ENTRY e {{
      x = {type}[9,3] parameter(0)
      starts = s32[{count}] parameter(1)
      updates = {type}[{count},2,3] parameter(2)
      ROOT s = {type}[9,3] scatter(x, starts, updates), update_window_dims={{1,2}}, inserted_window_dims={{}},
        scatter_dims_to_operand_dims={{0}}, index_vector_dim=1, to_apply=combine
    }}"""


def pooling_gradient(type, dims, windows, direction="GE"):
    """A window is its size, stride, two paddings and two dilations. Also gives the dimensions of the source."""
    places = [
        max(((n - 1) * spread + low + high - (size - 1) * gap) // stride + 1, 0)
        for n, (size, stride, low, high, spread, gap) in zip(dims, windows, strict=True)
    ]
    fields = [(size, stride, f"{low}_{high}", spread, gap) for size, stride, low, high, spread, gap in windows]
    names = ("size", "stride", "pad", "lhs_dilate", "rhs_dilate")
    window = " ".join(f"{name}={'x'.join(map(str, field))}" for name, *field in zip(names, *fields, strict=True))
    text = f"""HloModule m
    {combiner([type], "subtract")}
    keep {{
      a = {type}[] parameter(0)
      b = {type}[] parameter(1)
      r = pred[] compare(a, b), direction={direction}
    }}
    ENTRY e {{
      x = {type}{dims} parameter(0)
      source = {type}{places} parameter(1)
      initial = {type}[] parameter(2)
      ROOT r = {type}{dims} select-and-scatter(x, source, initial), window={{{window}}}, select=keep, scatter=combine
    }}"""
    return text, places


def random_views(seed):
    """A sum of slices, pads, reversals and the like, whose offsets are aligned in some dimensions and not in others."""
    rng, b = random.Random(seed), Builder(Computation("main"))
    type, dims = rng.choice([U8, U16, U32, U64]), [rng.choice([1, 3, 6]), rng.choice([5, 8, 16, 24, 33, 48])]

    def parameter(*sizes):
        return b.parameter(ArrayShape(type, sizes))

    def view():
        rows, length, edge = *dims, rng.choice([1, 2, 4])
        match rng.randrange(8):
            case 0:
                stride = rng.choice([1, 1, 2])
                x, ranges = parameter(rows, stride * length + 2 * edge), (edge, edge + stride * length, stride)
                return b.emit(ops.Slice((SliceDim(0, rows, 1), SliceDim(*ranges))), x)
            case 1:
                padding = [PadDim(0, 0, 0), PadDim(edge, 4 - edge, 0)]
                return b.pad(parameter(rows, length - 4), b.constant(type, 3), padding)
            case 2:
                return b.emit(ops.Reverse((1,)), parameter(*dims))
            case 3:
                return b.emit(ops.Concatenate((1,)), parameter(rows, edge), parameter(rows, length - edge))
            case 4:
                start = b.parameter(ArrayShape(U8, ()))
                return b.emit(ops.DynamicSlice(tuple(dims)), parameter(rows + 2, length + 4), start, start)
            case 5:
                return b.broadcast(parameter(dims[d := rng.randrange(2)]), dims, [d])
            case 6:
                x, add = parameter(rows, length, edge + 1), scalar_computation(ops.Add(), type)
                return b.emit(ops.Reduce((2,), add), x, b.constant(type, 1))
        return parameter(*dims)

    total = view()
    for _ in range(rng.randint(1, 3)):
        total = b.emit(ops.Add(), b.emit(ops.Multiply(), total, total), view())
    entry = b.finish(b.tuple_of([total, b.convert(total, U8)][: rng.randint(1, 2)]))
    return hlo_tools.parse(Module(f"views_{seed}", entry).to_text())
