"""The minimum cut of a hypergraph or a weighted graph, by maximum flow."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence


def source_side(
    count: int, nets: Sequence[Collection[int]], sources: Iterable[int], sinks: Collection[int]
) -> set[int]:
    """Of `count` nodes, a set with all sources and no sink that splits as few nets as any can; the least such set.

    Each net becomes an edge of capacity 1, which any of its nodes can enter and leave without limit.
    """
    unlimited = len(nets) + 1
    room: list[dict[int, int]] = [{} for _ in range(count + 2 * len(nets))]
    for number, net in enumerate(nets):
        way_in, way_out = count + 2 * number, count + 2 * number + 1
        room[way_in][way_out] = 1
        for node in net:
            room[node][way_in] = room[way_out][node] = unlimited
    cut_off: set[int] = set()  # no more flow can get from these to a sink, now or later
    for source in sources:
        while source not in cut_off:
            _push(room, source, sinks, cut_off)
    return {node for node in cut_off if node < count}


def weighted_source_side(
    edges: Mapping[tuple[Hashable, Hashable], int], source: Hashable, sink: Hashable
) -> set[Hashable]:
    """The least set of nodes with the source and without the sink whose outgoing edges weigh as little as can be."""
    nodes = list(dict.fromkeys([source, sink, *(node for edge in edges for node in edge)]))
    numbers = {node: number for number, node in enumerate(nodes)}
    room: list[dict[int, int]] = [{} for _ in nodes]
    for (tail, head), weight in edges.items():
        room[numbers[tail]][numbers[head]] = weight
    cut_off: set[int] = set()
    while not cut_off:
        _push(room, 0, (1,), cut_off)
    return {nodes[number] for number in cut_off}


def _push(room: list[dict[int, int]], source: int, sinks: Collection[int], cut_off: set[int]) -> None:
    """Send what fits to the nearest sink. If none can be reached, all that can be is cut off."""
    previous, queue = {source: source}, deque([source])
    while queue:
        if (node := queue.popleft()) in sinks:
            path = []
            while node != source:
                path.append((previous[node], node))
                node = previous[node]
            flow = min(room[before][after] for before, after in path)
            for before, after in path:
                room[before][after] -= flow
                room[after][before] = room[after].get(before, 0) + flow
            return
        for after, left in room[node].items():
            if left and after not in previous and after not in cut_off:
                previous[after] = node
                queue.append(after)
    cut_off.update(previous)
