"""The stand-in for an instruction that a newer XLA wrote, and that we do not understand."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from hlo_tools.ir.op import Op, Trait, attributes
from hlo_tools.ir.shapes import Shape

if TYPE_CHECKING:
    from hlo_tools.ir.graph import Computation

_WORD = r'"(?:[^"\\]|\\.)*+"|[^%\s,{}()\[\]=:"]++(?!\s*=)'  # a whole string, or a word that is no key


class KeptAttribute(NamedTuple):
    """An attribute as it was written. If it names computations, `callees` holds them, in the order of `text`."""

    name: str
    text: str
    callees: tuple[Computation, ...] = ()
    callee_spans: tuple[tuple[int, int], ...] = ()  # where `text` has their names

    @staticmethod
    def read(name: str, text: str, computations: Mapping[str, Computation]) -> KeptAttribute:
        """Any word of the value, at any depth, may name one of the computations."""
        found = [word for word in re.finditer(_WORD, text) if word[0] in computations]
        return KeptAttribute(name, text, tuple(computations[x[0]] for x in found), tuple(x.span() for x in found))

    @staticmethod
    def listing(name: str, callees: Sequence[Computation]) -> KeptAttribute:
        places = {str(position): callee for position, callee in enumerate(callees)}
        return KeptAttribute.read(name, "{" + ", ".join(f"%{place}" for place in places) + "}", places)

    @property
    def current_text(self) -> str:
        """With the names that the callees have now."""
        text = self.text
        for callee, (start, end) in reversed(list(zip(self.callees, self.callee_spans, strict=True))):
            text = text[:start] + callee.name + text[end:]
        return text


@attributes
class Unknown(Op):
    """An unknown opcode, or a known one with an unknown attribute, which may change all that it means.

    It is of no other op's class, so no rule matches it. It counts as having a side effect and as observing layouts,
    so no pass folds, merges, moves or drops it.
    """

    name: str  # the opcode
    known: Op | None = None  # what the opcode and the other attributes make, if those are known
    kept: tuple[KeptAttribute, ...] = ()
    nearest: str | None = None  # a hint from a reader whose known words are not HLO's

    traits = Trait.SIDE_EFFECT | Trait.OBSERVES_LAYOUT

    def __post_init__(self) -> None:
        """Other ops have these two from their class."""
        calling = [attribute.name for attribute in self.kept if attribute.callees]
        object.__setattr__(self, "opcode", self.name)
        object.__setattr__(self, "callee_fields", (*(self.known.callee_fields if self.known else ()), *calling))

    def check(self, result: Shape, *operands: Shape) -> None:
        pass

    @property
    def callees(self) -> tuple[Computation, ...]:
        return (*(self.known.callees if self.known else ()), *self._kept_callees)

    @property
    def stored_callees(self) -> tuple[Computation, ...]:
        return (*(self.known.stored_callees if self.known else ()), *self._kept_callees)

    @property
    def _kept_callees(self) -> tuple[Computation, ...]:
        return tuple(itertools.chain.from_iterable(attribute.callees for attribute in self.kept))

    def map_callees(self, change: Callable[[Computation], Computation]) -> Unknown:
        kept = tuple(attribute._replace(callees=tuple(map(change, attribute.callees))) for attribute in self.kept)
        return Unknown(self.name, self.known and self.known.map_callees(change), kept, self.nearest)


def known_part(op: Op) -> Op:
    """The op without its unknown attributes, for those who only write it out."""
    return op.known if isinstance(op, Unknown) and op.known else op
