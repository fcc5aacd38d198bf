"""Asynchronous copies and the operations of tensor cores, as inline PTX in LLVM text.

LLVM has no intrinsic for `wgmma`, and its others here are one PTX instruction each, so all are written in one way.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.backend.llvm.render import Renderer, type_text
from hlo_tools.backend.loop_ir import nodes
from hlo_tools.backend.loop_ir.nodes import MATRIX_FORMATS, SWIZZLE_BYTES, MatrixElement, Type, Value

_BLOCK_BYTES = 8 * SWIZZLE_BYTES
_WGMMA_K = 16  # of one instruction


class _Register(NamedTuple):
    constraint: str  # the class of the register; or the number of the result that it is also
    argument: str


def expression(
    r: Renderer,
    op: nodes.MatrixLoad | nodes.MatrixMultiply | nodes.WarpgroupMultiply | nodes.WarpgroupWait,
    type: Type,
) -> str:
    """The right side of the line that defines the result."""
    match op:
        case nodes.MatrixLoad(pointer, operand, element, layout, stride):
            result, address = _lists(type.lanes, 1)
            name = f"wmma.load.{operand}.sync.aligned.{layout}.{_shape(element)}.shared.{element}"
            return _vector(r, type, f"{name} {{{result}}}, [{address}], {stride};", [_shared(r, pointer)])
        case nodes.MatrixMultiply(a, b, c, element, a_layout, b_layout):
            sums = _sums_name(type)
            types = f"{sums}.{sums}" if element == "f16" else f"{sums}.{element}.{element}.{sums}"
            fragments = ", ".join(f"{{{x}}}" for x in _lists(type.lanes, a.lanes, b.lanes, c.lanes))
            text = f"wmma.mma.sync.aligned.{a_layout}.{b_layout}.{_shape(element)}.{types} {fragments};"
            return _vector(r, type, text, [*_lanes(r, a), *_lanes(r, b), *_lanes(r, c)])
        case nodes.WarpgroupMultiply():
            return _warpgroup_multiply(r, op)
        case nodes.WarpgroupWait(c):
            return _vector(r, type, "wgmma.wait_group.sync.aligned 0;", _updated(r, c))


def effect(r: Renderer, op: nodes.AsyncCopy | nodes.AsyncCommit | nodes.AsyncWait | nodes.MatrixStore) -> None:
    inputs = []
    match op:
        case nodes.AsyncCopy(to, source, is_present, nbytes):
            inputs = [_shared(r, to), _Register("l", _cast(r, source, 1))]
            if is_present.constant != 1:
                inputs.append(_Register("r", _line(r, "i32", f"select {r.typed(is_present)}, i32 {nbytes}, i32 0")))
            cache = "cg" if nbytes == 16 else "ca"  # only 16 bytes can bypass the L1 cache
            text = f"cp.async.{cache}.shared.global [$0], [$1], {nbytes}{', $2' * (len(inputs) > 2)};"
        case nodes.AsyncCommit():
            text = "cp.async.commit_group;"
        case nodes.AsyncWait(pending):
            text = f"cp.async.wait_group {pending};"
        case nodes.MatrixStore(pointer, c, stride):
            inputs, (address, fragment) = [_shared(r, pointer), *_lanes(r, c)], _lists(1, c.lanes)
            name = f"wmma.store.d.sync.aligned.row.m16n16k16.shared.{_sums_name(c.type)}"
            text = f"{name} [{address}], {{{fragment}}}, {stride};"
    r.lines.append(_call("void", text, [], inputs))


def proxy_fence(r: Renderer) -> None:
    """`wgmma` reads shared memory by another path than loads do. It sees a thread's stores only after this fence."""
    r.lines.append(_call("void", "fence.proxy.async.shared::cta;", [], []))


def _warpgroup_multiply(r: Renderer, op: nodes.WarpgroupMultiply) -> str:
    """It is one block of PTX, so that LLVM puts nothing between the instructions that touches their registers."""
    steps, is_k_major = range(0, op.k, _WGMMA_K), (op.a_layout == "row", op.b_layout == "col")
    a, b = (_descriptors(r, x, op.k, is_k_major=flag) for x, flag in zip((op.a, op.b), is_k_major, strict=True))
    sums, _, *descriptors = _lists(op.c.lanes, op.c.lanes, *[2] * len(steps))
    name = f"wgmma.mma_async.sync.aligned.m{nodes.WARPGROUP_M}n{2 * op.c.lanes}k{_WGMMA_K}"
    # Add to the sums, negate neither operand, and transpose those that are not K-major.
    flags = "1, 1, 1, " + ", ".join(str(int(not flag)) for flag in is_k_major)
    lines = [
        "wgmma.fence.sync.aligned;",
        *(f"{name}.f32.{op.element}.{op.element} {{{sums}}}, {pair}, {flags};" for pair in descriptors),
        "wgmma.commit_group.sync.aligned;",
        "wgmma.wait_group.sync.aligned 1;",
    ]
    inputs = [*_updated(r, op.c), *itertools.chain.from_iterable(zip(a, b, strict=True))]
    return _vector(r, op.c.type, r"\0A\09".join(lines), inputs)


