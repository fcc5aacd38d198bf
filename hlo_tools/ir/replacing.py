"""`Instruction.replace_with`: the one edit that plug-ins make."""

from __future__ import annotations

from typing import TYPE_CHECKING

from hlo_tools.errors import HloError
from hlo_tools.ir.shapes import compatible

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation, Instruction


def replace_checked(old: Instruction, new: Instruction) -> None:
    """`Computation.replace`, for a replacement that may be a draft, may not fit, or may itself use `old`."""
    computation = home_of(old)
    if not compatible(old.shape, new.shape):
        raise HloError(f"%{old.name} is {old.shape}, and cannot be replaced with {new.shape}", place=old.place)
    if new is old:
        return
    computation.adopt(new, old)
    if not new.users and new.sharding is None:
        new.sharding = old.sharding
    # What was built on `old` only for the sake of `new` must go on using it, or there would be a cycle.
    builders = [instr for instr in _serving_only(new, old.serial) if instr in old.users]
    if not builders:
        computation.replace(old, new)
        return
    for instr in builders:
        del old.users[instr]
    computation.replace_uses(old, new)
    old.users.update(dict.fromkeys(builders))


def _serving_only(last: Instruction, oldest: int) -> list[Instruction]:
    """An instruction, and all with a serial past `oldest` whose values reach nothing but it."""
    found = [last]
    unseen_users: dict[Instruction, int] = {}
    for instr in found:
        for x in dict.fromkeys(instr.operands):
            unseen_users[x] = unseen_users.get(x, len(x.users)) - 1
            if not unseen_users[x] and x.serial > oldest:
                found.append(x)
    return found


def home_of(instr: Instruction) -> Computation:
    if instr.parent is None:
        hint = "it has been replaced or removed, or is an operator's result that nothing uses yet"
        raise HloError(f"%{instr.name} is in no computation", place=instr.place, hint=hint)
    return instr.parent
