"""Shape refinement: replacing each `?` of a written type by the size that the operands give.

It happens while a module is read. The entry's arguments get their sizes first. Then each operation infers its result,
size arithmetic folds to constants, and each function is read anew for each combination of sizes that it is called with.
"""

from __future__ import annotations

import re

from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape

_SYMBOLIC = re.compile(r"tensor<(?:\d++x)*+\?x[^,>]*+>")


def needs_refinement(text: str) -> bool:
    """Other texts are read one to one, with nothing folded."""
    return "jax.global_constant" in text or "shape_assertion" in text or bool(_SYMBOLIC.search(text))


def is_symbolic(shape: Shape) -> bool:
    return any(UNBOUNDED in array.dims for array in shape.arrays())


def refined(written: Shape, found: Shape) -> Shape:
    """The written shape, with the found sizes for those that it leaves open. Any conflict is for the caller to see."""
    if isinstance(written, TupleShape) and isinstance(found, TupleShape):
        same_length = len(written.elements) == len(found.elements)
        return TupleShape(map(refined, written.elements, found.elements)) if same_length else written
    if not isinstance(written, ArrayShape) or not isinstance(found, ArrayShape) or written.rank != found.rank:
        return written
    sources = [found if size == UNBOUNDED else written for size in written.dims]
    dims = [source.dims[d] for d, source in enumerate(sources)]
    return ArrayShape(written.type, dims, written.layout, tuple(x.is_dynamic(d) for d, x in enumerate(sources)))
