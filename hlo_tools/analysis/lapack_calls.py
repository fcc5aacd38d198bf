"""Which LAPACK calls native code can hand to the library."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.analysis.small_linalg import is_generated
from hlo_tools.errors import HloError
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import ArrayShape

if TYPE_CHECKING:
    from hlo_tools.runtime.host.fortran import FortranCall, Leaf

COLUMN_MAJOR = "column_major = true"  # in the backend_config of a call whose arrays hold their matrices so
_MOST_ELEMENTS = 1 << 28  # LAPACK counts in 32 bits, and its workspaces hold several matrices


class LibraryCall(NamedTuple):
    name: str  # such as `zheevd`
    routine: str  # the name of its real form, such as `syevd`
    batch_rank: int
    batch: int  # how many matrices there are
    leaves: list[Leaf]
    form: FortranCall


def calls_library(instr: Instruction) -> bool:
    return is_generated(instr) and COLUMN_MAJOR in instr.backend_config


def library_call(instr: Instruction) -> LibraryCall | None:
    """None unless it is a valid call of a LAPACK routine, on arrays that are not empty."""
    from hlo_tools.runtime.host import fortran, lapack

    target, operands = instr.op.custom_call_target, [x.shape for x in instr.operands if isinstance(x.shape, ArrayShape)]
    if not target.startswith("lapack_") or target not in lapack.TARGETS or len(operands) != len(instr.operands):
        return None
    if any(len(index) > 1 for index, _ in instr.shape.leaves()):  # a kernel's results are one flat tuple
        return None
    try:
        batch, settings = lapack.checked(target, operands, instr.shape.arrays(), instr.backend_config)
    except HloError:  # the host call reports it
        return None
    cores = [ArrayShape(x.type, x.dims[len(batch) :]) for x in (*operands, *instr.shape.arrays())]
    if 0 in batch or not all(0 < x.size <= _MOST_ELEMENTS for x in cores):
        return None
    leaves = [fortran.Leaf(*pair) for pair in enumerate(cores)]
    routine = lapack.TARGETS[target][0].name.partition("|")[0]
    form = fortran.CALLS[routine](settings, *leaves)
    return form and LibraryCall(target.split("_")[1], routine, len(batch), math.prod(batch), leaves, form)
