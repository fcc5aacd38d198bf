"""Patches: the part of the padded image that a block of pixels reads, laid out so that each tap reads whole vectors.

A patch is a stack of planes, and a plane has a position for each pixel of the block. The product number `k` of the
pixel at position `p` reads element `offsets[k] + p`, so vectors run on from one row of pixels to the next.

Along a dimension without a halo each tap has a plane of its own, as in im2col. Along one with a halo the taps share a
longer plane, or one for each phase of a stride. The halo of the outermost dimension is free (Cho and Brand's MEC).
That of an inner one leaves gaps between the rows of pixels, whose sums are computed and dropped.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from hlo_tools.analysis.affine import Index, Point, Var, flattened, strides_of, weighted_sum
from hlo_tools.analysis.contractions import Contraction, loops_in, substituted
from hlo_tools.backend.cpu.contraction.blocks import CacheBlock, LoopValues
from hlo_tools.backend.cpu.nest import emit_default_nest
from hlo_tools.backend.emit.elements import number_element
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.ir.sizes import ceil_div, round_up


class PatchDim(NamedTuple):
    """It runs along dimension `d` of the image, in steps of `step`."""

    d: int
    step: int
    size: int


class _Taps(NamedTuple):
    """Tap `t` reads plane `t * step % period` of dimension `plane`, `t * step // period` further along `pixel`."""

    plane: int
    pixel: Var | None
    step: int
    period: int


class Patch:
    def __init__(self, c: Contraction, block: CacheBlock, halos: int, lanes: int) -> None:
        self.contraction, self.block, self.lanes = c, block, lanes
        where = {loop: (d, index.terms[loop]) for d, index in enumerate(c.lhs.point) for loop in loops_in((index,))}
        self.pixels = {loop: PatchDim(*where[loop], extent) for loop, extent in block.extents.items() if extent > 1}
        self.planes: list[PatchDim] = []
        self._taps: dict[Var, _Taps] = {}
        shared = {self.pixels[loop].d: loop for loop in windowed_loops(c, block)[:halos]}
        for loop in c.k:
            d, dilation = where[loop]
            self._add_taps(loop, PatchDim(d, dilation, loop.size), shared.get(d))
        sizes = [dim.size for dim in self.pixels.values()]
        self.strides = dict(zip(self.pixels, strides_of(sizes), strict=True))
        self.plane_size, self.plane_count = math.prod(sizes), math.prod(dim.size for dim in self.planes)
        # From the first pixel to the last, with the gaps.
        self.positions = 1 + sum((block.extents[loop] - 1) * stride for loop, stride in self.strides.items())
        # The last vector of the last tap stays inside its plane. An odd number of vectors uses every cache set.
        self.pitch = (ceil_div(self.plane_size + -self.positions % lanes, lanes) | 1) * lanes

    def _add_taps(self, loop: Var, separate: PatchDim, pixel: Var | None) -> None:
        if pixel is None:
            self._taps[loop] = _Taps(len(self.planes), None, 1, loop.size)
            self.planes.append(separate)
            return
        along = self.pixels[pixel]
        unit = math.gcd(along.step, separate.step)
        step, period = separate.step // unit, along.step // unit
        last = (loop.size - 1) * step
        self._taps[loop] = _Taps(len(self.planes), pixel, step, period)
        self.planes.append(PatchDim(separate.d, unit, min(period, last + 1)))
        self.pixels[pixel] = along._replace(size=along.size + last // period)

    @property
    def size(self) -> int:
        return self.plane_count * self.pitch

    @property
    def sums_pitch(self) -> int:
        """The length of one feature's row of sums."""
        return round_up(self.positions, self.lanes)

    def position(self, steps: LoopValues) -> Index:
        """Of the pixel that lies this many iterations of each loop into the block."""
        return weighted_sum((steps[loop] for loop in self.strides), self.strides.values())

    def offsets(self) -> list[int]:
        """For each product of a pixel, in the order of the loops of K."""
        offsets, plane_strides = [0], strides_of([dim.size for dim in self.planes])
        for loop, (plane, pixel, step, period) in self._taps.items():
            across, along = plane_strides[plane] * self.pitch, self.strides[pixel] if pixel else 0
            own = [tap * step % period * across + tap * step // period * along for tap in range(loop.size)]
            offsets = [offset + x for offset in offsets for x in own]
        return offsets

    def allocate(self, e: Emitter, *, has_spare_lanes: bool) -> Array:
        """Nothing uses the sums of the lanes past a plane's end, but a subnormal there could slow the whole vector."""
        type = self.contraction.accumulator
        array = Array(e.b.scratch(self.size * type.itemsize), type, (self.plane_count, self.pitch))
        if has_spare_lanes:
            first = self.plane_size // self.lanes
            with e.loop(self.plane_count) as plane, e.loop(self.pitch // self.lanes - first) as vector:
                e.store(
                    array, (plane, (vector + first) * self.lanes + e.lanes(self.lanes)), number_element(e.b, type, 0)
                )
        return array

    def fill(self, e: Emitter, array: Array, origin: LoopValues) -> None:
        """`origin` has the first iteration of every loop."""
        image, dims, count = self.contraction.lhs, [*self.planes, *self.pixels.values()], len(self.planes)
        corner, sizes = substituted(image.point, origin), [dim.size for dim in dims]

        def stores(point: Point) -> list[ElementStore]:
            source = list(corner)
            for dim, index in zip(dims, point, strict=True):
                source[dim.d] += index * dim.step
            at = flattened(point[:count], sizes[:count]), flattened(point[count:], sizes[count:])
            return [ElementStore(image.instr, tuple(source), array, at)]

        emit_default_nest(e, sizes, stores)


def windowed_loops(c: Contraction, block: CacheBlock) -> list[Var]:
    """The loops of pixels that move within the block and whose window has several taps, the outermost first."""
    tapped = {loop for index in c.lhs.point if not index.vars.isdisjoint(c.k) for loop in index.vars}
    return [loop for loop, extent in block.extents.items() if extent > 1 and loop in tapped]
