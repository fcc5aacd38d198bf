"""Which LAPACK calls a CPU kernel can compute, and whether that is quicker than calling the library."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sizes import power_below
from hlo_tools.ir.types import ElementType

GENERATED = "generated = true"  # in the backend_config of a call that is to become a kernel

_TARGET = re.compile(r"lapack_[sdcz]\w+_ffi")
_VECTOR_BYTES = 32  # a pass does not know the target
_LANE_GAIN = 0.7  # the power of the number of lanes by which the order grows at which LAPACK catches up


class _Costs(NamedTuple):
    """Measured beside OpenBLAS. The order of a rectangle is that of a square with as many elements."""

    steps: float  # multiply-adds for each element, divided by the order
    scalar_order: int  # the greatest at which a kernel with one lane is the quicker
    vector_order: int  # the same with any number of lanes, which then outgrow the cache


_COSTS = {
    "potrf": _Costs(1 / 6, 16, 48),
    "getrf": _Costs(1 / 2, 16, 48),
    "trsm": _Costs(1 / 2, 24, 32),
    "gtsv": _Costs(0, 16, 64),
    "geqrf": _Costs(1, 16, 40),
    "orgqr": _Costs(1, 16, 40),
    "ormqr": _Costs(2, 12, 24),
    "syevd": _Costs(16, 6, 20),
    "gesdd": _Costs(16, 6, 20),
    "gesvd": _Costs(16, 6, 20),
}


class LinalgCall(NamedTuple):
    routine: str  # the name of its real form
    type: ElementType
    settings: Mapping[str, str]
    batch_rank: int
    batch: int  # how many matrices there are
    rows: int  # of one of them, or of its right-hand sides
    columns: int

    @property
    def sides_axis(self) -> int | None:
        """The dimension that lists the right-hand sides, if the routine takes each by itself."""
        if self.routine not in ("trsm", "ormqr"):
            return None
        return int(self.settings["side"] == "L" if self.routine == "trsm" else self.settings["left"] == "true")

    @property
    def right_hand_sides(self) -> int:
        return 1 if self.sides_axis is None else (self.rows, self.columns)[self.sides_axis]

    @property
    def omitted_results(self) -> tuple[int, ...]:
        """The vectors, and the operand that LAPACK overwrites. A kernel gives zeros for these."""
        return {"syevd": (0,), "gesdd": (0, 2, 3), "gesvd": (0, 2, 3)}.get(self.routine, ())

    @property
    def elements(self) -> int:
        return self.rows * self.columns

    @property
    def work(self) -> int:
        """Roughly, the multiply-adds and the copies of real numbers for one matrix."""
        steps = int(self.order * _COSTS[self.routine].steps)
        return self.elements * (2 + steps) * (3 if self.type.is_complex else 1)

    @property
    def order(self) -> float:
        return math.sqrt(self.elements) if self.sides_axis is None else self.elements // self.right_hand_sides


def is_lapack_call(instr: Instruction) -> bool:
    return isinstance(instr.op, ops.CustomCall) and _TARGET.fullmatch(instr.op.custom_call_target) is not None


def is_generated(instr: Instruction) -> bool:
    """The attributes of any other target are its own, whatever their names."""
    return is_lapack_call(instr) and GENERATED in instr.backend_config


def linalg_call(instr: Instruction) -> LinalgCall | None:
    """None unless it is a valid call, of a routine that has a kernel."""
    from hlo_tools.runtime.host import lapack

    op, operands = instr.op, [x.shape for x in instr.operands if isinstance(x.shape, ArrayShape)]
    if not isinstance(op, ops.CustomCall) or op.custom_call_target not in lapack.TARGETS:
        return None
    routine = lapack.TARGETS[op.custom_call_target][0].name.partition("|")[0]
    if routine not in _COSTS or len(operands) != len(instr.operands) or any(x.size == 0 for x in operands):
        return None
    try:
        batch, settings = lapack.checked(op.custom_call_target, operands, instr.shape.arrays(), instr.backend_config)
    except HloError:  # the host call reports it
        return None
    cores = [x.dims[len(batch) :] for x in (*operands, *instr.shape.arrays())]
    rows, columns = cores[0 if routine == "orgqr" else len(operands) - 1]
    call = LinalgCall(routine, operands[0].type, settings, len(batch), math.prod(batch), rows, columns)
    return call if _has_kernel(call, cores) else None


def _has_kernel(call: LinalgCall, cores: list[tuple[int, ...]]) -> bool:
    """This checks the sizes that a signature leaves open."""
    length = call.elements // call.right_hand_sides
    match call.routine:
        case "getrf" | "geqrf" | "gesdd" | "gesvd":
            return cores[2][0] == min(call.rows, call.columns)
        case "trsm":
            return cores[0][0] == length
        case "orgqr":
            return cores[1][0] <= call.columns <= call.rows
        case "ormqr":
            return cores[0][0] == length and cores[1][0] <= min(cores[0])
        case "gtsv":
            return not call.type.is_complex
    return True


def is_worth_generating(call: LinalgCall) -> bool:
    costs, lanes = _COSTS[call.routine], max(call.batch, call.right_hand_sides)
    lanes = power_below(min(lanes, _VECTOR_BYTES // call.type.real.itemsize))
    return bool(call.order <= min(costs.scalar_order * lanes**_LANE_GAIN, costs.vector_order))