def _descriptors(r: Renderer, pointer: Value, k: int, *, is_k_major: bool) -> list[_Register]:
    """The matrix descriptor of an operand for each instruction. Its address and two strides count 16 bytes."""
    steps, side = range(0, k, _WGMMA_K), SWIZZLE_BYTES // 2
    if is_k_major:  # one stride is unused, and the other leads to the next 8 indices of M or N
        strides, offsets = (16, k // side * _BLOCK_BYTES), [x // side * _BLOCK_BYTES + x % side * 2 for x in steps]
    else:  # they lead to the next 64 indices of M or N, and to the next 8 of K
        strides, offsets = (k * SWIZZLE_BYTES, _BLOCK_BYTES), [x * SWIZZLE_BYTES for x in steps]
    fields = strides[0] // 16 << 16 | strides[1] // 16 << 32 | 1 << 62  # the last is the mode of the swizzle
    address = _line(r, "i32", f"and {_shared(r, pointer).argument}, {2**18 - 1}")
    start = _line(r, "i32", f"lshr {address}, 4")
    starts = [_line(r, "i64", f"zext {_line(r, 'i32', f'add {start}, {x // 16}')} to i64") for x in offsets]
    return [_Register("l", _line(r, "i64", f"or {x}, {fields}")) for x in starts]


def _shape(element: MatrixElement) -> str:
    return f"m16n16k{MATRIX_FORMATS[element].k}"


def _sums_name(type: Type) -> str:
    return "f32" if type.is_float else "s32"


# Operands


def _lists(*lengths: int) -> list[str]:
    """Lists of these lengths that name the operands in order, which are the results and then the inputs."""
    numbers = itertools.count()
    return [", ".join(f"${next(numbers)}" for _ in range(length)) for length in lengths]


def _line(r: Renderer, type: str, text: str) -> str:
    """Define a new value, and give it with its type."""
    (name,) = r.new_labels("%ptx")
    r.lines.append(f"{name} = {text}")
    return f"{type} {name}"


def _cast(r: Renderer, pointer: Value, space: int) -> str:
    return _line(r, f"ptr addrspace({space})", f"addrspacecast {r.typed(pointer)} to ptr addrspace({space})")


def _shared(r: Renderer, pointer: Value) -> _Register:
    return _Register("r", _line(r, "i32", f"ptrtoint {_cast(r, pointer, 3)} to i32"))


def _constraint(type: Type) -> str:
    return "f" if type.is_float else "r"


def _lanes(r: Renderer, x: Value) -> list[_Register]:
    scalars = (_line(r, type_text(x.type.scalar), f"extractelement {r.typed(x)}, i64 {n}") for n in range(x.lanes))
    return [_Register(_constraint(x.type), scalar) for scalar in scalars]


def _updated(r: Renderer, x: Value) -> list[_Register]:
    """Each lane is in the register of the result's lane."""
    return [_Register(str(n), register.argument) for n, register in enumerate(_lanes(r, x))]


def _call(returns: str, text: str, results: Sequence[str], inputs: Sequence[_Register]) -> str:
    constraints = ",".join([*results, *(x.constraint for x in inputs), "~{memory}"])
    arguments = ", ".join(x.argument for x in inputs)
    return f'call {returns} asm sideeffect "{text}", "{constraints}"({arguments}) convergent nounwind'


def _vector(r: Renderer, type: Type, text: str, inputs: Sequence[_Register]) -> str:
    """PTX gives a register for each lane, which LLVM sees as a structure."""
    scalar = type_text(type.scalar)
    structure = f"{{{', '.join([scalar] * type.lanes)}}}"
    registers = _line(r, structure, _call(structure, text, [f"={_constraint(type)}"] * type.lanes, inputs))
    vector = f"{type_text(type)} poison"
    for n in range(type.lanes):
        inserted = f"insertelement {vector}, {_line(r, scalar, f'extractvalue {registers}, {n}')}, i64 {n}"
        vector = _line(r, type_text(type), inserted) if n < type.lanes - 1 else vector
    return inserted
