"""Applying the schedule of a dot on AMX: one phase packs what tasks share, and the next multiplies."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from hlo_tools.analysis.affine import ZERO, Index, Point, reshaped
from hlo_tools.analysis.reducers import accumulator_type
from hlo_tools.backend.cpu.amx.microkernel import PANEL, configured_tiles, multiply_panels
from hlo_tools.backend.cpu.amx.packing import SharedPanels, TileOperand
from hlo_tools.backend.cpu.amx.schedule import AmxSchedule, operand_types
from hlo_tools.backend.cpu.contraction.packing import scratch_matrix
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.cpu.tasks import ParallelLoop, choose_task_size
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore, output_stores
from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.loop_ir.nodes import Value
from hlo_tools.backend.schedules import ScheduleError, require_range
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.sizes import ceil_div

_MAX_BLOCK, _MAX_PACKED_PANELS = 1024, 64
_STEP_COST = 64  # simple operations: to pack one step of a panel, or to multiply one of each of two


def emit_amx(kernel: Kernel, body: Computation, dot: Instruction, schedule: AmxSchedule) -> None:
    if (types := operand_types(dot, kernel.target)) is None:
        raise ScheduleError("amx needs a processor that has it, and 32-bit sums of bf16 or of 8-bit integers")
    require_range("packed_panels", schedule.packed_panels, 1, _MAX_PACKED_PANELS)
    lhs, rhs = operands = [TileOperand(dot, side, type) for side, type in enumerate(types)]
    require_range("m_block", schedule.m_block, 1, min(lhs.size, _MAX_BLOCK))
    require_range("n_block", schedule.n_block, 1, min(rhs.size, _MAX_BLOCK))
    require_range("k_steps", schedule.k_steps, 1, lhs.steps)
    is_shared = schedule.shares_lhs, schedule.shares_rhs
    shared = {x: SharedPanels(kernel, x, schedule.packed_panels) for x in operands if is_shared[x.side]}
    if shared:
        _emit_packing(kernel, list(shared.values()))
    _Products(kernel, operands, shared, schedule).emit(body, dot)


def _emit_packing(kernel: Kernel, shared: Sequence[SharedPanels]) -> None:
    e, count = Emitter(PhaseBuilder(kernel)), sum(x.count for x in shared)
    cost = max(x.group_panels * x.operand.steps for x in shared) * _STEP_COST
    groups = ParallelLoop([count], choose_task_size(count, cost, kernel.target))
    with groups.points(e) as (group,):
        number = e.value(group)
        for panels in shared:
            with e.b.when(e.b.compare("ult", number, panels.count)):
                panels.pack(e, e.variable(number, panels.count) if panels.count > 1 else ZERO)
            number -= panels.count
    e.b.add_phase(groups.tasks)


class _Products:
    """The last phase. The last block of a row or a column is moved back, so that all have one size.

    It still multiplies whole panels. So blocks that overlap give the same bits, whichever tiles have subnormals.
    """

    def __init__(
        self,
        kernel: Kernel,
        operands: Sequence[TileOperand],
        shared: Mapping[TileOperand, SharedPanels],
        schedule: AmxSchedule,
    ) -> None:
        self.e, self.operands, self.shared = Emitter(PhaseBuilder(kernel)), operands, shared
        self.blocks, self.k_steps = (schedule.m_block, schedule.n_block), schedule.k_steps
        self.sizes = operands[0].size, operands[1].size

    def emit(self, body: Computation, dot: Instruction) -> None:
        e, (lhs, _) = self.e, self.operands
        counts = [lhs.batch, *map(ceil_div, self.sizes, self.blocks)]
        cost = (self.blocks[0] + PANEL) * (self.blocks[1] + PANEL) * lhs.steps * _STEP_COST / PANEL**2
        loop = ParallelLoop(counts, choose_task_size(math.prod(counts), cost, e.b.target))
        with loop.points(e) as (matrix, *numbers):
            limits = zip(numbers, self.blocks, self.sizes, strict=True)
            origin = [e.capped(number * block, size - block + 1) for number, block, size in limits]
            sums = scratch_matrix(e, accumulator_type(dot.array.type), *(self._most_panels(x) * PANEL for x in (0, 1)))
            firsts = [self._first_panel(x, matrix, origin[x.side] // PANEL) for x in self.operands]
            with configured_tiles(e.b):
                self._multiply(firsts, origin, sums)
            self._epilogue(body, dot, matrix, origin, sums)
        e.b.add_phase(loop.tasks)

    def _most_panels(self, side: int) -> int:
        """That a block touches."""
        block, size = self.blocks[side], self.sizes[side]
        return max(ceil_div(start % PANEL + block, PANEL) for start in (*range(0, size - block, block), size - block))

    def _first_panel(self, operand: TileOperand, matrix: Index, first: Index) -> Value:
        """The address of the block's panels, which are packed now if they are not shared."""
        if operand in self.shared:
            return self.shared[operand].address(self.e, matrix, first)
        count = self._most_panels(operand.side)
        panels = self.e.b.scratch(count * operand.panel_bytes)
        operand.pack(self.e, panels, matrix, first, count)
        return panels

    def _multiply(self, firsts: Sequence[Value], origin: Sequence[Index], sums: Array) -> None:
        e, b, (lhs, rhs) = self.e, self.e.b, self.operands
        ends = (x % PANEL + block for x, block in zip(origin, self.blocks, strict=True))
        rows, columns = (e.value((end + PANEL - 1) // PANEL) for end in ends)
        stride = sums.dims[1] * sums.type.itemsize
        with b.loop(0, lhs.steps, self.k_steps) as first, b.loop(0, rows) as i, b.loop(0, columns) as j:
            tile = b.offset(sums.pointer, i * (PANEL * stride) + j * (PANEL * sums.type.itemsize))
            panels = b.offset(firsts[0], i * lhs.panel_bytes), b.offset(firsts[1], j * rhs.panel_bytes)
            steps = first, b.op("smin", first + self.k_steps, lhs.steps)
            multiply_panels(b, (lhs.type, rhs.type), panels, tile, stride, steps)

    def _epilogue(
        self, body: Computation, dot: Instruction, matrix: Index, origin: Sequence[Index], sums: Array
    ) -> None:
        e, results, dims = self.e, self.e.results(body), (self.operands[0].batch, *self.sizes)
        top, left = (e.variable(e.value(start % PANEL), PANEL) for start in origin)
        current: list[Index] = []

        def stores(point: Point) -> list[ElementStore]:
            current[:] = point
            at = reshaped((matrix, origin[0] + row, origin[1] + point[0]), dims, dot.array.dims)
            return output_stores(body, results, at, dot.array.dims)

        def rounded(_: Point) -> Element:
            """Fusion lets an epilogue read its hero only at the point that is being stored."""
            return arithmetic.convert(e.b, e.load(sums, (top + row, left + current[0])), sums.type, dot.array.type)

        e.bind(dot, rounded)
        with e.loop(self.blocks[0]) as row:
            emit_default_nest(e, [self.blocks[1]], stores)
