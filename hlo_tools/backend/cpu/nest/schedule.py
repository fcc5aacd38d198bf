"""What can be chosen about a loop nest, and which choices are valid."""

from __future__ import annotations

import itertools
import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from hlo_tools.analysis.accesses import staged_row_dims
from hlo_tools.analysis.fusions import is_hero
from hlo_tools.analysis.index_maps import REDUCTIONS, reduction_sizes
from hlo_tools.backend.cpu.tasks import MAX_LANES, MAX_TASKS
from hlo_tools.backend.emit.fusion.reduction_loops import ReductionLoops
from hlo_tools.backend.schedules import Schedule, require, require_range
from hlo_tools.ir.graph import Instruction, post_order
from hlo_tools.ir.sizes import ceil_div

MAX_TILE = 16
MAX_BAND = 1 << 20
MAX_BODY_COPIES = 65536
MAX_PREFETCH_BYTES = 1 << 16
_MAX_UNROLLING = 16
_MAX_STEP = {"serial": _MAX_UNROLLING, "vector": MAX_LANES, "tile": MAX_TILE}


@dataclass(frozen=True)
class Loop:
    """The loop over one axis. Each iteration covers `step` elements, and one more iteration takes the remainder.

    - `serial`: The body is unrolled `step` times. If the loop is innermost, the stores of the copies are interleaved.
    - `vector`: The elements are the lanes of a vector, which may fill several registers.
    - `tile`: The elements are the rows of a square tile whose columns are the vector's lanes; see `transposes`.
    """

    axis: int
    extent: int
    kind: Literal["serial", "vector", "tile"]
    step: int  # at most 16 over all serial loops; up to 256 in the one vector loop, and 16 in a tile
    task_size: int  # how many of the elements one task takes
    splits: tuple[int, ...]  # index-set splitting: a new loop begins at each, so that guards are constant in a loop

    @property
    def tasks(self) -> int:
        return ceil_div(self.extent, self.task_size)


@dataclass(frozen=True)
class LoopNest:
    """The loops run over a reshape of the array, whose dimension `loop.axis` has size `loop.extent`."""

    # The outermost first. Reorder them to interchange loops; any extents with the right product will do.
    loops: tuple[Loop, ...]
    # For a column reduction, how many rows are reduced at a time across the whole width. The innermost loop must be the
    # vector loop and hold one reduction; see `columns`.
    band: int | None
    prefetch_bytes: int = field(default=0, kw_only=True)  # how far ahead of the innermost loop; see `streams`

    @property
    def tasks(self) -> int:
        return math.prod(loop.tasks for loop in self.loops)

    @property
    def lane_use(self) -> Hashable:
        """A reduction adds in one order where the lanes hold different results, and in another where one is left."""
        extents = tuple(loop.extent for loop in sorted(self.loops, key=lambda loop: loop.axis))
        for loop in self.loops:
            if loop.kind == "vector" and loop.step > 1:
                pieces = itertools.pairwise([0, *loop.splits, loop.extent])
                return (
                    self.band,
                    extents,
                    loop.axis,
                    tuple(end for start, end in pieces if (end - start) % loop.step == 1),
                )
        return self.band


@dataclass(frozen=True)
class NestSchedule(LoopNest, Schedule):
    """For a fusion without a hero, and for a `dynamic-update-slice` in place. Lists have operands first."""

    kind = "nest"
    rows: tuple[LoopNest, ...]  # the nest that computes one row, for each instruction that is staged in scratch memory
    reductions: tuple[ReductionLoops, ...]  # for each reduction of the fusion
    nontemporal: bool = False  # whether whole lines of the results bypass the caches

    def summation_order(self) -> Hashable:
        return self.reductions, *(nest.lane_use for nest in (self, *self.rows))


def instructions_under(roots: Iterable[Instruction]) -> list[Instruction]:
    """Those that the nest computes, operands first. A hero's elements are given to it."""
    found = post_order(roots, lambda instr: () if is_hero(instr) else instr.operands)
    return [instr for instr in found if not is_hero(instr)]


def reduction_instructions(instructions: Iterable[Instruction]) -> list[Instruction]:
    return [instr for instr in instructions if isinstance(instr.op, REDUCTIONS) and 0 not in reduction_sizes(instr)]


def staged_instructions(instructions: Iterable[Instruction]) -> list[Instruction]:
    """Those that fusion has marked to be computed a row at a time into scratch memory."""
    return [instr for instr in instructions if staged_row_dims(instr) is not None]


def check_nest(nest: LoopNest, dims: Sequence[int], *, parallel: bool) -> None:
    """All that can be checked without knowing what the nest computes."""
    loops, size = nest.loops, math.prod(dims)
    require(sorted(loop.axis for loop in loops) == list(range(len(loops))), "the axes must be 0, 1, ... in any order")
    require(all(loop.extent > 1 for loop in loops), "each extent must be at least 2")
    require(math.prod(loop.extent for loop in loops) == max(size, 1), f"the extents must multiply to {max(size, 1)}")
    for loop in loops:
        _check_loop(loop)
    require_range("the number of tasks", nest.tasks, 1, MAX_TASKS if parallel else 1)
    unrolling = math.prod(loop.step for loop in loops if loop.kind == "serial")
    require_range("the product of the serial loops' steps", unrolling, 1, _MAX_UNROLLING)
    copies = unrolling * math.prod(len(loop.splits) + 1 for loop in loops)
    require(copies <= MAX_BODY_COPIES, f"splits and unrolling make {copies} copies of the loop body")
    vectors, tiles = ([loop.step for loop in loops if loop.kind == kind] for kind in ("vector", "tile"))
    require(len(vectors) <= 1, "at most one loop can be a vector loop")
    require(
        tiles in ([], vectors), "at most one loop can be a tile loop, and it needs a vector loop with the same step"
    )
    require_range("prefetch_bytes", nest.prefetch_bytes, 0, MAX_PREFETCH_BYTES)
    if nest.band is not None:
        require_range("band", nest.band, 1, MAX_BAND)
        require(loops and loops[-1].kind == "vector", "a band needs the innermost loop to be the vector loop")


def _check_loop(loop: Loop) -> None:
    name, bounds = f"of axis {loop.axis}", [0, *loop.splits, loop.extent]
    require_range(f"the step {name}", loop.step, 1, min(loop.extent, _MAX_STEP[loop.kind]))
    require_range(f"the task_size {name}", loop.task_size, loop.step, loop.extent)
    require(bounds == sorted(set(bounds)), f"the splits {name} must increase, from 1 to {loop.extent - 1}")
