"""Manual regions and Shardy's annotations mean the same to the interpreter, before and after they are imported."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools.errors import HloError
from hlo_tools.ir.sharded_shapes import tiling_of
from hlo_tools.ir.strings import quote

X = np.arange(16, dtype=np.float32).reshape(4, 4)
MESH = '#sdy.mesh<["x"=2, "y"=2]>'
ADD = "add { a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b) }"
ALONG_X = "channel_id=1, replica_groups={{0,2},{1,3}}, use_global_device_ids=true, to_apply=add"
ALONG_Y = "channel_id=2, replica_groups={{0,1},{2,3}}, use_global_device_ids=true, to_apply=add"


def shardy(text, mesh=MESH, header=""):
    attributes = f"frontend_attributes={{xla.sdy.meshes={{mesh = {mesh}}}}}"
    return hlo_tools.parse(f"HloModule m, num_partitions=4, {header}{attributes}\n{ADD}\n{text}")


def boundary(way, sharding, axes):
    target = "GlobalToLocalShape" if way == "in" else "LocalToGlobalShape"
    shardings, axes = quote(f"#sdy.sharding_per_value<[<@mesh, {sharding}>]>"), quote(f"#sdy<manual_axes{{{axes}}}>")
    attributes = f"xla.sdy.{way}_shardings={shardings},xla.sdy.manual_axes={axes}"
    return f'custom_call_target="xla.sdy.{target}", frontend_attributes={{{attributes}}}'


def region(body, inside, ins, outs, axes='"x", "y"', outside="f32[4,4]", result="f32[4,4]", name="ENTRY main"):
    """A computation that is one manual region, whose body gives the shape that it takes."""
    return f"""{name} {{
      x = {outside} parameter(0)
      piece = {inside} custom-call(x), {boundary("in", ins, axes)}
      done = {inside} call(piece), to_apply={body}
      ROOT whole = {result} custom-call(done), {boundary("out", outs, axes)}
    }}"""


def summed(name, shape, along):
    return f"{name} {{ p = {shape} parameter(0)\n ROOT s = {shape} all-reduce(p), {along} }}\n"


def same(shape):
    return f"same {{ ROOT p = {shape} parameter(0) }}\n"


def check(module, expected, args=(X,)):
    imported = hlo_tools.run_passes(module, ["shardy-import"])
    assert '"xla.sdy.' not in imported.to_text()
    for form in (module, imported):
        np.testing.assert_array_equal(hlo_tools.compile(form, "interpreter").run(list(args))[0], expected)


def test_a_collective_inside():
    text = region("body", "f32[2,2]", '[{"x"}, {"y"}]', '[{}, {"y"}]', result="f32[2,4]")
    check(shardy(summed("body", "f32[2,2]", ALONG_X) + text), X[:2] + X[2:])


@pytest.mark.parametrize("platform", ["interpreter", "cpu"])
def test_the_mesh_gives_the_count_of_devices_that_the_header_lacks(platform):
    module = shardy(same("f32[2,2]") + region("same", "f32[2,2]", '[{"x"}, {"y"}]', '[{"y"}, {"x"}]'))
    module.num_partitions = 1
    swapped = X.reshape(2, 2, 2, 2).transpose(2, 1, 0, 3).reshape(4, 4)
    np.testing.assert_array_equal(hlo_tools.compile(module, platform).run([X])[0], swapped)


def test_free_axes_cut_nothing():
    text = region("body", "f32[2,4]", '[{"x", ?}, {"y"}]', "[{?}, {}]", '"x"', result="f32[2,4]")
    check(shardy(summed("body", "f32[2,4]", ALONG_X) + text), X[:2] + X[2:])


def test_parts_of_an_axis():
    text = region("same", "f32[2,2]", '[{"x":(1)2}, {"x":(2)2}]', '[{"x":(2)2}, {"x":(1)2}]', '"x"')
    expected = np.block([[X[:2, :2], X[2:, :2]], [X[:2, 2:], X[2:, 2:]]])
    check(shardy(same("f32[2,2]") + text, '#sdy.mesh<["x"=4]>'), expected)


def test_an_unreduced_result_is_the_sum_of_its_terms():
    text = region("same", "f32[2,2]", '[{"x"}, {"y"}]', '[{"x"}, {}], unreduced={"y"}', result="f32[4,2]")
    check(shardy(same("f32[2,2]") + text), X[:, :2] + X[:, 2:])


@pytest.mark.parametrize("mesh", [MESH, '#sdy.mesh<["x"=2, "y"=2], device_ids=[3, 2, 0, 1]>'])
def test_nested_regions(mesh):
    inner = region("body", "f32[2,2]", '[{}, {"y"}]', '[{}, {"y"}]', '"y"', "f32[2,4]", "f32[2,4]", "inner")
    outer = region("inner", "f32[2,4]", '[{"x"}, {}]', '[{"x"}, {}]', '"x"')
    check(shardy(summed("body", "f32[2,2]", ALONG_Y) + inner + outer, mesh), np.tile(X[:, :2] + X[:, 2:], 2))


def test_a_body_without_operands_and_devices_in_another_order():
    text = f"""body {{ id = u32[] partition-id()\n ROOT r = u32[1] reshape(id) }}
    ENTRY main {{
      own = u32[1] call(), to_apply=body
      ROOT ids = u32[4] custom-call(own), {boundary("out", '[{"y", "x"}]', '"x", "y"')}
    }}"""
    check(shardy(text, '#sdy.mesh<["x"=2, "y"=2], device_ids=[3, 2, 0, 1]>'), [3, 0, 2, 1], ())


def test_the_older_form_with_its_attributes_on_the_call():
    entering, leaving = (boundary(way, '[{"x"}, {}]', '"x"').partition(", ") for way in ("in", "out"))
    attributes = f"{entering[2].partition(',xla.sdy.manual_axes')[0]},{leaving[2].partition('{')[2]}"
    text = f"""ENTRY main {{
      x = f32[4,4] parameter(0)
      piece = f32[2,4] custom-call(x), {entering[0]}
      done = f32[2,4] call(piece), to_apply=body, {attributes}
      ROOT whole = f32[4,4] custom-call(done), {leaving[0]}
    }}"""
    check(shardy(summed("body", "f32[2,4]", ALONG_X) + text), np.tile(X[:2] + X[2:], (2, 1)))


def test_the_shardings_of_tupled_parameters_are_in_the_header():
    shardings = quote('#sdy.sharding_per_value<[<@mesh, [{"x"}]>, <@mesh, [{?}]>]>')
    header = f"frontend_attributes={{xla.sdy.meshes={{mesh = {MESH}}},xla.sdy.tuple_args_shardings={shardings}}}"
    module = hlo_tools.parse(
        f"HloModule m, num_partitions=4, {header}\nENTRY e {{ x = (f32[4], f32[4]) parameter(0) }}"
    )
    sharding = hlo_tools.run_passes(module, ["shardy-import"]).entry.root.sharding
    assert sharding.text == "{{devices=[2,2]<=[4] last_tile_dim_replicate}, {unknown}}"


def test_an_attribute_that_only_ends_like_shardys_is_left_alone():
    text = 'ENTRY e { x = f32[] parameter(0)\n y = f32[] negate(x), frontend_attributes={my.xla.sdy.sharding="1"} }'
    assert "negate" in hlo_tools.run_passes(shardy(text), ["shardy-import"]).to_text()


LOOP = f"""step {{
  x = f32[4,4] parameter(0)
  a = f32[4,4] custom-call(x), custom_call_target="Sharding", sharding={{devices=[2,2]<=[4]}}
  b = f32[2,2] custom-call(a), custom_call_target="SPMDFullToShardShape", sharding={{manual}}
  c = f32[2,2] all-reduce(b), {ALONG_X}
  d = f32[4,4] custom-call(c), custom_call_target="SPMDShardToFullShape", sharding={{devices=[2,2]<=[4]}}
  t = token[] after-all()
  o = token[] outfeed(d, t)
  ROOT e = f32[4,4] copy(d)
}}
small {{
  x = f32[4,4] parameter(0)
  corner = f32[1,1] slice(x), slice={{[0:1], [0:1]}}
  first = f32[] reshape(corner)
  limit = f32[] constant(30)
  ROOT go = pred[] compare(first, limit), direction=LT
}}
ENTRY main {{ x = f32[4,4] parameter(0)\n ROOT w = f32[4,4] while(x), condition=small, body=step }}"""


def test_effects_outside_the_regions_happen_once():
    feeds = hlo_tools.Feeds()
    (result,) = hlo_tools.compile(shardy(LOOP), "interpreter").run([X], feeds=feeds)
    assert [entry[0][0, 0] for entry in feeds.outfeed] == [8, 16, 32]
    np.testing.assert_array_equal(result, np.tile(4 * (X[:2] + X[2:]), (2, 1)))


def test_replicas_meet_inside_a_region():
    text = summed("body", "f32[2,2]", "replica_groups={{0,1}}, to_apply=add")
    module = shardy(text + region("body", "f32[2,2]", *['[{"x"}, {"y"}]'] * 2), header="replica_count=2, ")
    results = hlo_tools.compile(module, "interpreter").run_devices([[X], [X.T]])
    assert [x.tolist() for (x,) in results] == [(X + X.T).tolist()] * 2


@pytest.mark.parametrize(
    ("ins", "mesh", "message"),
    [
        ('[{"x"}, {}]', MESH, r"into pieces of f32\[2,4\]"),
        ('[{"x"}]', MESH, "has 1 dimensions"),
        ('[{"x"}, {"z"}]', MESH, "no axis 'z'"),
        ('[{"x"}, {"x"}]', MESH, "twice"),
        ('[{"x"} {"y"}]', MESH, "unexpected"),
        ('[{"x"}, {"y"}]', '#sdy.mesh<["x"=2, "y"=4]>', "has 8 devices"),
    ],
)
def test_a_faulty_annotation_names_its_instruction(ins, mesh, message):
    module = shardy(same("f32[2,2]") + region("same", "f32[2,2]", ins, '[{"x"}, {"y"}]'), mesh)
    with pytest.raises(HloError, match=f"%piece: .*{message}"):
        hlo_tools.compile(module, "interpreter")
    with pytest.raises(HloError, match=f"%piece: .*{message}"):
        hlo_tools.run_passes(module, ["shardy-import"])


def test_explicit_collectives_in_stablehlo_keep_the_global_value():
    steps = [
        'all_to_all [{"x"}: 0->1] %0 out_sharding=<@mesh, [{}, {"x"}]>',
        'all_gather [{}, {"x":(2)2}] %1 out_sharding=<@mesh, [{}, {"x":(1)2}]>',
        'collective_permute %2 out_sharding=<@mesh, [{}, {"x":(2)2}]>',
        'all_slice [{"x":(1)2}, {}] %3 out_sharding=<@mesh, [{"x":(1)2}, {"x":(2)2}]>',
        "all_reduce {} %4 out_sharding=<@mesh, [{}, {}]>",
        'reduce_scatter [{"x"}, {}] %5 out_sharding=<@mesh, [{"x"}, {}]>',
    ]
    body = "\n".join(f"%{n} = sdy.{step} : tensor<4x4xf32>" for n, step in enumerate(steps, 1))
    module = hlo_tools.parse(
        f"""module attributes {{mhlo.num_partitions = 4 : i32}} {{ sdy.mesh @mesh = <["x"=4]>
        func.func @main(%0: tensor<4x4xf32>) -> tensor<4x4xf32> {{ {body}\n return %6 : tensor<4x4xf32> }} }}"""
    )
    counts = [tiling_of(x.sharding, x.shape, 4).counts for x in module.entry if x.sharding]
    assert counts == [(1, 4), (1, 2), (1, 2), (2, 2), (1, 1), (4, 1)]
    check(module, X)


def test_a_lost_mesh_is_an_error_only_with_several_partitions():
    text = """HloModule m, num_partitions=COUNT
    ENTRY e {
      x = f32[8] parameter(0)
      ROOT y = f32[8] negate(x), frontend_attributes={xla.sdy.sharding="#sdy.sharding_per_value<[<@gone, [{}]>]>"}
    }"""
    alone = hlo_tools.parse(text.replace("COUNT", "1"))
    assert hlo_tools.run_passes(alone, ["shardy-import"]).to_text() == alone.to_text()
    with pytest.raises(hlo_tools.HloError, match="no mesh named @gone"):
        hlo_tools.run_passes(hlo_tools.parse(text.replace("COUNT", "2")), ["shardy-import"])
