"""Comparing two modules whose text elides constants: each is taken to be the one that the other uses in its place."""

from __future__ import annotations

from collections import Counter

from hlo_tools.debug.arguments.fake import fill_elided_constants
from hlo_tools.debug.bisection.constants import guess_by_order
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.platforms.platform import elided_constants

_HINT = "hlo-dump --capture keeps constants, and so does --xla_dump_hlo_as_proto"


def copy_known_constants(a: Module, b: Module) -> None:
    """In place. Those that both elide stay elided."""
    for module, other in ((a, b), (b, a)):
        if elided_constants(module):
            guess_by_order(module, other)


def share_constants(a: Module, b: Module) -> None:
    """In place. Those that both elide get seeded values. One with no counterpart is an error."""
    copy_known_constants(a, b)
    ours, theirs = (Counter(x.shape.without_layout() for x in elided_constants(module)) for module in (a, b))
    if ours == theirs:
        fill_elided_constants(a)
        copy_known_constants(a, b)
    for x in (*elided_constants(a), *elided_constants(b)):
        if ours == theirs or ours[x.shape.without_layout()] != theirs[x.shape.without_layout()]:
            message = f"the value of %{x.name} is elided, and the other module has no constant in its place"
            raise HloError(message, place=x.place, hint=_HINT)
