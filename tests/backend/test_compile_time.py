"""The work of a compilation grows linearly with operands, outputs and loop state. It is counted, never timed."""

import os
import re
import subprocess
import sys

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I32, PTR
from hlo_tools.backend.stages import stage_text
from hlo_tools.backend.target import Target
from hlo_tools.options import Options
from hlo_tools.platforms.cpu import HOST, PLATFORM

ARRAY = "f32[16]"
ADD = "add {\n a = f32[] parameter(0)\n b = f32[] parameter(1)\n ROOT c = f32[] add(a, b)\n}"


def each(n, line, separator="\n"):
    return separator.join(line.format(i=i, next=i + 1, ring=(i + 1) % n, a=ARRAY) for i in range(n))


def names(n, stem):
    return each(n, stem + "{i}", ", ")


def parameters(n):
    return each(n, "p{i} = {a} parameter({i})")


def state(n):
    return f"({each(n, '{a}', ', ')})"


def on_state(name, n, step):
    return f"""{name} {{
      s = {state(n)} parameter(0)
      {each(n, "g{i} = {a} get-tuple-element(s), index={i}")}
      {each(n, "q{i} = {a} " + step)}
      ROOT r = {state(n)} tuple({names(n, "q")})
    }}"""


def concatenate(n):
    return f"""ENTRY main {{
      {parameters(n)}
      {each(n, "q{i} = {a} multiply(p{i}, p{i})")}
      ROOT r = f32[{16 * n}] concatenate({names(n, "q")}), dimensions={{0}}
    }}"""


def clipped_update(n):
    return f"""HloModule m, buffer_donor={{{each(n, "({i}, {{}})", ", ")}}}
    {ADD}
    ENTRY main {{
      {parameters(n)}
      t0 = f32[] constant(0)
      {each(n, "n{i} = f32[] reduce(p{i}, t0), dimensions={{0}}, to_apply=add t{next} = f32[] add(t{i}, n{i})")}
      norm = {ARRAY} broadcast(t{n}), dimensions={{}}
      {each(n, "q{i} = {a} divide(p{i}, norm)")}
      ROOT r = {state(n)} tuple({names(n, "q")})
    }}"""


def loop(n):
    return f"""{on_state("body", n, "add(g{i}, g{ring})")}
    test {{
      s = {state(n)} parameter(0)
      g = {ARRAY} get-tuple-element(s), index=0
      first = f32[1] slice(g), slice={{[0:1]}}
      x = f32[] reshape(first)
      limit = f32[] constant(100)
      ROOT r = pred[] compare(x, limit), direction=LT
    }}
    ENTRY main {{
      {parameters(n)}
      t = {state(n)} tuple({names(n, "p")})
      ROOT w = {state(n)} while(t), condition=test, body=body
    }}"""


def conditional(n):
    return f"""{on_state("kept", n, "abs(g{i})")}
    {on_state("turned", n, "negate(g{ring})")}
    ENTRY main {{
      {parameters(n)}
      which = s32[] parameter({n})
      {each(n, "x{i} = {a} multiply(p{i}, p{i})")}
      t = {state(n)} tuple({names(n, "x")})
      ROOT r = {state(n)} conditional(which, t, t), branch_computations={{kept, turned}}
    }}"""


def lowered(text):
    module = PLATFORM.optimize(hlo_tools.parse(text), Options())
    return module, HOST.lower(module, Options())


def lines_to_lower(text):
    count, previous = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal count
        count += 1
        return trace

    sys.settrace(trace)
    try:
        lowered(text)
    finally:
        sys.settrace(previous)
    return count


def llvm_text(text):
    module, low = lowered(text)
    return stage_text("llvm-before-optimizations", module, HOST.backend_for(Options()), low)


@pytest.mark.parametrize("program", [concatenate, clipped_update, loop, conditional])
def test_further_arrays_take_no_more_work_than_earlier_ones(program):
    """All three sizes are past the limits at which the choice of kernels changes."""
    lowered(program(94))  # imports and caches
    few, more, most = (lines_to_lower(program(n)) for n in (66, 80, 94))
    assert most - more < 1.002 * (more - few)


def test_a_first_compilation_imports_no_kernel_or_pass_that_it_does_not_use():
    script = "import sys, hlo_tools as h; h.compile(h.parse(sys.stdin.read())); print(*sys.modules)"
    command, off = [sys.executable, "-c", script], os.environ | {"HLO_TOOLS_CACHE": "off"}
    modules = subprocess.run(command, input=loop(2), env=off, capture_output=True, text=True, check=True).stdout.split()
    assert "hlo_tools.passes.fuse.fusion" in modules
    unused = r"\.backend\.cpu\.(convolution|fft|linalg|sort)|\.passes\.(spmd|library|collectives)|^scipy|^numpy\.ma$"
    assert not [name for name in modules if re.search(unused, name)]


def test_equal_reductions_share_their_code():
    assert llvm_text(clipped_update(80)).count("shufflevector") == llvm_text(clipped_update(40)).count("shufflevector")


def test_no_basic_block_is_long_and_the_pieces_run_as_one():
    """The code generator takes time quadratic in the length of a block."""
    blocks = re.split(r"(?m)^ *\w+:$", llvm_text(concatenate(100)))
    assert len(blocks) > 2 and max(block.count("\n") for block in blocks) < 420
    args = list(np.random.default_rng(0).random((100, 16), np.float32))
    (got,) = hlo_tools.compile(hlo_tools.parse(concatenate(100))).run(args)
    np.testing.assert_array_equal(got, np.square(args).ravel())


@pytest.mark.parametrize("which", [0, 1])
def test_a_wide_conditional_writes_over_no_input_that_it_still_needs(which):
    args = np.random.default_rng(0).random((40, 16), np.float32)
    got = hlo_tools.compile(hlo_tools.parse(conditional(40))).run([*args, np.int32(which)])
    np.testing.assert_array_equal(got, -np.roll(args * args, -1, 0) if which else args * args)


def test_the_operands_of_a_wide_tuple_are_replaced_one_by_one():
    """Some stand in it twice, and some are replaced by a value that it already holds."""
    n = 40
    text = f"""ENTRY main {{
      {parameters(n)}
      {each(n, "m{i} = {a} negate(p{i}) x{i} = {a} negate(m{i}) c{i} = {a} copy(x{i})")}
      ROOT r = {state(3 * n)} tuple({names(n, "c")}, {names(n, "x")}, {names(n, "c")})
    }}"""
    entry = hlo_tools.run_passes(hlo_tools.parse(text), ["algsimp"]).entry
    assert list(entry.root.operands) == entry.parameters * 3 and len(entry) == n + 1


@pytest.mark.parametrize(("registers", "lanes", "is_split"), [(16, 32, True), (16, 8, False), (32, 32, False)])
def test_the_registers_of_a_long_wide_formula_are_kept_in_step(registers, lanes, is_split):
    b = LoopBuilder(Target("x86_64-unknown-linux-gnu", "haswell", frozenset({"avx2"}), 256, registers), (PTR,))
    x = b.load(b.parameters[0], I32.vector(lanes))
    for _ in range(120):
        x = x * x
    b.store(b.parameters[0], x)
    assert ("blockaddress" in module_text({"f": b.finish()})) == is_split
