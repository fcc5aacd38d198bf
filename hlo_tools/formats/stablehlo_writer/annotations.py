"""The attributes that any operation, argument or result may have, under the names that XLA looks for."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from itertools import accumulate

from hlo_tools.formats.stablehlo_writer.syntax import dictionary, string
from hlo_tools.ir.entries import frontend_values
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.sharding.sharding import Sharding


@cache
def leaves(shape: Shape) -> tuple[Shape, ...]:
    return tuple(leaf for _, leaf in shape.leaves())


@cache
def leaf_offsets(shape: TupleShape) -> tuple[int, ...]:
    """Where the leaves of each element start among those of the tuple, and then where they all end."""
    return tuple(accumulate((len(leaves(element)) for element in shape.elements), initial=0))


def leaf_shardings(instr: Instruction) -> Sequence[Sharding | None]:
    count, sharding = len(leaves(instr.shape)), instr.sharding
    if sharding and sharding.is_tuple and isinstance(instr.shape, TupleShape):
        return sharding.parts()[:count]
    return [sharding] * count


def sharding_attribute(shardings: Sequence[Sharding | None]) -> dict[str, str]:
    """Of one value, or of all the results of an operation."""
    parts = [sharding for sharding in shardings if sharding]
    if not parts:
        return {}
    return {"mhlo.sharding": string((parts[0] if len(parts) == 1 else Sharding.tuple_of(parts)).text)}


def frontend_attribute(text: str, leave_out: Sequence[str] = ()) -> dict[str, str]:
    entries = {name: string(value) for name, value in frontend_values(text).items() if name not in leave_out}
    return {"mhlo.frontend_attributes": dictionary(entries)} if entries else {}
