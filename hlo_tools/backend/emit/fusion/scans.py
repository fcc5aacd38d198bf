"""The arithmetic of a scan (a cumulative reduction), in whatever order its kernel visits the elements."""

from __future__ import annotations

import math

from hlo_tools.analysis.scans import scan_of
from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.elements import Element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.types import C64, C128, F32, F64


class ScanArithmetic:
    """The array is seen as [outer, length, inner], and is accumulated in `type`."""

    def __init__(self, body: Computation, hero: Instruction) -> None:
        scan, dims = scan_of(hero), hero.array.dims
        assert scan is not None
        self.body, self.hero, self.scan = body, hero, scan
        d, monoid = scan.dimension, scan.monoid
        self.outer, self.length, self.inner = math.prod(dims[:d]), dims[d], math.prod(dims[d + 1 :])
        self.type = monoid.type if monoid else hero.array.type
        if monoid and isinstance(monoid.op, ops.Add):  # the rounding error of a running sum grows with its length
            self.type = {F32: F64, C64: C128}.get(hero.array.type, self.type)

    def widened(self, e: Emitter, x: Element) -> Element:
        return arithmetic.convert(e.b, x, self.hero.array.type, self.type)

    def narrowed(self, e: Emitter, x: Element) -> Element:
        return arithmetic.convert(e.b, x, self.type, self.hero.array.type)

    def extended(self, e: Emitter, carry: Element, terms: Element) -> Element:
        """Combine `carry` with terms that come after it in the direction of the scan."""
        if (monoid := self.scan.monoid) is not None:
            return arithmetic.apply(e.b, monoid.op, self.type, [self.type] * 2, [carry, terms])
        in_order = [terms, carry] if self.scan.is_reverse else [carry, terms]
        return e.call(self.hero.op.to_apply, in_order)[0]
