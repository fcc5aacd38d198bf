"""Named shardings in every spelling, and the manual computations that newer JAX describes with them alone."""

import numpy as np
import pytest

import hlo_tools
from hlo_tools import HloError
from hlo_tools.ir.sharded_shapes import tiling_of
from tests.support import needs_xla

M = "mesh['x'=2,'y'=2]"
X = np.arange(16, dtype=np.float32).reshape(4, 4)
ENTER, LEAVE = (f'custom_call_target="xla.sdy.{way}Shape"' for way in ("GlobalToLocal", "LocalToGlobal"))
MARK = 'custom_call_target="Sharding", custom_call_has_side_effect=true'

# A shard_map over y inside one over x. Each sharding names only the manual axes of its own.
NESTED = """HloModule m, num_partitions=4
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
xla.sdy.manual_computation_body.1 {
  p = f32[2,2] parameter(0)
  ROOT s = f32[2,2] all-reduce(p), channel_id=1, replica_groups=MESH {'y'}, use_global_device_ids=true, to_apply=add
}
xla.sdy.manual_computation_body.2 {
  q = f32[2,4] parameter(0)
  cut = f32[2,4] custom-call(q), MARK, sharding={MESH, [{?}, {'y', ?}]}
  piece = f32[2,2] custom-call(cut), ENTER, sharding={MESH, [{?}, {?}], manual={'y'}}
  done = f32[2,2] call(piece), to_apply=xla.sdy.manual_computation_body.1, sharding={MESH, [{?}, {?}], manual={'y'}}
  ROOT joined = f32[2,4] custom-call(done), LEAVE, sharding={MESH, [{?}, {'y', ?}]}
}
ENTRY main {
  x = f32[4,4] parameter(0), sharding={MESH, [{'y'}, {}]}
  rows = f32[4,4] custom-call(x), MARK, sharding={MESH, [{'x', ?}, {?}]}
  part = f32[2,4] custom-call(rows), ENTER, sharding={MESH, [{?}, {?}], manual={'x'}}
  made = f32[2,4] call(part), to_apply=xla.sdy.manual_computation_body.2, sharding={MESH, [{?}, {?}], manual={'x'}}
  ROOT whole = f32[2,8] custom-call(made), LEAVE, sharding={MESH, [{?}, {'x', ?}]}
}"""


def nested():
    text = NESTED.replace("MESH", M).replace("MARK", MARK).replace("ENTER", ENTER).replace("LEAVE", LEAVE)
    return hlo_tools.parse(text)


def negation(sharding):
    body = f"p = f32[4,4] parameter(0), sharding={sharding}\n ROOT n = f32[4,4] negate(p)"
    return hlo_tools.parse(f"HloModule m, num_partitions=4\nENTRY main {{\n{body}\n}}")


@pytest.mark.parametrize("platform", ["interpreter", "cpu", pytest.param("xla", marks=needs_xla)])
def test_manual_computations_run(platform):
    summed = np.tile(X[:, :2] + X[:, 2:], 2)
    module = hlo_tools.run_passes(nested(), ["call-inliner"])  # it must leave the calls that state the axes
    np.testing.assert_array_equal(hlo_tools.compile(module, platform).run([X])[0], np.hstack([summed[:2], summed[2:]]))


@pytest.mark.parametrize(
    "sharding",
    [
        f"{{{M},[{{?}},{{'x'}}]}}",
        f"{{{M} [{{'1', ?}}, {{}}], unreduced={{'0'}}}}",
        '{mesh["x"=4], [{"x"}, {?}]}',
        f"{{{M}, unreduced=sum}}",
        "{mesh[], [{?}, {?}]}",
        "{single_device[device_id=1]}",
        '{replicated, metadata={{op_name="a"}}}',
    ],
)
def test_it_prints_as_it_came_and_runs(sharding, tmp_path):
    module = negation(sharding)
    assert f"sharding={sharding}\n" in module.to_text()
    (tmp_path / "m.pb").write_bytes(module.to_proto_bytes())
    stored = hlo_tools.load(tmp_path / "m.pb")
    (before,), (after,) = (form.entry.parameters for form in (module, stored))
    assert tiling_of(before.sharding, before.shape, 4) is tiling_of(after.sharding, after.shape, 4)
    np.testing.assert_array_equal(hlo_tools.compile(stored).run([X])[0], -X)


@pytest.mark.parametrize(
    "sharding",
    [
        f"{{{M}, unreduced=max}}",
        f"{{{M}, [{{}}, {{}}], unreduced=max{{'x'}}}}",
        "{unreduced=max}",
        '{devices=[2,1,2]<=[4] last_tile_dims={unreduced} metadata={op_type="sdy::reduction_op" op_name="MAX"}}',
    ],
)
def test_an_unreduced_maximum_is_never_taken_for_a_sum(sharding, tmp_path):
    module = negation(sharding)
    assert f"sharding={sharding}\n" in module.to_text()
    (tmp_path / "m.pb").write_bytes(module.to_proto_bytes())
    for form in (module, hlo_tools.load(tmp_path / "m.pb")):
        with pytest.raises(HloError, match="leaves a max unreduced"):
            hlo_tools.compile(form)


def test_shardy_may_leave_a_maximum_unreduced_except_at_a_manual_computation():
    text = """module attributes {mhlo.num_partitions = 2 : i32} {
      sdy.mesh @m = <["x"=2]>
      func.func @main(%a: tensor<4x4xf32>) -> tensor<4x4xf32> {
        %0 = OPERATION
        return %0 : tensor<4x4xf32>
      }}"""
    sharding = '<@m, [{}, {}], unreduced=max{"x"}>'
    module = hlo_tools.parse(text.replace("OPERATION", f"sdy.sharding_constraint %a {sharding} : tensor<4x4xf32>"))
    np.testing.assert_array_equal(hlo_tools.compile(module).run([-X])[0], -X)
    region = f"""sdy.manual_computation(%a) in_shardings=[<@m, [{{}}, {{}}]>] out_shardings=[{sharding}]
        manual_axes={{"x"}} (%b: tensor<4x4xf32>) {{ sdy.return %b : tensor<4x4xf32> }}
        : (tensor<4x4xf32>) -> tensor<4x4xf32>"""
    with pytest.raises(HloError, match="leaves a max unreduced"):
        hlo_tools.parse(text.replace("OPERATION", region))


@pytest.mark.parametrize("dimensions", ["[{?, 'x'}, {}]", "[{x}, {}]"])
def test_a_malformed_dimension_is_refused(dimensions):
    with pytest.raises(HloError, match="cannot read this mesh or its axes"):
        negation(f"{{{M}, {dimensions}}}")
