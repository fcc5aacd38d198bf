"""Pairing the modules of two dump folders. Their numbers differ from run to run, so they count only for order."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from hlo_tools import formats
from hlo_tools.debug.diff.hashes import Interner, StructuralHashes
from hlo_tools.errors import HloError
from hlo_tools.formats.dump_folder import DumpedModule
from hlo_tools.formats.loaded import Loaded
from hlo_tools.ir.module import Module
from hlo_tools.ir.verifier import verify
from hlo_tools.platforms.platform import elided_constants

BEFORE, AFTER = "before_optimizations", "after_optimizations"


class Member:
    """A module of a folder. Its files are read when they are needed."""

    def __init__(self, dumped: DumpedModule) -> None:
        self.dumped = dumped
        ends = [step for step in dumped.steps if step.number is None]
        # A proto has the constants that text elides.
        self.paths = {BEFORE if x.label.startswith("before_") else AFTER: x.proto or x.path for x in ends}
        if BEFORE not in self.paths and dumped.snapshots:
            self.paths[BEFORE] = dumped.snapshots[0]

    def load(self, stage: str) -> Module:
        module = formats.load(self.paths[stage])
        verify(module)
        return module

    @cached_property
    def snapshot(self) -> Loaded | None:
        return formats.load_all(self.dumped.snapshots[0])[0] if self.dumped.snapshots else None

    @cached_property
    def earliest(self) -> Module | None:
        try:
            return self.load(BEFORE if BEFORE in self.paths else AFTER) if self.paths else None
        except HloError:  # the comparison of its pair says why
            return None


class Pairing(NamedTuple):
    pairs: list[tuple[Member, Member]]
    only_in_first: list[Member]
    only_in_second: list[Member]


def pair_modules(first: Sequence[DumpedModule], second: Sequence[DumpedModule]) -> Pairing:
    """By the surest evidence first. Modules that it cannot tell apart pair off in the order of their compilation."""
    interner = Interner()

    def structure(x: Member) -> Hashable:
        return x.earliest and StructuralHashes(x.earliest, interner).of_computation[x.earliest.entry]

    def signature(x: Member) -> Hashable:
        return x.earliest and tuple(y.shape.without_layout() for y in x.earliest.entry.parameters)

    keys: list[Callable[[Member], Hashable]] = [
        lambda x: (x.dumped.name, structure(x)),
        lambda x: (x.dumped.name, signature(x)),
        lambda x: x.dumped.name,
        lambda x: structure(x) or x,  # a function that was renamed
    ]
    pairs, ours, theirs = list[tuple[Member, Member]](), list(map(Member, first)), list(map(Member, second))
    for key in keys:
        waiting = defaultdict[Hashable, list[Member]](list)
        for y in reversed(theirs):
            waiting[key(y)].append(y)
        pairs += [(x, others.pop()) for x in ours if (others := waiting[key(x)])]
        paired = {member for pair in pairs for member in pair}
        ours, theirs = ([x for x in side if x not in paired] for side in (ours, theirs))
    return Pairing(sorted(pairs, key=lambda pair: pair[0].dumped.id), ours, theirs)


def load_pair(first: Member, second: Member, stage: str) -> tuple[Module, Module]:
    """Where the input's text elides constants, what JAX gave to XLA is taken, if both folders have it."""
    modules = first.load(stage), second.load(stage)
    ours, theirs = first.dumped.stablehlo, second.dumped.stablehlo
    if stage == BEFORE and ours and theirs and any(map(elided_constants, modules)):
        return formats.load(ours), formats.load(theirs)
    return modules
