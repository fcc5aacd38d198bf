"""Propagating shardings that are written in short, and checking where they arrive."""

import re

import hlo_tools
from hlo_tools.formats.text.shardings import read_sharding
from hlo_tools.ir.sharded_shapes import tiling_of

ADD = "add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }"
OPEN_RESULT = "allow_spmd_sharding_propagation_to_output={true}"


def spelled(spec):
    """A dimension lists its axes, or `-` for none. Manual axes follow a slash."""
    splits, _, manual = spec.partition("/")
    sets = ["{" + ",".join(f"'{axis}'" for axis in axes.strip("-")) + "}" for axes in [*splits.split(","), manual]]
    return f"{{mesh['x'=2,'y'=2], [{', '.join(sets[:-1])}]{f', manual={sets[-1]}' if manual else ''}}}"


def propagated(body, callees="", header=OPEN_RESULT):
    text = f"HloModule m, num_partitions=4, {header}\n{ADD}\n{callees}\nENTRY main {{ {body} }}"
    module = hlo_tools.parse(re.sub(r" @(\S+)", lambda found: f", sharding={spelled(found[1])}", text))
    once = hlo_tools.run_passes(module, ["sharding-propagation"])
    assert hlo_tools.run_passes(once, ["sharding-propagation"]).to_text() == once.to_text()
    return {instr.name: instr for instr in once.instructions()}


def expect(instructions, **specs):
    for name, spec in specs.items():
        instr = instructions[name]
        expected = read_sharding(spelled(spec))
        assert tiling_of(instr.sharding, instr.shape, 4) == tiling_of(expected, instr.shape, 4), name
