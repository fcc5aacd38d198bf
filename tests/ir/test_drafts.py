"""How the builder of the passes takes drafts in, and what a module offers from the packages above the IR."""

import pickle
import subprocess
import sys

import hlo_tools
from hlo_tools.ir import ops
from hlo_tools.ir.arithmetic import select
from hlo_tools.ir.builder import Builder, DraftBuilder
from hlo_tools.ir.graph import Computation
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import F32


def test_drafts_are_listed_in_the_order_in_which_they_were_made():
    b = Builder(Computation("c"))
    x = b.parameter(ArrayShape(F32))
    square, sine, is_less, _unused = x * x, b.emit(ops.Sine(), x), x < x, -x
    body = b.finish(b.emit(ops.Cosine(), select(is_less, sine, square)))
    assert [instr.opcode for instr in body] == ["parameter", "multiply", "sine", "compare", "select", "cosine"]


def test_a_draft_builder_edits_nothing():
    x = Builder(Computation("c")).parameter(ArrayShape(F32, [2]))
    b = DraftBuilder(x.parent)
    new = b.reshape(b.adopt(x + 1), [1, 2])
    assert (new.parent, len(x.parent), list(x.users)) == (None, 1, [])


def test_a_module_that_no_reader_made_writes_its_proto():
    module = hlo_tools.parse("ENTRY e { ROOT x = f32[2] parameter(0) }")
    script = "import pickle, sys; sys.stdout.buffer.write(pickle.load(sys.stdin.buffer).to_proto_bytes())"
    done = subprocess.run([sys.executable, "-c", script], input=pickle.dumps(module), capture_output=True, check=True)
    assert done.stdout == module.to_proto_bytes()
