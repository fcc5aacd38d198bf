"""MLIR's own dialects, as far as torch-mlir, TensorFlow and IREE use them to compute sizes and to hold weights.

A scalar type such as `index` is read as an array of rank 0.
"""

from __future__ import annotations

import math
from functools import partial

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.formats.stablehlo.lexer import tokens
from hlo_tools.formats.stablehlo.rules.dynamic import constant_sizes
from hlo_tools.formats.stablehlo.rules.plain import constant_of, convert
from hlo_tools.formats.stablehlo.site import Site, reads
from hlo_tools.formats.stablehlo.syntax import Elements
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import Direction
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.op import Op
from hlo_tools.ir.types import PRED, S64

_ARITHMETIC: dict[str, type[Op]] = {
    "addi": ops.Add,
    "andi": ops.And,
    "divsi": ops.Divide,
    "maxsi": ops.Maximum,
    "minsi": ops.Minimum,
    "muli": ops.Multiply,
    "ori": ops.Or,
    "remsi": ops.Remainder,
    "select": ops.Select,
    "subi": ops.Subtract,
}
_PREDICATES = ["eq", "ne", "slt", "sle", "sgt", "sge"]  # in the order of their numbers


def _arithmetic(op_class: type[Op], site: Site) -> Instruction:
    return site.become(op_class())


for _name, _op_class in _ARITHMETIC.items():
    reads(f"arith.{_name}")(partial(_arithmetic, _op_class))
reads("arith.index_cast", "arith.sitofp", "tensor.cast", "shape.to_extent_tensor")(convert)


@reads("arith.cmpi")
def compare(site: Site) -> Instruction:
    given = site.attributes.raw("predicate")
    if (name := _PREDICATES[given] if given in range(len(_PREDICATES)) else given) not in _PREDICATES:
        raise UnsupportedError(f"the predicate must be one of {', '.join(_PREDICATES)}")
    return site.compare(Direction[name[-2:].upper()], *site.arrays(2))


def _size(site: Site, x: Instruction, dimension: int) -> Instruction:
    if not 0 <= dimension < x.array.rank:
        raise HloError(f"{x.shape} has no dimension {dimension}")
    if not x.array.is_dynamic(dimension):
        return site.constant(S64, x.array.dims[dimension])
    return site.convert(site.emit(ops.GetDimensionSize((dimension,)), x), S64)


@reads("tensor.dim")
def dim(site: Site) -> Instruction:
    x, which = site.arrays(2)
    return _size(site, x, sum(constant_sizes(site, which, "the dimension")))


def _vector(site: Site, elements: list[Instruction]) -> Instruction:
    return site.concatenate([site.reshape(x, [1]) for x in elements], 0) if elements else site.constant(S64, [])


@reads("shape.shape_of")
def shape_of(site: Site) -> Instruction:
    (x,) = site.arrays(1)
    return _vector(site, [_size(site, x, d) for d in range(x.array.rank)])


@reads("tensor.from_elements")
def from_elements(site: Site) -> Instruction:
    return site.reshape(_vector(site, site.operands and site.arrays()), site.array.dims)


@reads("tensor.extract")
def extract(site: Site) -> Instruction:
    x, *indices = site.arrays()
    if len(indices) != x.array.rank:
        raise HloError(f"{x.shape} takes {x.array.rank} indices, but is given {len(indices)}")
    for d, index in enumerate(indices):
        start = sum(constant_sizes(site, index, "the indices"))
        x = site.slice(x, d, start, start + 1)
    return site.reshape(x, ())


@reads("shape.const_shape")
def const_shape(site: Site) -> Instruction:
    return site.constant(S64, site.attributes.integers("shape"))


@reads("shape.num_elements")
def num_elements(site: Site) -> Instruction:
    return site.constant(S64, math.prod(constant_sizes(site, site.arrays(1)[0], "the shape")) % 2**63)


def _broadcast_shape(site: Site) -> list[int]:
    shapes = [constant_sizes(site, x, "the shapes") for x in site.arrays()]
    rank = max(map(len, shapes))
    columns = [set(column) - {1} for column in zip(*([1] * (rank - len(x)) + x for x in shapes), strict=True)]
    if any(len(sizes) > 1 for sizes in columns):
        raise HloError(f"the shapes {' and '.join(map(str, shapes))} do not broadcast")
    return [max(sizes, default=1) for sizes in columns]


@reads("shape.broadcast")
def broadcast(site: Site) -> Instruction:
    return site.constant(S64, _broadcast_shape(site))


@reads("shape.cstr_broadcastable")
def require_broadcastable(site: Site) -> Instruction:
    """A constraint is checked as it is read, so its witness is always true."""
    _broadcast_shape(site)
    return site.constant(PRED, True)


@reads("shape.assuming_all")
def assuming_all(site: Site) -> Instruction:
    return site.constant(PRED, True)


@reads("shape.assuming")
def assuming(site: Site) -> list[Instruction]:
    return site.inlined(site.regions(1)[0], [])


@reads("cf.assert")
def assertion(site: Site) -> list[Instruction]:
    if not all(constant_sizes(site, site.arrays(1)[0], "the condition")):
        raise site.operation.token.error(site.attributes.string("msg", "this assertion fails"))
    return []


@reads("util.global.load", "ml_program.global_load", "ml_program.global_load_const")
def load_global(site: Site) -> Instruction:
    name, file = site.attributes.string("global"), site.operation.token.file
    declared = list(tokens(file, *file.globals.get(name, (0, 0))))
    for values, colon, type in zip(declared, declared[1:], declared[2:], strict=False):
        if values.head.startswith("dense") and colon.text == ":" and type.type == "TYPE":
            return constant_of(site, Elements(values, type))
    raise UnsupportedError(f"HLO has no globals, so @{name} must be immutable and have its value in the file")
