"""The arrays that a nest streams through: software prefetch, and non-temporal stores.

The processor's own prefetcher stops at each page, fetches little for stores, and rests while a row that is in the cache
is visited again. A prefetch never faults, so it may point beyond its array.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from hlo_tools.analysis.accesses import Access
from hlo_tools.analysis.affine import Index, Var, flattened
from hlo_tools.backend.emit.elements import Element, to_stored
from hlo_tools.backend.emit.fusion.emitter import Emitter
from hlo_tools.backend.emit.fusion.indexing import MAX_SHUFFLED_STRIDE, Array
from hlo_tools.backend.emit.fusion.iteration_space import ElementStore
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64
from hlo_tools.backend.target import CACHE_LINE_BYTES
from hlo_tools.ir import ops

_MOST_READS_OF_A_STREAM = 8  # of each element; an array that is read more often is likely to be in the cache
_MOST_PREFETCHED_STREAMS = 16
_LEAST_RUN = 4  # times the distance; in a shorter run of memory, too many prefetches fall beyond the end


class Stream(NamedTuple):
    array: Array
    offset: Index


def _is_streamed(access: Access, points: int) -> bool:
    """Whether it reads an operand that is not reused much in a nest with that many points."""
    return isinstance(access.instr.op, ops.Parameter) and access.instr.array.size * _MOST_READS_OF_A_STREAM > points


def read_streams(e: Emitter, accesses: Iterable[Access], points: int) -> list[Stream]:
    streamed = (x for x in accesses if _is_streamed(x, points) and all(map(e.is_bound, x.offset.vars)))
    return [Stream(e.operand(x.instr), x.offset) for x in streamed]


def written_stream(store: ElementStore) -> Stream:
    return Stream(store.to, flattened(store.at, store.to.dims))


def prefetch(e: Emitter, streams: Iterable[Stream], indices: Sequence[Index], distance: int) -> None:
    """Fetch the lines that lie `distance` bytes after one vector of each stream. `indices` are the open loops'."""
    lanes = e.lanes(e.lanes_at(tuple(indices)))
    variables = [var for index in reversed(indices) for var in _finest_first(index - lanes)]
    for array, offset in _leading(streams)[:_MOST_PREFETCHED_STREAMS]:
        stride, itemsize = sum(offset.stride(lane) or 0 for lane in lanes.vars), array.type.itemsize
        span = stride * (lanes.high + 1)
        if 0 < stride <= MAX_SHUFFLED_STRIDE and _run(offset, span, variables) * itemsize >= _LEAST_RUN * distance:
            pointer, _ = e.address(array, offset - lanes * stride)
            for line in range(0, span * itemsize, CACHE_LINE_BYTES):
                e.b.prefetch(
                    e.b.offset(pointer, distance + line), write=not array.invariant
                )  # only operands are invariant


def _finest_first(index: Index) -> list[Var]:
    return sorted((x for x in index.terms if isinstance(x, Var) and index.terms[x] > 0), key=index.terms.__getitem__)


def _leading(streams: Iterable[Stream]) -> list[Stream]:
    """Of those that keep a fixed distance, as a stencil's reads do, only the one that is furthest ahead."""
    ordered = sorted(streams, key=lambda x: x.offset.constant)
    return list({(x.array, x.offset - x.offset.constant): x for x in ordered}.values())


def _run(offset: Index, span: int, variables: Iterable[Var]) -> int:
    """Through how many elements the loops go without a large jump. One iteration covers `span`."""
    for var in variables:
        stride = offset.stride(var)
        if stride is None or not 0 <= stride < 2 * span:
            break
        span = max(span, stride * var.size)
    return span


def store_nontemporal(e: Emitter, store: ElementStore, element: Element) -> None:
    """It bypasses the caches, and so need not read the line first. Any but whole lines are stored as usual."""
    b, (array, offset), count = e.b, written_stream(store), e.lanes_at(store.at)
    pointer, varying = e.address(array, offset)
    if len(element) > 1 or count * array.type.itemsize % CACHE_LINE_BYTES or varying != e.lanes(count):
        e.store(array, store.at, element)
        return
    vector = b.splat(to_stored(b, array.type, element[0]), count)
    misalignment = b.cast("ptrtoint", pointer, I64) & CACHE_LINE_BYTES - 1
    with b.when(b.compare("eq", misalignment, 0)):
        b.store_nontemporal(pointer, vector, CACHE_LINE_BYTES)
    with b.when(b.compare("ne", misalignment, 0)):
        b.store(pointer, vector)


def fence_nontemporal_stores(b: LoopBuilder) -> None:
    """On x86, the release with which a task reports its end need not order them."""
    if b.target.triple.startswith("x86_64"):
        b.call("llvm.x86.sse.sfence")
