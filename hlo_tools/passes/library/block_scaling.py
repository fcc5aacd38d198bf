"""Microscaling formats, such as MXFP8 and NVFP4: each block along the last dimension has a scale of its own."""

from __future__ import annotations

from hlo_tools.errors import UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.builder import Builder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.library.arithmetic import compute_type, reshaped, scaled
from hlo_tools.passes.library.forms import Operands, outputs, rounded_results
from hlo_tools.passes.library.gpu_config import Config
from hlo_tools.passes.library.table import library_call


def _dequantized(b: Builder, x: Instruction, scales: Instruction, block: int = 0) -> Instruction:
    """The scales may be padded. Then the size of a block does not follow from the shapes, and must be given."""
    dims, last = x.array.dims, x.array.rank - 1
    if not x.array.rank == scales.array.rank > 0 or not scales.array.size:
        raise UnsupportedError(f"{scales.shape} cannot hold the scales of {x.shape}")
    if block <= 0 and dims[last] % scales.array.dims[last]:
        raise UnsupportedError(f"the scales, {scales.shape}, do not cut {x.shape} into equal blocks")
    block = block if block > 0 else max(dims[last] // scales.array.dims[last], 1)
    needed = (*dims[:last], ceil_div(dims[last], block))
    for d, size in enumerate(needed):
        scales = b.slice(scales, d, 0, size)
    type = compute_type(x.array.type)
    repeated = b.broadcast(b.convert(scales, type), (*needed, block), range(len(needed)))
    repeated = b.slice(b.reshape(repeated, (*dims[:last], needed[last] * block)), last, 0, dims[last])
    return b.emit(ops.Multiply(), b.convert(x, type), repeated)


@library_call("__op$dequantize")
def dequantize(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    operands = Operands(instr)
    x = _dequantized(b, operands.take("the input"), operands.take("the scales"))
    operands.finish()
    return rounded_results(instr, b, x)


def _unswizzled(b: Builder, scales: Instruction) -> Instruction:
    """cuDNN takes scales in tiles of 128 rows and 4 columns, within which every 32nd row follows the other."""
    if scales.array.rank < 2:
        raise UnsupportedError(f"the scales must be matrices, but are {scales.shape}")
    *batch, rows, columns = scales.array.dims
    tiles = reshaped(b, scales, (*batch, rows // 128, columns // 4, 32, 4, 4))
    order = [*range(len(batch)), *(len(batch) + d for d in (0, 3, 2, 1, 4))]
    return b.reshape(b.transpose(tiles, order), scales.array.dims)


@library_call("__op$block_scaled_dot", "__cudnn$blockScaledDot")
def block_scaled_dot(instr: Instruction[ops.CustomCall], b: Builder) -> Instruction:
    """(A, B, A's scales, [B's scales], [global scale]) -> A @ B^T"""
    operands, block = Operands(instr), Config.of(instr, "block_scaled_dot_backend_config").integer("block_size")
    sides = [operands.take("A"), operands.take("B")]
    for side in range(1 + (len(operands.rest) > 1)):
        scales = operands.take("the scales")
        if instr.op.custom_call_target.startswith("__cudnn"):
            scales, block = _unswizzled(b, scales), 32 if scales.array.type.name == "f8e8m0fnu" else 16
        sides[side] = _dequantized(b, sides[side], scales, block)
    overall = [operands.take("the global scale")] if operands.rest else []
    operands.finish()
    batch, last = tuple(range(sides[0].array.rank - 2)), (sides[0].array.rank - 1,)
    dot = ops.Dot(lhs_batch_dims=batch, lhs_contracting_dims=last, rhs_batch_dims=batch, rhs_contracting_dims=last)
    product = b.emit(dot, *(b.convert(x, compute_type(outputs(instr)[0].type)) for x in sides))
    return rounded_results(instr, b, scaled(b, product, *overall))
