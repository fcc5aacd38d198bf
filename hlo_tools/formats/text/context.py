"""What the computations of one module share while it is read: names, values read before, and the limits."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

from hlo_tools.errors import HloError, Source
from hlo_tools.formats.limits import MAX_NESTING, MAX_RANK
from hlo_tools.formats.text import lexer
from hlo_tools.formats.text.lexer import TextError, Token
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.op import Op
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape

_MAX_INFERRED_PARTS = 1 << 20
_LEVELS_ON_A_STACK = 16

_T = TypeVar("_T")


def _on_new_thread(work: Callable[[], _T]) -> _T:
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Context:
    def __init__(self, source: Source) -> None:
        self.source = source
        self.computations: list[Computation] = []
        self.named: dict[str, Computation] = {}
        self.values: dict[tuple[object, str], Any] = {}
        self.ops: dict[tuple[object, ...], Op] = {}
        self.depth = 0
        self.has_unknowns = False
        self.extents: dict[Shape, tuple[int, int]] = {}

    def nested(self, things: str, position: int, read: Callable[[], _T]) -> _T:
        """Python's limit on recursion is the whole process's to set, but each thread has a count of its own."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise lexer.too_deep(things, position)
        value = read() if self.depth % _LEVELS_ON_A_STACK else _on_new_thread(read)
        self.depth -= 1
        return value

    def check_inferred(self, shape: Shape, call: Token) -> None:
        """A shape that is not written can outgrow any text: each `tuple(x, x)` doubles it."""
        depth, parts = self._extent(shape)
        if depth > MAX_NESTING:
            raise lexer.too_deep("tuples", call.start)
        if parts > _MAX_INFERRED_PARTS:
            raise call.error(f"this tuple has more than {_MAX_INFERRED_PARTS} parts")
        if isinstance(shape, ArrayShape) and shape.rank > MAX_RANK:
            raise call.error(f"the result has {shape.rank} dimensions, but the limit is {MAX_RANK}")

    def _extent(self, shape: Shape) -> tuple[int, int]:
        """How deep a shape's tuples nest, and how many parts it has."""
        if isinstance(shape, TupleShape) and shape not in self.extents:
            inner = [self._extent(element) for element in shape.elements]
            self.extents[shape] = 1 + max((depth for depth, _ in inner), default=0), 1 + sum(n for _, n in inner)
        return self.extents.get(shape, (0, 1))

    def read(self, reader: Callable[[str], Any], text: str, start: int) -> Any:
        """What a reader makes of the text at `start`. Each distinct text is read once."""
        value = self.values.get((reader, text))
        if value is None:
            try:
                value = self.values[reader, text] = reader(text)
            except TextError as error:
                raise error.shifted(start) from None
            except HloError as error:
                raise TextError(error.message, start, start + len(text), hint=error.hint) from None
        return value
