"""From the shardings of GSPMD and of Shardy to those of HLO."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.meshes import read_shardings
from hlo_tools.formats.stablehlo.site import ModuleContext
from hlo_tools.ir.shapes import Shape, TupleShape
from hlo_tools.sharding.sharding import REPLICATED, Sharding
from hlo_tools.sharding.shardy import to_gspmd


def sharding_of(
    context: ModuleContext, carriers: Sequence[Attributes], shape: Shape, manual_axes: frozenset[str] = frozenset()
) -> Sharding | None:
    """From the attributes of one value, or from those of each part of a tuple."""
    listed = [_listed(context, attributes, manual_axes) for attributes in carriers]
    if not any(listed):
        return None
    parts = [part for found in listed for part in found or [REPLICATED]]
    if len(parts) == 1 or not isinstance(shape, TupleShape):
        return parts[0]
    return Sharding.tuple_of(parts)


def _listed(context: ModuleContext, attributes: Attributes, manual_axes: frozenset[str]) -> list[Sharding]:
    if "mhlo.sharding" in attributes and (text := attributes.string("mhlo.sharding")):
        from hlo_tools.formats.text.shardings import read_sharding

        return [read_sharding(text) if text.startswith("{") and text.endswith("}") else _serialized(text)]
    if "sdy.sharding" in attributes:
        return [to_gspmd(x, manual_axes) for x in read_shardings(context.mesh, attributes.raw("sdy.sharding"))]
    return []


@lru_cache(1 << 10)
def _serialized(content: str) -> Sharding:
    """JAX writes a long list of devices as the bytes of an OpSharding."""
    from google.protobuf.message import DecodeError

    from hlo_tools.formats.proto import schema, shardings

    try:
        message = schema.message_class("OpSharding").FromString(content.encode("utf-8", "surrogateescape"))
        return shardings.read_sharding(message)
    except (DecodeError, ValueError, IndexError):
        raise HloError("mhlo.sharding is not a sharding", hint="one looks like {devices=[2,1]0,1}") from None
