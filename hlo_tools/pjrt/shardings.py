"""The extension by which a client learns how the partitioner has split each parameter and result."""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.ir.shapes import Shape
from hlo_tools.ir.sharded_shapes import leaf_tilings
from hlo_tools.pjrt.entries import entry
from hlo_tools.pjrt.executables import Strings, answer_strings, executable_at
from hlo_tools.pjrt.records import Record
from hlo_tools.pjrt.wire import field
from hlo_tools.sharding.forms import TileAssignment, Uniform
from hlo_tools.sharding.sharding import Sharding
from hlo_tools.sharding.tiling import Tiling

_TYPES = {"replicated": 0, "tiled": 3, "manual": 4, "unreduced": 6}  # those of OpSharding


def _op_sharding(tiling: Tiling | None) -> bytes:
    """An OpSharding message. A maximal value is reported as replicated, since every device computes it."""
    form = TileAssignment.of(tiling).canonical() if tiling else Uniform("replicated")
    if isinstance(form, Uniform):
        return field(1, _TYPES[form.kind])
    sizes, order, last = form
    lists = {1: [_TYPES["tiled"]], 3: list(sizes)}
    lists |= {4: list(order)} if isinstance(order, tuple) else {9: list(order.dims), 10: list(order.transposition)}
    lists |= {6: [1]} if last == ("replicated",) else {8: [_TYPES[kind] for kind in last]}
    return b"".join(field(number, value) for number, values in lists.items() for value in values)


def _answer(args: Record, shardings: Sequence[Sharding], shapes: Sequence[Shape]) -> None:
    pairs, devices = zip(shardings, shapes, strict=True), executable_at(args.executable).partitions
    tilings = [x for sharding, shape in pairs if any(shape.leaves()) for x in leaf_tilings(sharding, shape, devices)]
    messages = {tiling: _op_sharding(tiling) for tiling in set(tilings)}
    answer_strings(args, [messages[tiling] for tiling in tilings])


@entry("Shardings_OfParameters", Strings)
def _parameter_shardings(args: Record) -> None:
    args.count = args.addresses = 0
    if split := executable_at(args.executable).partitioning:
        _answer(args, split.parameters, split.signature.parameters)


@entry("Shardings_OfResults", Strings)
def _result_shardings(args: Record) -> None:
    args.count = args.addresses = 0
    loaded = executable_at(args.executable)
    if (split := loaded.partitioning) and loaded.results:
        _answer(args, [split.result], [split.signature.result])
    elif split:  # to XLA an empty tuple has one sharding
        answer_strings(args, [_op_sharding(None)])
        if not args.count:  # in XLA an empty tuple has one sharding, and the client counts on that
            answer_strings(args, [_op_sharding(None)])
