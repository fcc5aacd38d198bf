"""A sharding is a structured value: each reader builds the same one, once, and it prints from its structure."""

import copy
import pickle

import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.formats.proto import schema
from hlo_tools.formats.proto import shardings as proto
from hlo_tools.formats.stablehlo import meshes
from hlo_tools.formats.text.shardings import read_sharding
from hlo_tools.sharding.device_order import IotaOrder
from hlo_tools.sharding.forms import Maximal, NamedSharding, TileAssignment, Uniform
from hlo_tools.sharding.mesh import Axis, Mesh
from hlo_tools.sharding.sharding import REPLICATED, ShardGroup, Sharding

MESH, A, B = Mesh.of({"a": 4, "b": 2}), Axis("a"), Axis("b")
STRUCTURES = [
    ("{manual}", [Uniform("manual")]),
    ("{unknown shard_like 3}", [Uniform("unknown"), ShardGroup("like", 3)]),
    ('{maximal device=2 metadata={op_name="x"}}', [Maximal(2), None, ('op_name="x"',)]),
    ("{maximal_mesh[device_id=2]}", [Maximal(2, "maximal_mesh")]),
    ("{devices=[2,2]3,1,2,0 last_tile_dims={manual}}", [TileAssignment((2, 2), (3, 1, 2, 0), ("manual",))]),
    ("{devices=[2,2]<=[2,2]T(1,0)}", [TileAssignment((2, 2), IotaOrder((2, 2), (1, 0)))]),
    ("{mesh['a'=4,'b'=2], manual}", [NamedSharding(MESH, manual=(A, B))]),
    (
        "{mesh['a'=4,'b'=2], [{'a':(2)2, ?}, {}], unreduced=max{'b'}, metadata={{op_name=\"x\"}}}",
        [NamedSharding(MESH, ((Axis("a", 2, 2),), ()), (0,), unreduced=(B,), reduction="max"), None, ('op_name="x"',)],
    ),
]


def message(**fields):
    return schema.message_class("OpSharding")(**fields)


@pytest.fixture
def fresh(monkeypatch):
    """A call to this forgets the interned values, which would otherwise stand in for what a reader builds."""
    return lambda: monkeypatch.setattr(Sharding, "_interned", {})


@pytest.mark.parametrize(("text", "arguments"), STRUCTURES)
def test_text_and_protos_give_the_structure(text, arguments, fresh):
    parsed = read_sharding(text)
    fresh()
    built = Sharding(*arguments)
    fresh()
    decoded = proto.read_sharding(message(**proto.sharding_fields(built)))
    for found in (parsed, built, decoded):
        assert (str(found), found.form, found.group, found.metadata) == (
            text,
            arguments[0],
            built.group,
            built.metadata,
        )


def test_a_named_sharding_keeps_its_spelling():
    loose, usual = read_sharding("{mesh['a'=4, 'b'=2] [{'0'},{}]}"), read_sharding("{mesh['a'=4,'b'=2], [{'a'}, {}]}")
    assert str(loose) == "{mesh['a'=4, 'b'=2] [{'0'},{}]}"
    assert loose != usual and loose.form == usual.form and loose.anonymized() is usual.anonymized()


def test_equal_shardings_are_one_immutable_object():
    pair = read_sharding("{ {devices=[2,1]<=[2,1] last_tile_dim_replicate},{replicated} }")
    assert pair is Sharding.tuple_of([read_sharding("{devices=[2]<=[2]}"), REPLICATED])
    assert pickle.loads(pickle.dumps(pair)) is pair and copy.deepcopy(pair) is pair
    with pytest.raises(AttributeError):
        pair.text = "{manual}"
    with pytest.raises(TypeError):
        Sharding("{manual}")


def test_the_builder_takes_an_instructions_sharding():
    b = hlo_tools.Builder()
    x = b.negate(b.parameter("f32[4]"), sharding="{devices=[2]1,0}")
    assert b.negate(x, sharding=x.sharding).sharding is x.sharding
    assert x.attributes["sharding"] == str(x.sharding) == x.sharding.text == "{devices=[2]1,0}"


def test_anonymizing_keeps_a_pending_maximum():
    noted = '{unreduced metadata={{op_name="secret"}, {op_type="sdy::reduction_op" op_name="MAX"}}}'
    stripped = read_sharding(noted).anonymized()
    assert stripped.reduction == "max" and "secret" not in str(stripped)


def test_metadata_does_not_make_a_sharding_manual():
    sharding = read_sharding('{replicated metadata={op_name="manual mesh[0]"}}')
    assert not sharding.is_partly("manual") and not sharding.has_mesh


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"type": "TUPLE", "tuple_shardings": [{"type": "TUPLE"}]}, "another tuple"),
        ({"type": "MAXIMAL"}, "one device"),
        ({"type": "OTHER", "tile_assignment_dimensions": [3], "tile_assignment_devices": [0, 1]}, "do not fill"),
        ({"named_sharding": {"mesh": {"axes": [{"name": "a", "size": 2}] * 2}}}, "distinct names"),
        ({"named_sharding": {"manual_axes": [{"mesh_axis_index": 1}]}}, "no axis 1"),
    ],
)
def test_a_malformed_message(fields, problem):
    with pytest.raises((HloError, ValueError), match=problem):
        proto.read_sharding(message(**fields))


def test_each_of_shardys_texts_is_parsed_once(monkeypatch):
    parsed, parse = [], meshes.parse_inside
    monkeypatch.setattr(meshes, "parse_inside", lambda rule, token: parsed.append(token.text) or parse(rule, token))
    note = r'frontend_attributes={xla.sdy.sharding="#sdy.sharding_per_value<[<@once, [{\"x\"}]>]>"}'
    header = r'num_partitions=2, frontend_attributes={xla.sdy.meshes={once = #sdy.mesh<["x"=2]>}}'
    lines = "\n".join(f"x{n + 1} = f32[4] negate(x{n}), {note}" for n in range(5))
    module = hlo_tools.parse(f"HloModule m, {header}\nENTRY e {{ x0 = f32[4] parameter(0)\n{lines} }}")
    for _ in range(2):
        assert str(hlo_tools.run_passes(module, ["shardy-import"]).entry.root.sharding) == "{devices=[2]<=[2]}"
    assert parsed and len(parsed) == len(set(parsed))
