"""What each spelling of a sharding means, and cutting arrays by it."""

import itertools
import random

import numpy as np
import pytest

from hlo_tools.errors import HloError
from hlo_tools.formats.text.shardings import read_sharding
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sharded_shapes import shard_shape
from hlo_tools.ir.types import S32
from hlo_tools.sharding.mesh import Axis, Mesh
from hlo_tools.sharding.sharding import Sharding

WHOLE = np.array([[0, 1], [2, 3]], np.int32)
SHAPE = ArrayShape(S32, (2, 2))


def tiling(text, shape=SHAPE, devices=4):
    return read_sharding(text).tiling_for(shape.rank, devices)


@pytest.mark.parametrize(
    ("text", "held"),
    [
        ("{replicated}", [[0, 1, 2, 3]] * 4),
        ("{devices=[2,2]<=[4]}", [[0], [1], [2], [3]]),
        ("{devices=[2,2]3,0,1,2}", [[1], [2], [3], [0]]),
        ("{devices=[2,2]<=[2,2]T(1,0)}", [[0], [2], [1], [3]]),
        ("{devices=[2,1,2]<=[4] last_tile_dim_replicate}", [[0, 1], [0, 1], [2, 3], [2, 3]]),
        ("{devices=[4,1]<=[4]}", [[0, 1], [2, 3], [0, 0], [0, 0]]),
        ("{devices=[1,2,2]<=[4] last_tile_dims={unreduced}}", [[0, 2], [0, 0], [1, 3], [0, 0]]),
        ("{mesh['a'=2,'b'=2], [{'b'}, {}]}", [[0, 1], [2, 3], [0, 1], [2, 3]]),
        ("{mesh['a'=4], [{'a':(2)2}, {'a':(1)2, ?}]}", [[0], [2], [1], [3]]),
        ("{mesh['a'=2,'b'=2], device_ids=(3,0,1,2), [{'a'}, {'b'}]}", [[1], [2], [3], [0]]),
    ],
)
def test_what_each_device_holds(text, held):
    shards = [tiling(text).shard_of(WHOLE, device) for device in range(4)]
    assert [shard.ravel().tolist() for shard in shards] == held
    assert tiling(text).assemble(shards, SHAPE.dims).tolist() == WHOLE.tolist()


def test_a_maximal_array_comes_from_its_device():
    assert tiling("{maximal device=2}").assemble([WHOLE + n for n in range(4)], SHAPE.dims)[0, 0] == 2


def test_manual_axes_split_no_dimension():
    found = tiling("{devices=[1,2,2]<=[2,2]T(1,0) last_tile_dims={manual}}")
    assert (found.counts, found.manual.positions) == ((1, 2), (0, 0, 1, 1))
    assert found is tiling("{mesh['a'=2,'b'=2], [{}, {'b'}], manual={'a'}}")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{devices=[2,1]0,1}", "has 2 devices"),
        ("{devices=[2,2]0,1,2,7}", "each id below 4"),
        ("{mesh['a'=4], [{'a'}, {'a':(1)2}]}", "twice"),
        ("{mesh['a'=4], [{'b'}, {}]}", "no axis 'b'"),
        ("{mesh['a'=4], [{'a':(1)3}, {}]}", "no part of"),
    ],
)
def test_a_sharding_without_meaning(text, message):
    with pytest.raises(HloError, match=message):
        tiling(text)


@pytest.mark.parametrize("seed", range(60))
def test_random_tilings_survive_text_and_cutting(seed):
    rng = random.Random(seed)
    sizes = {name: rng.choice([1, 2, 3]) for name in "abc"}
    ids = list(range(np.prod(list(sizes.values()))))
    mesh = Mesh.of(sizes, tuple(rng.sample(ids, len(ids))) if seed % 2 else ())
    *dimensions, unreduced, _ = uses = [[] for _ in range(rng.randint(2, 5))]
    for name in rng.sample("abc", 3):
        rng.choice(uses).append(Axis(name))
    made, shape = mesh.tiling(dimensions, (), unreduced), ArrayShape(S32, tuple(rng.randint(0, 7) for _ in dimensions))
    text = Sharding.of(made).text
    assert read_sharding(text).text == text and tiling(text, shape, len(ids)) is made
    whole = np.arange(shape.size, dtype=np.int32).reshape(shape.dims)
    shards = [made.shard_of(whole, device) for device in ids]
    assert {shard.shape for shard in shards} == {shard_shape(made, shape).dims}
    np.testing.assert_array_equal(made.assemble(shards, shape.dims), whole)
    for split in made.splits:
        assert sorted(itertools.chain(*made.groups(split))) == ids
