"""Shardy's operations, as the custom calls with which HLO marks the same things."""

from __future__ import annotations

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.lexer import Token
from hlo_tools.formats.stablehlo.meshes import manual_axes, read_shardings
from hlo_tools.formats.stablehlo.refinement import refined
from hlo_tools.formats.stablehlo.rules.control import called, pass_sizes, region_body
from hlo_tools.formats.stablehlo.rules.plain import zipped
from hlo_tools.formats.stablehlo.site import Site, identifier, reads
from hlo_tools.formats.stablehlo.types import read_type
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape, Shape, TupleShape
from hlo_tools.ir.sharded_shapes import shard_shape
from hlo_tools.ir.sharding_annotations import DIRECTIONS, boundary_tiling, emit_constraint, emit_enter, emit_leave
from hlo_tools.sharding.forms import NamedSharding


def _shardings(site: Site, attribute: str) -> list[NamedSharding]:
    return read_shardings(site.context.mesh, site.attributes.raw(attribute))


def _constrained(site: Site, attribute: str) -> Instruction:
    ((x, sharding),) = zipped(operands=site.arrays(1), shardings=_shardings(site, attribute))
    return emit_constraint(site, x, sharding, site.body.manual_axes)


@reads("sdy.sharding_constraint", "sdy.reshard")
def sharding_constraint(site: Site) -> Instruction:
    return _constrained(site, "sharding")


@reads("sdy.all_gather", "sdy.all_slice", "sdy.all_to_all", "sdy.collective_permute")
@reads("sdy.all_reduce", "sdy.reduce_scatter", "sdy.sharded_to_unreduced", "sdy.replicated_to_unreduced")
def explicit_collective(site: Site) -> Instruction:
    """These work on global arrays, whose values they keep. The partitioner finds the collective from the shardings."""
    return _constrained(site, "out_sharding")


@reads("sdy.sharding_group")
def sharding_group(site: Site) -> list[Instruction]:
    op = ops.CustomCall("xla.sdy.ShardingGroup", custom_call_has_side_effect=True)
    instr = site.emit(op, *site.arrays(1), shape=TupleShape())
    instr.frontend_attributes = f'xla.sdy.sharding_group_id="{site.attributes.integer("group_id")} : i64"'
    return []


@reads("sdy.propagation_barrier")
def propagation_barrier(site: Site) -> list[Instruction]:
    (x,), way = site.arrays(1), site.attributes.raw("allowed_direction")
    if (number := DIRECTIONS.index(way) if way in DIRECTIONS else way) not in range(len(DIRECTIONS)):
        raise HloError(f"allowed_direction must be one of {', '.join(DIRECTIONS)}")
    instr = site.emit(ops.CustomCall("xla.sdy.PropagationBarrier"), x, shape=x.shape)
    instr.frontend_attributes = f'xla.sdy.allowed_direction="{number} : i32"'
    return [instr]


@reads("sdy.data_flow_edge", "sdy.func_data_flow_edge")
def data_flow_edge(site: Site) -> Instruction:
    return site.arrays(1)[0]


@reads("sdy.named_computation")
def named_computation(site: Site) -> Instruction:
    name = site.attributes.raw("name")
    name = name.content.strip('"') if isinstance(name, Token) else str(name)
    return called(site, identifier(name), site.operands)


def _shard(sharding: NamedSharding, axes: frozenset[str], shape: Shape) -> Shape:
    if not isinstance(shape, ArrayShape):
        return shape
    cut = shard_shape(boundary_tiling(sharding, axes, shape), shape)
    dims = (whole if whole == UNBOUNDED else part for whole, part in zip(shape.dims, cut.dims, strict=True))
    return ArrayShape(shape.type, dims, cut.layout, shape.dynamic)


def _whole(sharding: NamedSharding, axes: frozenset[str], shard: Shape) -> Shape:
    if not isinstance(shard, ArrayShape) or shard.dynamic:
        return shard
    counts = boundary_tiling(sharding, axes, shard).counts
    return shard.with_dims(size * count for size, count in zip(shard.dims, counts, strict=True))


@reads("sdy.manual_computation")
def manual_computation(site: Site) -> list[Instruction]:
    """A call on each device's own shards, between markers that change what the shapes mean."""
    outer, own = site.body.manual_axes, manual_axes(site.attributes.raw("manual_axes"))
    inner = outer | own
    (region,) = site.regions(1)
    inputs = zipped(operands=site.operands, arguments=region.arguments, in_shardings=_shardings(site, "in_shardings"))
    shards = [
        emit_enter(site, x, sharding, refined(read_type(to.type).shape, _shard(sharding, own, x.shape)), outer, inner)
        for x, to, sharding in inputs
    ]
    results = zipped(results=site.shapes, out_shardings=_shardings(site, "out_shardings"))
    local = [_shard(sharding, own, shape) for shape, sharding in results]
    body, passed = region_body(site, "shmap_body", shards)
    body.manual_axes = inner
    pass_sizes(site, body, site.operands)
    call = site.become(ops.Call(body.computation), passed, local[0] if len(local) == 1 else TupleShape(local))
    return [
        emit_leave(site, x, sharding, refined(shape, _whole(sharding, own, x.shape)), outer, inner)
        for x, (shape, sharding) in zip([call] if len(local) == 1 else site.elements(call), results, strict=True)
    ]
