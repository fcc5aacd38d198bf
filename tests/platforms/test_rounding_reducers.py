"""A reducer or a comparator that converts to a type which lacks some of its values must still round."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import hlo_tools
from hlo_tools.ir import floats
from hlo_tools.ir.types import ELEMENT_TYPES, Specials, widens
from tests.generators.shardings import check_partitioned

CALLEES = """
through {
  ROOT c = OWN[] convert(maximum(OTHER[] convert(OWN[] parameter(0)), OTHER[] convert(OWN[] parameter(1))))
}
before {
  ROOT c = compare(OTHER[] convert(OWN[] parameter(0)), OTHER[] convert(OWN[] parameter(1))), direction=LT
}"""
USES = """
  index = s32[64] iota(), iota_dimension=0
  reduced = reduce(x, zero), dimensions={0}, to_apply=through
  scanned = reduce-window(x, zero), window={size=64 pad=63_0}, to_apply=through
  scattered = scatter(x, index, x), update_window_dims={}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=through
  sorted = sort(x), dimensions={0}, is_stable=true, to_apply=before
  ROOT all = tuple(reduced, scanned, scattered, sorted)"""

# The type of the elements, the type in the callees, and two falling values that both become the third there.
DIGITS_LOST = ("f16", "bf16", np.array([1.002, 1.001], "f2"), 1)
RANGE_LOST = ("bf16", "f16", np.array([2e5, 1e5], bfloat16), np.inf)


def module_of(own, other, body, size=64, header="", sharding=""):
    entry = f"x = OWN[{size}] parameter(0){sharding}\n zero = OWN[] constant(0)\n {body}"
    text = f"HloModule m{header}\n{CALLEES}\nENTRY main {{ {entry} }}"
    return hlo_tools.parse(text.replace("OWN", own).replace("OTHER", other))


@pytest.mark.parametrize(
    ("platform", "case"), [("interpreter", RANGE_LOST), ("cpu", DIGITS_LOST), ("cuda-sim", RANGE_LOST)]
)
def test_kernels_round(platform, case):
    own, other, pair, rounded = case
    x = np.tile(pair, 32)
    *maxima, in_order = hlo_tools.compile(module_of(own, other, USES), platform).run([x])
    assert [np.unique(part.astype("f4")).tolist() for part in maxima] == [[rounded]] * 3
    assert in_order.tobytes() == x.tobytes()


def test_a_long_reduction_is_not_split_into_plain_ones():
    own, other, pair, rounded = DIGITS_LOST
    module = module_of(own, other, "ROOT r = reduce(x, zero), dimensions={0}, to_apply=through", size=1 << 16)
    split = hlo_tools.run_passes(module, ["tree_reduction_rewriter"])
    assert hlo_tools.compile(split, "interpreter").run([np.tile(pair, 1 << 15)]) == [rounded]


def test_an_all_reduce_of_equal_values_stays():
    body = "ROOT r = all-reduce(zero), replica_groups={}, to_apply=through"
    module = hlo_tools.run_passes(module_of("f16", "bf16", body, header=", replica_count=2"), ["all-reduce-simplifier"])
    assert module.entry.root.opcode == "all-reduce"


def test_the_partitioner_rounds():
    own, other, pair, _ = DIGITS_LOST
    body = USES + ", sharding={replicated}"
    module = module_of(own, other, body, header=", num_partitions=2", sharding=", sharding={devices=[2]<=[2]}")
    check_partitioned(module, [np.tile(pair, 32)], 2)


def test_a_type_widens_to_those_that_hold_all_its_values():
    types = [type for type in ELEMENT_TYPES.values() if type.is_float and type.bits <= 16]
    values = {type: floats.decode(type, np.arange(1 << type.bits, dtype=f"u{type.itemsize}")) for type in types}
    finite = {type: set(x[np.isfinite(x)].tolist()) for type, x in values.items()}
    for narrow, wide in itertools.product(types, types):
        if wide.format.specials is Specials.IEEE:
            assert widens(narrow, wide) == (finite[narrow] <= finite[wide]), (narrow, wide)
