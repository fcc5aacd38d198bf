"""Whatever side of the cut each region falls on, a network computes the same."""

import random

import numpy as np
import pytest

import hlo_tools
from hlo_tools.analysis.cuts import weighted_source_side
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.passes.memory import convolution_costs, convolution_layouts
from hlo_tools.platforms.cpu import PLATFORM
from tests.backend.contraction_cases import arguments
from tests.backend.indexed_cases import seeds

# Every image has the same size, so any step can follow any other, also after a transpose has mixed the roles up.
IMAGE = "f32[3,3,3,3]"
STEPS = [
    "add({x}, {y})",
    "clamp(low, {x}, high)",
    "maximum({x}, bias)",
    "reverse({x}), dimensions={{{d}}}",
    "transpose({x}), dimensions={{{order}}}",
    "pad({x}, low), padding=0_0x1_-1x0_0x-1_1",
    "reduce-window({x}, low), window={{size=1x2x2x1 pad=0_0x0_1x1_0x0_0}}, to_apply=later",
    "select-and-scatter({x}, {y}, low), window={{size=1x2x1x2 pad=0_0x0_1x0_0x1_0}}, select=ge, scatter=add",
    "reshape({x})",
    *["convolution({x}, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels={before}_oi01->{after}"] * 4,
]


def random_network(rng):
    lines, names = [], ["x"]
    for number in range(14):
        before, after = (rng.choice(["bf01", "b01f", "bf01", "b01f", "f10b"]) for _ in range(2))
        fields = {"x": names[-1], "y": rng.choice(names), "d": rng.randrange(4), "before": before, "after": after}
        step = rng.choice(STEPS).format(order=",".join(rng.sample("0123", 4)), **fields)
        lines.append(f"v{number} = {IMAGE} {step}")
        names.append(f"v{number}")
    return f"""HloModule m
    later {{ a = f32[] parameter(0)  ROOT b = f32[] parameter(1) }}
    add {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }}
    ge {{ a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = pred[] compare(a, b), direction=GE }}
    ENTRY main {{
      x = {IMAGE} parameter(0)  w = {IMAGE} parameter(1)  v = f32[3] parameter(2)
      low = f32[] constant(-2)  high = f32[] constant(2)  bias = {IMAGE} broadcast(v), dimensions={{1}}
      {" ".join(lines)}
      ROOT out = tuple({names[-1]}, {rng.choice(names)})
    }}"""


@pytest.mark.parametrize("seed", seeds(12))
def test_any_assignment_keeps_the_values(seed, monkeypatch):
    rng = random.Random(seed)

    def random_side(edges, source, sink):
        return {node for node in dict.fromkeys(node for edge in edges for node in edge) if rng.random() < 0.5}

    monkeypatch.setattr(convolution_costs, "_LEAST_PRODUCTS", 1)
    monkeypatch.setattr(convolution_layouts, "weighted_source_side", random_side)
    module = hlo_tools.parse(random_network(rng))
    args = arguments(module)
    expected = hlo_tools.compile(module, platform="interpreter").run(args)
    changed = hlo_tools.run_passes(module, ["convolution-layout-assignment"])
    for x, y in zip(hlo_tools.compile(changed, platform="interpreter").run(args), expected, strict=True):
        np.testing.assert_array_equal(x, y)


def test_transposes_around_each_convolution_cancel():
    layer = """t{n} = f32[1,8,8,64] transpose(v{n}), dimensions={{0,2,3,1}}
        c{n} = f32[1,8,8,64] convolution(t{n}, w), window={{size=3x3 pad=1_1x1_1}}, dim_labels=b01f_01io->b01f
        u{n} = f32[1,64,8,8] transpose(c{n}), dimensions={{0,3,1,2}}
        v{next} = f32[1,64,8,8] tanh(u{n}) """
    layers = "".join(layer.format(n=n, next=n + 1) for n in range(4))
    text = f"HloModule m ENTRY main {{ v0 = f32[1,64,8,8] parameter(0)  w = f32[3,3,64,64] parameter(1)  {layers} }}"
    module = hlo_tools.run_passes(hlo_tools.parse(text), ["convolution-layout-assignment"])
    assert sum(isinstance(instr.op, ops.Transpose) for instr in module.entry) <= 2


def test_a_weighted_cut_is_the_cheapest():
    edges = {("s", "a"): 10, ("a", "b"): 3, ("b", "a"): 50, ("s", "b"): 1, ("b", "t"): 9, ("a", "t"): 2}
    assert weighted_source_side(edges, "s", "t") == {"s", "a"}
    assert weighted_source_side(edges | {("s", "a"): 4}, "s", "t") == {"s"}


def test_the_weights_of_a_channels_last_depthwise_layer_are_transposed_once():
    module = hlo_tools.parse("""HloModule m ENTRY main {
        x = f32[1,14,14,96] parameter(0)  w = f32[96,1,3,3] parameter(1)
        ROOT y = f32[1,14,14,96] convolution(x, w), window={size=3x3 pad=1_1x1_1}, dim_labels=b01f_oi01->b01f,
          feature_group_count=96 }""")
    fusions = [x.array.dims for x in PLATFORM.optimize(module, Options()).entry if isinstance(x.op, ops.Fusion)]
    assert fusions == [(3, 3, 1, 96), (1, 14, 14, 96)]
    runs = [hlo_tools.compile(module, platform=name).run(arguments(module)) for name in ("cpu", "interpreter")]
    np.testing.assert_array_equal(*runs)
