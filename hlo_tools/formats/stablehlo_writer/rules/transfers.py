"""Feeds and point-to-point transfers.

HLO starts a transfer and then waits for it, where StableHLO has one operation. That stands where the send starts and
where the receive ends, so that a device which starts both before it waits still sends first.
"""

from __future__ import annotations

import re

from hlo_tools.errors import UnsupportedError
from hlo_tools.formats.stablehlo_writer.rules.collectives import BETWEEN_DEVICES, FROM_HOST, TO_HOST, channel_handle
from hlo_tools.formats.stablehlo_writer.site import Site, Value, writes
from hlo_tools.formats.stablehlo_writer.syntax import Attributes, boolean, bracketed, matrix, string
from hlo_tools.ir import ops
from hlo_tools.ir.entries import frontend_text, frontend_values
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import TOKEN

_PAIRS = "_xla_send_recv_source_target_pairs"


def _transfer(site: Site, start: Instruction, host_type: int) -> tuple[Attributes, str]:
    """The properties, and those frontend attributes of the send or recv that are not among them."""
    op, frontend = site.instr.op, frontend_values(start.frontend_attributes)
    pairs = []
    if re.fullmatch(r"\{(\{\d+,\d+\},?)+\}", written := "".join(frontend.get(_PAIRS, "").split()), re.ASCII):
        pairs = re.findall(r"(\d+),(\d+)", written)
        del frontend[_PAIRS]
    type = host_type if op.is_host_transfer else BETWEEN_DEVICES
    properties = {
        "channel_handle": channel_handle(site, op.channel_id or None, type),
        "is_host_transfer": boolean(op.is_host_transfer),
        "source_target_pairs": matrix(pairs, 2) if pairs else None,
    }
    return properties, frontend_text(frontend)


def _under_way(site: Site, known: list[Value], token: Value) -> list[Value]:
    """(data, context, token). Zeros stand for what is not known, where more than the matching done may see it."""
    shapes = site.shapes[len(known) : -1]
    if [user.opcode for user in site.instr.users] == [f"{site.instr.opcode}-done"]:
        return [*known, *[token] * len(shapes), token]
    return [*known, *(token if shape is TOKEN else site.zeros(shape) for shape in shapes), token]


@writes(ops.Send)
def send(op: ops.Send, site: Site) -> list[Value]:
    properties, frontend = _transfer(site, site.instr, TO_HOST)
    (token,) = site.narrowed([-1], frontend).generic("send", properties, operands=_data(site))
    return _under_way(site, site.inputs[0], token)


@writes(ops.SendDone)
def send_done(op: ops.SendDone, site: Site) -> list[Value]:
    return site.operands[-1:]


@writes(ops.Recv)
def recv(op: ops.Recv, site: Site) -> list[Value]:
    return _under_way(site, [], site.operands[0])


@writes(ops.RecvDone)
def recv_done(op: ops.RecvDone, site: Site) -> list[Value]:
    properties, frontend = _transfer(site, _start_of(site), FROM_HOST)
    return _received(site, "recv", properties, frontend)


def _start_of(site: Site) -> Instruction:
    """The recv of a recv-done. If it comes through a loop's state, their channel connects them."""
    done, direct = site.instr, site.instr.operands[0]
    if isinstance(direct.op, ops.Recv):
        return direct
    return site.writer.receives.get(done.op.channel_id, done)


@writes(ops.Infeed)
def infeed(op: ops.Infeed, site: Site) -> list[Value]:
    arrays = site.instr.shape.arrays()
    layouts = bracketed(bracketed(x.minor_to_major) for x in arrays) if any(x.layout for x in arrays) else None
    return _received(site, "infeed", {"infeed_config": string(op.infeed_config), "layout": layouts})


@writes(ops.Outfeed)
def outfeed(op: ops.Outfeed, site: Site) -> list[Value]:
    return site.generic("outfeed", {"outfeed_config": string(op.outfeed_config)}, operands=_data(site))


def _data(site: Site) -> list[Value]:
    """The arrays to send, and the token. XLA feeds a token where the data is empty, but StableHLO just has none."""
    data, token = site.inputs
    return [x for x in data if x.shape is not TOKEN] + token


def _received(site: Site, name: str, properties: Attributes, frontend: str | None = None) -> list[Value]:
    if any(array.dynamic for array in site.instr.shape.arrays()):
        raise UnsupportedError(f"StableHLO's {name} gives only static shapes")
    arrays = [n for n, shape in enumerate(site.shapes) if shape is not TOKEN]
    *data, token = site.narrowed([*arrays, -1], frontend).generic(name, properties, operands=site.operands[-1:])
    rest = iter(data)
    return [token if shape is TOKEN else next(rest) for shape in site.shapes]
