"""Pairing the modules of two dump folders. Their numbers differ from run to run, so they count only for order.

Where the text is missing or elides constants, the protos, a snapshot or `module.mlir` stand in. Failing that, elided
constants are taken to agree, and a pair whose results then differ counts as not compared.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property
from pathlib import Path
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
        for path in dumped.snapshots:  # under --xla_dump_hlo_snapshots alone, XLA writes no text
            self.paths.setdefault(BEFORE if ".hlo_unoptimized_snapshot." in path.name else AFTER, path)
        if dumped.stablehlo:
            self.paths.setdefault(BEFORE, dumped.stablehlo)

    @cached_property
    def snapshot(self) -> Loaded | None:
        """That of the first call."""
        return formats.load_all(self.dumped.calls[0])[0] if self.dumped.snapshots else None

    @cached_property
    def earliest(self) -> Module | None:
        try:
            return _load(self.paths.get(BEFORE) or self.paths[AFTER]) if self.paths else None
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
    """If an input's text is missing or elides constants, what JAX gave to XLA is taken for both, where both have it."""
    paths = first.paths[stage], second.paths[stage]
    ours, theirs = first.dumped.stablehlo, second.dumped.stablehlo
    if stage != BEFORE or not ours or not theirs:
        return _load(paths[0]), _load(paths[1])
    if ours not in paths and theirs not in paths:
        a, b = map(_load, paths)
        if not elided_constants(a) and not elided_constants(b):
            return a, b
    return _load(ours), _load(theirs)


def _load(path: Path) -> Module:
    module = formats.load(path)
    verify(module)
    return module
