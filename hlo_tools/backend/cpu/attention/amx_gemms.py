"""Attention's two GEMMs of bf16 on the matrix unit, by the routines of `amx`."""

from __future__ import annotations

from hlo_tools.analysis.affine import Index
from hlo_tools.analysis.attention import Attention
from hlo_tools.backend.cpu.amx.microkernel import (
    HEADER_BYTES,
    PANEL,
    ROW_BYTES,
    STEP_BYTES,
    configured_tiles,
    multiply_panels,
    note_least_exponent,
)
from hlo_tools.backend.cpu.amx.packing import TileOperand
from hlo_tools.backend.cpu.attention.gemms import RowWriter
from hlo_tools.backend.cpu.attention.schedule import AttentionSchedule, can_use_amx
from hlo_tools.backend.cpu.contraction.packing import scratch_matrix
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.loop_ir.nodes import I16, Value
from hlo_tools.backend.schedules import require
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.ir.types import BF16, F32

_STEP = I16.vector(ROW_BYTES // BF16.itemsize)  # the bits of one row of a tile


class AmxGemms:
    """A panel with subnormals is summed in another order. So blocks are whole panels, which never overlap."""

    def __init__(self, e: Emitter, attention: Attention, schedule: AttentionSchedule) -> None:
        require(can_use_amx(attention, e.b.target), "amx needs a processor that has it, and operands of bf16")
        require(schedule.row_block % PANEL == 0, f"with amx, row_block must be a multiple of {PANEL}")
        require(not schedule.skip_zeros, "amx cannot skip zeros")
        self.e, self.b, self.attention, self.rows = e, e.b, attention, schedule.row_block
        self.keys = TileOperand(attention.scores, 1 - attention.query_side, BF16, packed_as=1)
        self.values = TileOperand(attention.product, 1 - attention.weight_side, BF16, packed_as=1)
        self.pieces = _panels(self.keys) + _panels(self.values)
        self._key_bytes = _panels(self.keys) * self.keys.panel_bytes
        self.packed_bytes = self._key_bytes + _panels(self.values) * self.values.panel_bytes

    def pack(self, matrix: Index, piece: Index, packed: Value) -> None:
        """A panel of the keys, or after those one of the values."""
        e, b, number = self.e, self.b, self.e.value(piece)
        for operand, own in ((self.keys, self.attention.score_matrix(matrix)), (self.values, matrix)):
            with b.when(b.compare("ult", number, _panels(operand))):
                panel = e.variable(number, _panels(operand))
                operand.pack(e, b.offset(packed, number * operand.panel_bytes), own, panel, 1)
            number, packed = number - _panels(operand), b.offset(packed, self._key_bytes)

    def first_row(self, block: Index) -> Index:
        return block * self.rows

    def scores(self, first: Index, queries: RowWriter, packed: Value) -> Array:
        return self._multiply(self._pack_rows(first, queries, self.keys), self.keys, packed)

    def product(self, first: Index, weights: RowWriter, packed: Value) -> Array:
        lhs = self._pack_rows(first, weights, self.values)
        return self._multiply(lhs, self.values, self.b.offset(packed, self._key_bytes))

    def _pack_rows(self, first: Index, write: RowWriter, rhs: TileOperand) -> Value:
        """The panels of an lhs. Beyond the matrix they repeat its last row."""
        e, b, last = self.e, self.b, (rhs.steps - 1) * ROW_BYTES
        panels = b.scratch(self.rows // PANEL * rhs.panel_bytes)
        one_row = Array(b.scratch(last + ROW_BYTES), BF16, (rhs.steps * _STEP.lanes,))
        b.store(b.offset(one_row.pointer, last), b.constant(_STEP, 0))
        with e.loop(self.rows // PANEL) as panel:
            start = b.offset(panels, e.value(panel * rhs.panel_bytes))
            with e.loop(PANEL) as row:
                with b.when(b.compare("slt", e.value(first + panel * PANEL + row), self.attention.sizes.rows)):
                    write(panel * PANEL + row, one_row)
                with e.loop(rhs.steps) as step:
                    bits = b.load(b.offset(one_row.pointer, e.value(step * ROW_BYTES)), _STEP)
                    b.store(b.offset(start, e.value(row * ROW_BYTES + step * STEP_BYTES + HEADER_BYTES)), bits)
            note_least_exponent(b, start, rhs.steps)
        return panels

    def _multiply(self, lhs: Value, rhs: TileOperand, packed: Value) -> Array:
        b, sums = self.b, scratch_matrix(self.e, F32, self.rows, _panels(rhs) * PANEL)
        stride, steps = sums.dims[1] * F32.itemsize, (b.index(0), b.index(rhs.steps))
        with configured_tiles(b), b.loop(0, _panels(rhs)) as j, b.loop(0, self.rows // PANEL) as i:
            corner = b.offset(sums.pointer, i * (PANEL * stride) + j * (PANEL * F32.itemsize))
            panels = b.offset(lhs, i * rhs.panel_bytes), b.offset(packed, j * rhs.panel_bytes)
            multiply_panels(b, (BF16, BF16), panels, corner, stride, steps)
        return sums


def _panels(operand: TileOperand) -> int:
    return ceil_div(operand.size, PANEL)
