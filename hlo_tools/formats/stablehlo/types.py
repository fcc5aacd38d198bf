"""Reading types."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlo_tools.formats.limits import MAX_RANK, MAX_TYPE_NESTING
from hlo_tools.formats.stablehlo.grammar import aliased, parse_inside
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.ir.shapes import TOKEN, UNBOUNDED, ArrayShape, BufferShape, Shape, TupleShape
from hlo_tools.ir.types import C64, C128, ELEMENT_TYPES, PRED, S64, ElementType

_NAMED = {"i1": PRED, "index": S64, "complex<f32>": C64, "complex<f64>": C128}
_SCALARS = {"!shape.witness": PRED, "!shape.size": S64}
_TENSOR = re.compile(
    r"((?:(?:\d{1,18}|\?)x)*+)([^,<]++(?:<.*?>)?)(?:,#\w+\.(?:bounds<|type_extensions<bounds=\[)(.*))?"
)
_SCALE = r"(\d+\.?\d*(?:[eE][-+]?\d+)?)(?::(-?\d{1,18}))?"
_QUANTIZED = re.compile(
    r"!quant\.uniform<(?P<storage>\w+)(?:<(?P<low>-?\d{1,18}):(?P<high>-?\d{1,18})>)?:(?P<expressed>\w+)"
    rf"(?::(?P<axis>\d{{1,9}}))?,\{{?(?P<scales>{_SCALE}(?:,{_SCALE})*)\}}?>"
)


class Quantization(NamedTuple):
    """A stored integer q means (q - zero) * scale. With an axis, each index along it has a scale and a zero."""

    expressed: ElementType
    limits: tuple[int, int]
    axis: int | None
    scales: tuple[float, ...]
    zeros: tuple[int, ...]


class Type(NamedTuple):
    shape: Shape  # of a quantized tensor, that of its storage
    quantization: Quantization | None = None


def read_type(token: Token, depth: int = 0) -> Type:
    known = token.file.meanings
    if token.text not in known:
        known[token.text] = _type(token, depth)
    type: Type = known[token.text]
    return type


def _type(token: Token, depth: int) -> Type:
    kind = token.head.replace("!mhlo.", "!stablehlo.")
    if depth > MAX_TYPE_NESTING:
        raise token.error(f"types are nested more than {MAX_TYPE_NESTING} deep")
    if kind == "!stablehlo.token":
        return Type(TOKEN)
    if kind in _SCALARS or not (token.inside or kind.startswith("!")):
        return Type(ArrayShape(_SCALARS.get(kind) or _element(kind, token)))
    if kind in ("tuple", "!stablehlo.future", "!stablehlo.async_bundle") and token.inside:
        parts = [read_type(part, depth + 1).shape for part in parse_inside("types", token)]
        return Type(parts[0] if kind.endswith("future") and len(parts) == 1 else TupleShape(parts))
    if kind in ("tensor", "memref"):
        shape, quantization = _tensor(token)
        return Type(BufferShape(shape) if kind == "memref" else shape, quantization)
    is_alias = kind.startswith("!") and "." not in kind
    if is_alias and isinstance(target := aliased(token), Token) and target.type == "TYPE":
        return read_type(target, depth + 1)
    raise token.error(f"HLO has no type like {token.text[:40]}", "a type looks like tensor<2x3xf32>")


def _tensor(token: Token) -> tuple[ArrayShape, Quantization | None]:
    if not (found := _TENSOR.fullmatch("".join(token.content.split()))) or found[2].startswith("*"):
        raise token.error("this is not a tensor type of known rank", "a type looks like tensor<2x3xf32>")
    sizes = found[1].split("x")[:-1]
    bounds = re.findall(r"\?|\d{1,18}", found[3]) if found[3] else ["?"] * len(sizes)
    if len(sizes) > MAX_RANK:
        raise token.error(f"the rank is {len(sizes)}, and the limit is {MAX_RANK}")
    if len(bounds) != len(sizes):
        raise token.error(f"there are {len(bounds)} bounds for {len(sizes)} dimensions")
    limits = (bound if size == "?" else size for size, bound in zip(sizes, bounds, strict=True))
    dims = [UNBOUNDED if limit == "?" else int(limit) for limit in limits]
    name = found[2]
    if isinstance(target := token.file.aliases.get(name), Token):
        name = "".join(target.text.split())
    type, quantization = _quantized(name, dims, token) if name.startswith("!quant") else (_element(name, token), None)
    return ArrayShape(type, dims, None, tuple(size == "?" for size in sizes)), quantization


def _element(name: str, token: Token) -> ElementType:
    spelled = re.sub(r"^(?:s?|(u))i", lambda found: found[1] or "s", name).lower()
    if (type := _NAMED.get(name) or ELEMENT_TYPES.get(spelled)) is None:
        raise token.error(f"HLO has no element type like {name[:40]!r}")
    return type


def _quantized(name: str, dims: list[int], token: Token) -> tuple[ElementType, Quantization]:
    if not (found := _QUANTIZED.fullmatch(name)):
        raise token.error("this is not a quantized type", "one looks like !quant.uniform<i8:f32, 0.5:-3>")
    storage, expressed = _element(found["storage"], token), _element(found["expressed"], token)
    if not storage.is_integer or not expressed.is_float:
        raise token.error(f"a quantized type stores floats as integers, not {expressed} as {storage}")
    pairs = re.findall(_SCALE, found["scales"])
    axis = int(found["axis"]) if found["axis"] else None
    if [len(pairs)] != ([1] if axis is None else dims[axis : axis + 1]):
        raise token.error(f"{len(pairs)} scales do not suit this tensor")
    limits = (int(found["low"]), int(found["high"])) if found["low"] else storage.limits
    scales, zeros = tuple(float(scale) for scale, _ in pairs), tuple(int(zero or 0) for _, zero in pairs)
    return storage, Quantization(expressed, limits, axis, scales, zeros)
