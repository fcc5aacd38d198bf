"""Who sends which elements to whom, so that each position of a split gets the range of a dimension that it needs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hlo_tools.ir.attributes import WindowDim
from hlo_tools.ir.sizes import ceil_div
from hlo_tools.sharding.splits import Split


class Transfer(NamedTuple):
    sender: int
    receiver: int
    elements: range  # counted in the whole dimension


def overlap(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def moved_by(part: range, distance: int) -> range:
    return range(part.start + distance, part.stop + distance)


def held_ranges(size: int, step: int, count: int) -> list[range]:
    """What each position holds of a dimension that is cut every `step` elements."""
    return [range(p * step, min((p + 1) * step, size)) for p in range(count)]


def shares(size: int, split: Split) -> list[range]:
    """The part of a dimension that each position holds."""
    return held_ranges(size, ceil_div(size, split.count), split.count)


def covered(window: WindowDim, places: range) -> range:
    """What the window covers at these output positions, counted from the first element of the dilated array."""
    if not places:
        return range(0)
    return range(places[0] * window.stride - window.low, places[-1] * window.stride - window.low + window.span)


def transfers(size: int, step: int, needed: Sequence[range]) -> list[Transfer]:
    """Position p needs `needed[p]`, which may reach outside the dimension. What it has already, it sends itself."""
    held = held_ranges(size, step, len(needed))
    return [
        Transfer(sender, receiver, overlap(inside, held[sender]))
        for receiver, wanted in enumerate(needed)
        if (inside := overlap(wanted, range(size)))
        for sender in range(inside[0] // step, inside[-1] // step + 1)
    ]


def in_rounds(moves: Sequence[Transfer], most: int) -> list[list[Transfer]] | None:
    """Rounds in which no position sends or receives twice. None if that takes more than `most`.

    A round costs as much as its widest transfer, so those of like width go together. Among them, those that go
    equally far do, which makes a window's halos one round to the left and one to the right.
    """
    rounds: list[tuple[set[int], set[int], list[Transfer]]] = [(set(), set(), []) for _ in range(most)]
    for move in sorted(moves, key=lambda move: (-len(move.elements), move.sender - move.receiver)):
        for senders, receivers, chosen in rounds:
            if move.sender not in senders and move.receiver not in receivers:
                senders.add(move.sender)
                receivers.add(move.receiver)
                chosen.append(move)
                break
        else:
            return None
    return [chosen for _, _, chosen in rounds if chosen]
