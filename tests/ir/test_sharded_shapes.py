"""A sharding must suit its instruction's shape and the module's devices."""

import pytest

import hlo_tools
from hlo_tools.errors import HloError


def verify(shape, sharding, partitions=4):
    entry = f"ENTRY main {{\n x = {shape} parameter(0), sharding={sharding}\n}}"
    hlo_tools.verify(hlo_tools.parse(f"HloModule m, num_partitions={partitions}\n{entry}"))


@pytest.mark.parametrize(
    ("shape", "sharding"),
    [
        ("f32[4,6]", "{devices=[2,2]3,1,2,0}"),
        ("f32[3]", "{devices=[2,2]<=[2,2]T(1,0) last_tile_dim_replicate}"),
        ("f32[]", "{devices=[2,2]<=[4] last_tile_dims={manual, replicated}}"),
        ("f32[4,6]", "{mesh['a'=2,'b'=2], [{'a'}, {}]}"),
        ("(f32[4], (s32[], token[]))", '{{devices=[4]<=[4] metadata={op_name="}"}}, {replicated}, {maximal device=0}}'),
        ("(f32[4], s32[])", "{replicated}"),
        ("()", "{{replicated}}"),
        ("()", "{}"),
        ("token[]", "{{devices=[4]<=[4]}, {replicated}}"),
    ],
)
def test_a_sharding_that_suits(shape, sharding):
    assert verify(shape, sharding) is None


def test_one_partition_leaves_the_count_open():
    assert verify("f32[8]", "{devices=[8]<=[8]}", partitions=1) is None


@pytest.mark.parametrize(
    ("shape", "sharding", "message"),
    [
        ("f32[4]", "{devices=[2,2]<=[4]}", "rank 2, but the value is f32[4]"),
        ("f32[4,6]", "{devices=[2,2]<=[4] last_tile_dim_replicate}", "rank 1, but the value is f32[4,6]"),
        ("f32[4]", "{mesh['a'=2,'b'=2], [{'a'}, {}]}", "rank 2, but the value is f32[4]"),
        ("(f32[4], s32[])", "{devices=[4]<=[4]}", "the value is s32[]"),
        ("(f32[4], s32[])", "{{replicated}, {devices=[4]<=[4]}}", "the value is s32[]"),
        ("(f32[4], s32[])", "{{replicated}}", "has 1 parts, but (f32[4], s32[]) needs 2"),
        ("f32[4]", "{{replicated}}", "that of a tuple, but the result is f32[4]"),
        ("f32[4]", "{devices=[2]0,1}", "2 devices, but num_partitions=4"),
        ("f32[4]", "{devices=[4]0,1,1,2}", "device 1 more than once"),
        ("f32[4]", "{devices=[4]0,1,2,-3}", "device -3, which is negative"),
        ("f32[4]", "{maximal device=4}", "device 4, but num_partitions=4"),
    ],
)
def test_a_sharding_that_does_not(shape, sharding, message):
    with pytest.raises(HloError) as caught:
        verify(shape, sharding)
    assert message in str(caught.value)
    assert caught.value.place.line == 3
