"""Point-to-point transfers: permutes, sends and recvs. A device that is no target gets zeros."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.ops.collectives import Permuting
from hlo_tools.ir.types import Array, Kind
from hlo_tools.runtime.distributed.devices import Device, Grid
from hlo_tools.runtime.distributed.groups import Mode, global_ids, listed_pairs, mode_of
from hlo_tools.runtime.distributed.transport import Payload
from hlo_tools.sharding.splits import Groups


@lru_cache(4096)
def _peers(pairs: Groups, mode: Mode, grid: Grid, device: int) -> tuple[list[int], list[int]]:
    """A device's sources and its targets."""
    found = global_ids(pairs, mode, grid)
    return [a for a, b in found if b == device], [b for a, b in found if a == device]


def permute(instr: Instruction[Permuting], key: str, name: str, device: Device, arrays: Sequence[Array]) -> Payload:
    op = instr.op
    if op.slice_sizes:
        return _permute_slices(instr, key, name, device, arrays)
    sources, targets = _peers(op.source_target_pairs, mode_of(op, device.grid), device.grid, device.id)
    received = device.exchange(key, name, dict.fromkeys(targets, arrays), sources)
    return received[0] if received else list(map(np.zeros_like, arrays))


class _PermutedSlice(NamedTuple):
    array: int
    read: tuple[Any, ...]
    write: tuple[Any, ...]


def _permute_slices(
    instr: Instruction[Permuting], key: str, name: str, device: Device, arrays: Sequence[Array]
) -> Payload:
    """Each pair moves all slices, unless pairs repeat a device: then its nth pair reads, or writes, the nth slice."""
    pairs, slices = instr.op.source_target_pairs, _slices(instr, arrays)
    sources, targets = _peers(pairs, mode_of(instr.op, device.grid), device.grid, device.id)
    if max(len(sources), len(targets)) > len(slices):
        raise HloError(f"device {device.id} is in more pairs than there are slices")
    if all(len(set(ends)) == len(pairs) for ends in zip(*pairs, strict=True)):
        sources, targets = sources * len(slices), targets * len(slices)
    payloads: dict[int, list[Array]] = {target: [] for target in targets}
    for target, part in zip(targets, slices, strict=False):
        payloads[target].append(arrays[part.array][part.read])
    senders = list(dict.fromkeys(sources))
    received = dict(zip(senders, map(iter, device.exchange(key, name, payloads, senders)), strict=True))
    count = len(instr.operands[0].shape.arrays())
    results = [x.copy() for x in arrays[count : 2 * count]]
    for source, part in zip(sources, slices, strict=False):
        piece, place = next(received[source]), results[part.array][part.write]
        if (piece.dtype, piece.shape) != (place.dtype, place.shape):
            raise HloError(f"a slice from device {source} differs in shape from the one that it is to replace")
        place[...] = piece
    return results


def _slices(instr: Instruction[Permuting], arrays: Sequence[Array]) -> list[_PermutedSlice]:
    """Each input has an output, and one or more lists of offsets into both. `slice_sizes` follows those in order."""
    inputs, outputs, *offsets = (x.shape.arrays() for x in instr.operands)
    count, listed = len(inputs), iter(arrays[len(inputs) + len(outputs) :])
    reads, writes = ([n for _ in leaves for n in next(listed).ravel().tolist()] for leaves in offsets)
    sizes = instr.op.slice_sizes
    unsuited = HloError("its slice_sizes, offsets, inputs and outputs do not suit one another")
    if not count or len(outputs) != count or len(sizes) % count or {len(reads), len(writes)} != {sum(map(len, sizes))}:
        raise unsuited
    if any(x.type.kind not in Kind.INTEGER for leaves in offsets for x in leaves):
        raise unsuited
    slices, at = [], 0
    for number, size in enumerate(sizes):
        array = number * count // len(sizes)
        x, output = arrays[array], arrays[count + array]
        if x.dtype != output.dtype or not _fits(size, x) or not _fits(size, output):
            raise unsuited
        starts = slice(at, at := at + len(size))
        slices.append(_PermutedSlice(array, _window(x, reads[starts], size), _window(output, writes[starts], size)))
    return slices


def _fits(sizes: Sequence[int], x: Array) -> bool:
    return len(sizes) == x.ndim and all(0 <= n <= m for n, m in zip(sizes, x.shape, strict=True))


def _window(x: Array, starts: Sequence[int], sizes: Sequence[int]) -> tuple[Any, ...]:
    """Clamped, as that of a dynamic slice is. The ellipsis keeps even a scalar an array."""
    firsts = [min(max(int(start), 0), dim - size) for start, dim, size in zip(starts, x.shape, sizes, strict=True)]
    return *(slice(first, first + size) for first, size in zip(firsts, sizes, strict=True)), ...


def _channel(instr: Instruction[ops.Transfer]) -> Callable[[Device], tuple[list[int], list[int]]]:
    """Without pairs, a channel joins a send and a recv of the same device."""
    if (pairs := listed_pairs(instr)) is None:
        return lambda device: ([device.id], [device.id])
    return lambda device: _peers(pairs, mode_of(instr.op, device.grid), device.grid, device.id)


def sender(instr: Instruction[ops.Send]) -> Callable[[Device, Sequence[Array]], Payload]:
    """A send never waits. The nth on a channel between two devices meets the nth recv there."""
    peers = _channel(instr)

    def send(device: Device, arrays: Sequence[Array]) -> Payload:
        for target in peers(device)[1]:
            device.begin(f"{instr.op.channel_id} {device.id}>{target}", f"send %{instr.name}", {target: arrays}, ())
        return [*arrays, np.zeros((), np.uint32)]

    return send


def receiver(instr: Instruction[ops.Recv]) -> Callable[[Device, Sequence[Array]], Payload]:
    """The context of a recv is a handle, by which its done finds it even in a later iteration of a loop."""
    peers, data = _channel(instr), instr.shape.at((0,))

    def receive(device: Device, arrays: Sequence[Array]) -> Payload:
        zeros = [np.zeros(np.maximum(leaf.dims, 0).astype(int), leaf.type.dtype) for leaf in data.arrays()]
        pending = [
            device.begin(f"{instr.op.channel_id} {source}>{device.id}", f"recv %{instr.name}", {}, [source])
            for source in peers(device)[0]
        ]

        def finish() -> Payload:
            if pending and device.id in pending[0].sources and not device.has_all(pending[0]):
                hint = "name the devices, as in frontend_attributes={_xla_send_recv_source_target_pairs={{0,1}}}"
                raise UnsupportedError("it needs a second device, or an earlier send on its channel", hint=hint)
            payload = device.finish(pending[0])[0] if pending else zeros
            if [(x.dtype, x.shape) for x in payload] != [(x.dtype, x.shape) for x in zeros]:
                raise HloError(f"recv %{instr.name} expects {data}, but device {pending[0].sources[0]} sent otherwise")
            return payload

        return [*zeros, np.array(device.hold(finish), np.uint32)]

    return receive
