"""Telling from a module how many devices it is for, and whether it is per device."""

import pytest

import hlo_tools
from hlo_tools.analysis.devices import grid_of, is_per_device

PERMUTE = "f32[4] collective-permute(x), source_target_pairs={{0,2}}"
MANUAL = 'f32[4] custom-call(x), custom_call_target="SPMDFullToShardShape", sharding={manual}'

MESHES = 'frontend_attributes={xla.sdy.meshes={none = #sdy.mesh<[]>, mesh = #sdy.mesh<["x"=2, "y"=3]>}}'


@pytest.mark.parametrize(
    ("header", "body", "grid", "per_device"),
    [
        ("", "f32[4] negate(x)", (1, 1), False),
        ("", PERMUTE, (3, 1), False),
        ("", f"{PERMUTE}, channel_id=1", (1, 3), True),
        ("", "f32[8] all-gather(x), dimensions={0}", (2, 1), False),
        (", num_partitions=2", "f32[24] all-gather(x), dimensions={0}, channel_id=1", (3, 2), True),
        (", num_partitions=2", "f32[4] negate(x), sharding={devices=[2]<=[2]}", (1, 2), False),
        (", num_partitions=2, is_scheduled=true", "f32[4] negate(x)", (1, 2), True),
        (", num_partitions=2", "u32[] partition-id()", (1, 2), True),
        (", num_partitions=2", f"{MANUAL}  id = u32[] partition-id()", (1, 2), False),
        ("", f"{MANUAL}  z = f32[4] negate(x), sharding={{devices=[4]<=[4]}}", (1, 4), False),
        (f", {MESHES}", 'f32[2] custom-call(x), custom_call_target="xla.sdy.GlobalToLocalShape"', (1, 6), False),
        (f", {MESHES}", "f32[4] negate(x)", (1, 1), False),
    ],
)
def test_the_looks_of_a_module(header, body, grid, per_device):
    module = hlo_tools.parse(f"HloModule m{header}\nENTRY main {{ x = f32[4] parameter(0)  ROOT y = {body} }}")
    assert (grid_of(module), is_per_device(module)) == (grid, per_device)
