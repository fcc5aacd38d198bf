"""The decompositions that TensorFlow, and JAX for a TPU, leave to XLA. They take narrow floats too."""

from __future__ import annotations

import re
from collections.abc import Sequence

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir.arithmetic import equal, select
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.types import S32
from hlo_tools.passes.library.forms import Call, gpu_targets, operands, result_shape, results
from hlo_tools.passes.library.linalg import jacobi, lapack
from hlo_tools.passes.library.linalg.matrices import per_row, positions, sizes
from hlo_tools.passes.library.table import library_call
from hlo_tools.passes.shorthands import at_least_f32, counted_loop, take, total, within

_EIGH_CONFIG = re.compile(r"([01]),([01]),([0-9]{1,9}),([0-9]*\.?[0-9]+(?:[eE][-+]?[0-9]+)?)")


def _widened(instr: Call, b: Builder, count: int) -> list[Instruction]:
    return [at_least_f32(b, x) if x.array.type.is_float else x for x in operands(instr, count)]


def _narrowed(instr: Call, b: Builder, values: Sequence[Instruction]) -> Instruction:
    type = instr.operands[0].array.type
    return results(instr, b, [b.convert(x, type) if type.is_float and x.array.type.is_float else x for x in values])


@library_call("Qr", "QrDecomposition")
def qr(instr: Call, b: Builder) -> Instruction:
    return _narrowed(instr, b, lapack.qr(b, *_widened(instr, b, 1)))


@library_call("ProductOfElementaryHouseholderReflectors")
def householder_product(instr: Call, b: Builder) -> Instruction:
    return _narrowed(instr, b, lapack.householder_product(b, *_widened(instr, b, 2)))


@library_call("Eigh")
def hermitian_eigenvalues(instr: Call, b: Builder) -> Instruction:
    (a,) = _widened(instr, b, 1)
    if not (config := _EIGH_CONFIG.fullmatch(instr.backend_config.replace(" ", ""))):
        wanted = '"LOWER,SORT,SWEEPS,TOLERANCE", such as "1,1,100,1e-6"'
        raise UnsupportedError(f"backend_config must be {wanted}, but is {instr.backend_config!r:.60}")
    vectors, values = jacobi.eigenpairs(b, a, config[1] == "1", int(config[3]), float(config[4]))
    return _narrowed(instr, b, jacobi.in_rising_order(b, vectors, values) if config[2] == "1" else (vectors, values))


@library_call("LuDecomposition")
def lu(instr: Call, b: Builder) -> Instruction:
    """The factors, the pivots counted from 0, and the permutation that they make."""
    (a,) = _widened(instr, b, 1)
    factors, pivots, _ = lapack.lu(b, a)
    pivots = pivots - 1
    return _narrowed(instr, b, [factors, pivots, permutation(b, pivots, sizes(a)[0])])


@library_call("cuda_lu_pivots_to_permutation", *gpu_targets("_lu_pivots_to_permutation"))
def pivots_to_permutation(instr: Call, b: Builder) -> Instruction:
    (pivots,) = operands(instr, 1)
    if pivots.array.type is not S32 or not pivots.array.rank:
        raise UnsupportedError(f"the pivots must be vectors of s32, not {pivots.shape}")
    return results(instr, b, [permutation(b, pivots, result_shape(instr, 0, least_rank=1).dims[-1])])


def permutation(b: Builder, pivots: Instruction, size: int) -> Instruction:
    """0 to size - 1, with elements i and pivots[i] swapped for each i in turn."""
    *batch, count = pivots.array.dims
    start = b.iota(pivots.array.with_dims((*batch, size)), len(batch))
    return counted_loop(b, "permutation", min(count, size), [start], [pivots], _swap)[0]


def _swap(b: Builder, i: Instruction, changing: list[Instruction], fixed: list[Instruction]) -> list[Instruction]:
    """Each vector of the batch has its own pivot, so this selects where one vector could slice."""
    (x,), last = changing, changing[0].array.rank - 1
    pivot, places = take(b, fixed[0], last, i), positions(b, x, last)
    pivot = select(within(b, pivot, 0, x.array.dims[last]), pivot, i)
    is_pivot = b.compare(Direction.EQ, places, per_row(b, pivot, x))
    at_i, at_pivot = take(b, x, last, i), total(b, select(is_pivot, x, 0), [last])
    x = select(is_pivot, per_row(b, at_i, x), x)
    return [select(equal(places, i), per_row(b, at_pivot, x), x)]
