"""Packing an operand as the panels that `microkernel` describes."""

from __future__ import annotations

import math

from hlo_tools.analysis.accesses import Trace
from hlo_tools.analysis.affine import Index, Point, fresh_point
from hlo_tools.analysis.contractions import with_words
from hlo_tools.analysis.dimensions import dot_dimensions
from hlo_tools.backend.cpu.amx import microkernel
from hlo_tools.backend.cpu.amx.microkernel import HEADER_BYTES, PANEL, ROW_BYTES, SIDE, STEP_BYTES, TILE_BYTES
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.emit.kernel import Kernel
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import PadDim
from hlo_tools.ir.builder import DraftBuilder
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import BF16, U8, U16, ElementType


class TileOperand:
    """An operand as a batch of matrices, each `size` by K. Zeros follow it in both dimensions."""

    def __init__(self, dot: Instruction, side: int, type: ElementType, *, packed_as: int | None = None) -> None:
        """`packed_as` is the side whose layout it gets, if not its own."""
        b, x, dims = DraftBuilder(), dot.operands[side], dot_dimensions(dot, side)
        self.side, self.type = side if packed_as is None else packed_as, type
        self.batch, self.size, self._k = (math.prod(x.array.dims[d] for d in part) for part in dims)
        self.steps = ceil_div(self._k * type.itemsize, ROW_BYTES)
        self.panel_bytes = HEADER_BYTES + self.steps * STEP_BYTES
        bits = b.emit(ops.BitcastConvert(), b.convert(x, type), shape=x.array.with_type(U16 if type is BF16 else U8))
        self._bits = b.reshape(
            b.transpose(bits, dims.batch + dims.free + dims.summed), [self.batch, self.size, self._k]
        )

    def pack(self, e: Emitter, to: Value, matrix: Index, first: Index, count: int) -> None:
        """That many panels, from `first` on. It copies along the contiguous dimension, and transposes if need be."""
        b = DraftBuilder()
        ends = 0, max((first.high + count) * PANEL - self.size, 0), -self._k % (ROW_BYTES // self.type.itemsize)
        padded = b.pad(self._bits, b.constant(self._bits.array.type, 0), [PadDim(0, end, 0) for end in ends])
        along_k = self._is_contiguous_along_k()
        (self._copy_rows if along_k else self._copy_columns)(e, padded, to, (matrix, first * PANEL), count)
        with e.b.loop(0, count * self.panel_bytes, self.panel_bytes) as offset:
            if along_k == (self.side == 1):
                microkernel.transpose_tiles(e.b, e.b.offset(to, offset), self.steps)
            if self.type is BF16:
                microkernel.note_least_exponent(e.b, e.b.offset(to, offset), self.steps)

    def _is_contiguous_along_k(self) -> bool:
        point, (_, free, k) = fresh_point(self._bits.array.dims)
        offsets = [x.offset for x in Trace([(self._bits, point)], lambda instr, point: False).accesses]
        return sum(x.terms.get(k) == 1 for x in offsets) >= sum(x.terms.get(free) == 1 for x in offsets)

    def _array(self, pointer: Value, type: ElementType, count: int) -> Array:
        return Array(pointer, type, (count * self.panel_bytes // type.itemsize,))

    def _copy_rows(self, e: Emitter, bits: Instruction, to: Value, corner: Point, count: int) -> None:
        """Into the layout of an lhs."""
        array, width = self._array(to, bits.array.type, count), ROW_BYTES // self.type.itemsize

        def stores(point: Point) -> list[ElementStore]:
            panel, row, step, k = point
            start = panel * self.panel_bytes + HEADER_BYTES + step * STEP_BYTES + row * ROW_BYTES
            source = corner[0], corner[1] + panel * PANEL + row, step * width + k
            return [ElementStore(bits, source, array, (start // self.type.itemsize + k,))]

        emit_default_nest(e, [count, PANEL, self.steps, width], stores)

    def _copy_columns(self, e: Emitter, bits: Instruction, to: Value, corner: Point, count: int) -> None:
        """Into the layout of an rhs."""
        words = with_words(bits, 2, self.type.bits)
        array = self._array(to, words.array.type, count)

        def stores(point: Point) -> list[ElementStore]:
            step, row, panel, tile, column = point
            start = panel * self.panel_bytes + HEADER_BYTES + step * STEP_BYTES + tile * TILE_BYTES + row * ROW_BYTES
            source = corner[0], corner[1] + panel * PANEL + tile * SIDE + column, step * SIDE + row
            return [ElementStore(words, source, array, (start // array.type.itemsize + column,))]

        emit_default_nest(e, [self.steps, SIDE, count, PANEL // SIDE, SIDE], stores)


class SharedPanels:
    """A whole operand in the workspace. It is packed in groups of panels, each of one matrix of the batch."""

    def __init__(self, kernel: Kernel, operand: TileOperand, most_panels: int) -> None:
        self.operand, self._groups = operand, ceil_div(operand.size, PANEL * most_panels)
        self.group_panels, self.count = ceil_div(operand.size, PANEL * self._groups), operand.batch * self._groups
        self._offset = kernel.reserve_workspace(self.count * self.group_panels * operand.panel_bytes)

    def address(self, e: Emitter, matrix: Index, panel: Index) -> Value:
        number = matrix * (self._groups * self.group_panels) + panel
        return e.b.offset(e.b.workspace(self._offset), e.value(number * self.operand.panel_bytes))

    def pack(self, e: Emitter, group: Index) -> None:
        matrix, first = group // self._groups, group % self._groups * self.group_panels
        self.operand.pack(e, self.address(e, matrix, first), matrix, first, self.group_panels)
