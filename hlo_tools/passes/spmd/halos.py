"""The halo exchange: each device gets the range of a split dimension that its part of the result depends on.

Ranges may have any length and lie anywhere, so this one exchange serves windows, slices, pads, concatenations,
reversals and uneven reshapes. All devices run one program, so what differs between them is looked up by position.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from hlo_tools.ir.attributes import PadDim, WindowDim
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.passes.spmd.halo_transfers import Transfer, covered, held_ranges, in_rounds, shares, transfers
from hlo_tools.passes.spmd.local_dimension import LocalDimension
from hlo_tools.passes.spmd.rules import reshard_operands
from hlo_tools.passes.spmd.shards import Shard, ShardBuilder
from hlo_tools.passes.spmd.strategies import ShardingStrategy, dimensions_with
from hlo_tools.sharding.factors import Role
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

_MOST_ROUNDS = 16  # of collective-permute, before one all-gather takes their place

# An array, and for each position where in the whole dimension it starts, and which of its elements are valid.
_Piece = tuple[LocalDimension, Sequence[int], Sequence[range]]


def reshard_for_halos(
    b: ShardBuilder, strategy: ShardingStrategy, operands: Sequence[Shard], fetched: Collection[int]
) -> list[Shard]:
    """As `reshard_operands`, but a `fetched` operand stays whole where it is whole, and needs no halo there."""
    tilings = list(strategy.operands)
    for number in fetched:
        x = operands[number]
        for d in dimensions_with(Role.SHIFTED, strategy, number):
            if x.recompute or x.tiling.splits[d].is_whole:
                tilings[number] = tilings[number].with_split(d, Split.whole(b.devices))
    return reshard_operands(b, strategy._replace(operands=tuple(tilings)), operands)


class HaloExchange:
    """Changes `local`, one dimension at a time, from a device's shard to what the device needs.

    `work` says how the work is split. The shard is split likewise, or else is whole.
    """

    def __init__(self, b: ShardBuilder, x: Shard, work: Tiling) -> None:
        self.b, self.x, self.work, self.local = b, x, work, x.local

    def fetch(self, d: int, needed: Sequence[range], fill: Instruction | None = None) -> None:
        """Position p gets the elements `needed[p]`. Those outside the array come from `fill`, a scalar or an array."""
        x, size = LocalDimension(self.b, self.local, d, self.work.splits[d]), self.x.dims[d]
        pieces = [_whole(x, size)] if self.x.tiling.splits[d].is_whole else self._exchanged(x, size, needed)
        for piece, origins, held in pieces:
            fill = piece.laid_over(fill, origins, held, needed)
        assert fill is not None
        self.local = fill

    def fetch_dilated(self, d: int, needed: Sequence[range], dilation: int, fill: Instruction | None) -> PadDim:
        """As `fetch`, counting in the array spread out by `dilation`. Gives the padding that is left to apply."""
        elements = [range(ceil_div(part.start, dilation), ceil_div(part.stop, dilation)) for part in needed]
        self.fetch(d, elements, fill)
        phases = [-part.start % dilation if part else None for part in needed]
        spare = max(map(len, needed)) - (self.local.array.dims[d] - 1) * dilation - 1
        if len(distinct := {phase for phase in phases if phase is not None}) == 1:
            return PadDim(min(distinct), spare - min(distinct), dilation - 1)
        assert fill is not None
        line = LocalDimension(self.b, self.local, d, self.work.splits[d]).padded(
            fill, dilation, max(spare, 0), dilation - 1
        )
        starts = [None if phase is None else dilation - phase for phase in phases]
        self.local = line.shifted(starts, max(map(len, needed)))
        return PadDim(0, 0, 0)

    def slide(self, d: int, window: WindowDim, places: int, fill: Instruction | None) -> WindowDim:
        """Fetch what lies under the window at this device's output positions. Gives the window to apply to that."""
        needed = [covered(window, part) for part in shares(places, self.work.splits[d])]
        return with_padding(window, self.fetch_dilated(d, needed, window.lhs_dilate, fill))

    def _exchanged(self, x: LocalDimension, size: int, needed: Sequence[range]) -> list[_Piece]:
        """The device's own shard, and then what each round brings it."""
        held, moves = held_ranges(size, x.size, x.split.count), transfers(size, x.size, needed)
        rounds = in_rounds([move for move in moves if move.sender != move.receiver], _MOST_ROUNDS)
        if rounds is None or (len(rounds) > 2 and sum(len(first.elements) for first, *_ in rounds) >= size - x.size):
            return [_whole(x._replace(local=self.b.all_gather(x.local, x.d, self.work.groups(x.split))), size)]
        return [(x, [part.start for part in held], held), *(self._sent(x, moves) for moves in rounds)]

    def _sent(self, x: LocalDimension, moves: Sequence[Transfer]) -> _Piece:
        width, count = max(len(move.elements) for move in moves), x.split.count
        starts: list[int | None] = [None] * count
        origins, received = [0] * count, [range(0)] * count
        for sender, receiver, elements in moves:
            starts[sender] = start = min(elements.start - sender * x.size, x.size - width)
            origins[receiver], received[receiver] = sender * x.size + start, elements
        pairs = [(group[move.sender], group[move.receiver]) for group in self.work.groups(x.split) for move in moves]
        return x._replace(local=self.b.permute(x.shifted(starts, width), sorted(pairs))), origins, received


def _whole(x: LocalDimension, size: int) -> _Piece:
    return x, [0] * x.split.count, [range(size)] * x.split.count


def with_padding(window: WindowDim, padding: PadDim) -> WindowDim:
    return window._replace(low=padding.low, high=padding.high, lhs_dilate=padding.interior + 1)
