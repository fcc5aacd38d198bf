"""The verifier rejects each kind of fault. That it accepts what is right, every other test of a backend shows."""

import itertools
import re
import subprocess
import sys
from typing import get_args

import pytest

from hlo_tools.backend.emit.kernel import Kernel, PhaseBuilder
from hlo_tools.backend.llvm.render import module_text
from hlo_tools.backend.loop_ir import nodes as n
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import BFLOAT, BOOL, DOUBLE, FLOAT, HALF, I8, I16, I32, I64, PTR, Assign, Type
from hlo_tools.backend.loop_ir.verifier import MalformedLoopsError, verify, verify_calls
from hlo_tools.backend.target import Target
from tests.support import ROOT

TARGET = Target("generic", "generic", frozenset(), vector_bits=256, vector_registers=16)
NUMBERS = itertools.count()
F4, I4, MASK4 = FLOAT.vector(4), I32.vector(4), BOOL.vector(4)


def value(type, constant=None):
    return n.Value(type, None, next(NUMBERS), constant)


def block(*statements, yields=()):
    return n.Block(None, 0, 0, list(statements), tuple(yields))


PARAMETERS = tuple(map(value, [PTR, PTR, BOOL, I32, I64, FLOAT, HALF, BFLOAT, F4, I4, MASK4]))
PARAMETERS += (value(FLOAT.vector(8)), value(FLOAT.vector(32)))
p, floats, c, i, k, x, h, bf, xs, ints, mask, sums, tile = PARAMETERS


def function(*statements, yields=()):
    return n.Function(PARAMETERS, block(*statements, yields=yields), TARGET, {floats: FLOAT})


def assign(type, op):
    return Assign(value(type), op)


def assert_rejected(said, *statements, yields=()):
    with pytest.raises(MalformedLoopsError, match=re.escape(said)):
        verify(function(*statements, yields=yields))


# A right statement; the fields that make it wrong, `type` being that of the result; and the complaint.
FAULTS = [
    (assign(FLOAT, n.Binary("add", x, x)), {"y": xs}, "the type of the result"),
    (assign(FLOAT, n.Binary("add", x, x)), {"type": DOUBLE}, "the type of the result"),
    (assign(FLOAT, n.Binary("add", x, x)), {"name": "xor"}, "does not apply"),
    (assign(I32, n.Binary("sdiv", i, i)), {"name": "div"}, "does not apply"),
    (assign(I64, n.Binary("add", k, k)), {"x": p, "y": p, "type": PTR}, "does not apply"),
    (assign(FLOAT, n.Binary("add", x, x)), {"name": "sqrt"}, "no such binary"),
    (assign(FLOAT, n.Binary("div", x, x)), {"x": bf, "y": bf, "type": BFLOAT}, "converted to f32"),
    (assign(FLOAT, n.Binary("add", x, x)), {"y": value(FLOAT, 1)}, "must suit its type"),
    (assign(I4, n.Binary("add", ints, ints)), {"y": value(I4, (1, 2))}, "a number for each lane"),
    (assign(FLOAT, n.Unary("sqrt", x)), {"name": "exp"}, "no such unary"),
    (assign(FLOAT, n.Fma(x, x, x)), {"x": i, "y": i, "z": i, "type": I32}, "does not apply"),
    (assign(MASK4, n.Compare("olt", xs, xs)), {"type": BOOL}, "an i1 for each"),
    (assign(BOOL, n.Compare("olt", x, x)), {"y": i}, "an i1 for each"),
    (assign(BOOL, n.Compare("olt", x, x)), {"predicate": "slt"}, "predicate"),
    (assign(BOOL, n.Compare("ult", i, i)), {"predicate": "une"}, "predicate"),
    (assign(BOOL, n.Compare("olt", x, x)), {"x": h, "y": h}, "converted to f32"),
    (assign(F4, n.Select(c, xs, xs)), {"condition": i}, "the condition"),
    (assign(FLOAT, n.Select(c, x, x)), {"condition": mask}, "the condition"),
    (assign(HALF, n.Select(c, h, h)), {"y": bf}, "must be (f16, f16), not (f16, bf16)"),
    (assign(I64, n.Convert("sext", i)), {"type": I16}, "no such conversion"),
    (assign(I16, n.Convert("trunc", i)), {"type": I64}, "no such conversion"),
    (assign(I64, n.Convert("zext", i)), {"x": bf}, "no such conversion"),
    (assign(FLOAT, n.Convert("fpext", bf)), {"type": F4}, "no such conversion"),
    (assign(HALF, n.Convert("fptrunc", x)), {"type": DOUBLE}, "no such conversion"),
    (assign(FLOAT, n.Convert("sitofp", i)), {"x": x}, "no such conversion"),
    (assign(I32, n.Convert("fptosi", x)), {"x": h}, "no such conversion"),
    (assign(I64, n.Convert("ptrtoint", p)), {"name": "bitcast"}, "no such conversion"),
    (assign(Type("i", 4), n.Convert("bitcast", mask)), {"type": I8}, "no such conversion"),
    (assign(F4, n.Splat(x)), {"x": xs}, "a vector of a scalar"),
    (assign(F4, n.Shuffle(xs, xs, (0, 1, 2, 7))), {"y": ints}, "two vectors of one type"),
    (assign(F4, n.Shuffle(xs, xs, (0, 1, 2, 7))), {"pattern": (0, 1)}, "as long as the pattern"),
    (assign(F4, n.Shuffle(xs, xs, (0, 1, 2, 7))), {"pattern": (0, 1, 2, 8)}, "not there"),
    (assign(FLOAT, n.Extract(xs, value(I64, 3))), {"lane": value(I64, 4)}, "not there"),
    (assign(FLOAT, n.Extract(xs, k)), {"lane": ints}, "a scalar index"),
    (assign(FLOAT, n.Extract(xs, k)), {"type": I32}, "the type of a lane"),
    (assign(F4, n.Insert(xs, x, k)), {"element": i}, "the type of a lane"),
    (assign(PTR, n.Offset(p, k, FLOAT)), {"pointer": k}, "takes a pointer"),
    (assign(PTR, n.Offset(p, k, FLOAT)), {"distance": i}, "must be an i64"),
    (assign(PTR, n.Offset(p, k, FLOAT)), {"element": BOOL}, "whole bytes"),
    (assign(PTR, n.Offset(floats, k, I8)), {"element": DOUBLE}, "count its elements"),
    (assign(PTR, n.Stack(8)), {"type": I64}, "must be a pointer"),
    (assign(PTR, n.Table(b"x")), {"type": I64}, "must be a pointer"),
    (assign(PTR, n.SharedMemory()), {"type": I64}, "must be a pointer"),
    (assign(FLOAT, n.Load(p)), {"pointer": k}, "must be a pointer"),
    (assign(FLOAT, n.Load(p)), {"type": BOOL}, "whole bytes"),
    (assign(FLOAT, n.Load(p)), {"type": Type("f", 24)}, "no type f24"),
    (assign(FLOAT, n.Load(p)), {"mask": c}, "a mask"),
    (assign(F4, n.Load(p, mask, 16)), {"alignment": 12}, "a power of two"),
    (assign(F4, n.Load(floats)), {"type": I4}, "a buffer of f32 is accessed as i32x4"),
    (assign(F4, n.Gather(p, ints, mask)), {"offsets": xs}, "an integer for each lane"),
    (assign(I32, n.Atomic("add", p, i)), {"name": "mul"}, "no such atomic"),
    (assign(I32, n.Atomic("add", p, i)), {"x": x, "type": FLOAT}, "an i32 or an i64"),
    (assign(I32, n.Atomic("add", p, i)), {"pointer": floats}, "a buffer of f32"),
    (assign(I32, n.Call(p, (x,))), {"callee": k}, "a name or a pointer"),
    (assign(I64, n.BlockId()), {"type": I32}, "must be an i64"),
    (assign(I64, n.ThreadId()), {"type": I32}, "must be an i64"),
    (assign(I32, n.WarpShuffle(i, i)), {"x": x}, "must be (i32, i32)"),
    (n.Store(p, xs, mask), {"mask": c}, "a mask"),
    (n.Store(floats, x), {"x": bf}, "a buffer of f32 is accessed as bf16"),
    (n.Scatter(p, ints, xs), {"x": x}, "an integer for each lane"),
    (n.Copy(p, p, k), {"nbytes": i}, "must be (ptr, ptr, i64)"),
    (n.Prefetch(p), {"pointer": k}, "must be (ptr)"),
    (n.AsyncCopy(p, p, c, 16), {"nbytes": 2}, "4, 8 or 16 bytes"),
    (n.AsyncWait(1), {"pending": -1}, "must not be negative"),
    (assign(I4, n.MatrixLoad(p, "a", "bf16", "row", 24)), {"stride": 20}, "a multiple of 16 bytes"),
    (assign(I4, n.MatrixLoad(p, "a", "bf16", "row", 24)), {"element": "f16"}, "gives a fragment"),
    (assign(sums.type, n.MatrixMultiply(ints, ints, sums, "bf16", "row", "col")), {"c": xs}, "the operands"),
    (n.MatrixStore(p, sums, 16), {"c": xs}, "a fragment of sums"),
    (assign(tile.type, n.WarpgroupMultiply(p, p, tile, "f16", "row", "col", 64)), {"k": 16}, "whole swizzled blocks"),
    (assign(tile.type, n.WarpgroupWait(tile)), {"c": sums}, "the operand"),
]


@pytest.mark.parametrize(("right", "changes", "said"), FAULTS)
def test_an_operation_takes_and_gives_its_types(right, changes, said):
    verify(function(right))
    fields = {name: new for name, new in changes.items() if name != "type"}
    if isinstance(right, Assign):
        assert_rejected(said, assign(changes.get("type", right.result.type), right.op._replace(**fields)))
    else:
        assert_rejected(said, right._replace(**fields))


def test_every_operation_has_a_fault_above():
    covered = {type(right.op if isinstance(right, Assign) else right) for right, _, _ in FAULTS}
    assert set(get_args(n.Operation)) - covered == {n.Barrier, n.AsyncCommit}  # which have no operands or result


def test_only_an_expression_is_assigned():
    assert_rejected("gives no value", assign(I32, n.Barrier()))
    assert_rejected("must be assigned", n.Load(p))


def test_the_type_of_a_buffer_follows_its_offsets():
    address = assign(PTR, n.Offset(floats, k, I8))
    assert_rejected("is accessed as i32, in `store", address, n.Store(address.result, i))


def test_a_definition_dominates_its_uses():
    root = assign(FLOAT, n.Unary("sqrt", x))
    use, said = n.Store(p, root.result), "does not dominate"
    verify(function(root, n.If(c, block(use), block(), ())))
    assert_rejected(said, use, root)
    assert_rejected(said, n.If(c, block(root), block(), ()), use)
    assert_rejected(said, n.If(c, block(root), block(use), ()))
    assert_rejected(said, yields=[root.result])
    assert_rejected(said, n.If(c, block(use, yields=[x]), block(yields=[x]), (root.result,)))
    counter = value(I64)
    assert_rejected(said, n.For(counter, k, k, 1, (), (), block(), ()), n.Store(p, counter))
    assert_rejected("defined twice", root, root)


def test_a_while_loops_body_sees_the_values_of_its_test():
    root = assign(FLOAT, n.Unary("sqrt", x))
    use = n.Store(p, root.result)
    verify(function(n.While((), (), block(root, yields=[c]), block(use), ())))
    assert_rejected("does not dominate", n.While((), (), block(root, yields=[c]), block(), ()), use)


FOR = n.For(value(I64), k, k, 1, (x,), (value(FLOAT),), block(yields=[x]), (value(FLOAT),))
WHILE = n.While((x,), (value(FLOAT),), block(yields=[c]), block(yields=[x]), (value(FLOAT),))
IF = n.If(c, block(yields=[x]), block(yields=[x]), (value(FLOAT),))


@pytest.mark.parametrize(
    ("right", "changes", "said"),
    [
        (FOR, {"stop": i}, "bounds of a loop"),
        (FOR, {"step": 0}, "positive"),
        (FOR, {"initial": (xs,)}, "the initial values"),
        (FOR, {"carried": ()}, "the carried values"),
        (FOR, {"body": block(yields=[i])}, "the body of a loop"),
        (WHILE, {"test": block(yields=[mask])}, "the test of a loop"),
        (WHILE, {"body": block()}, "the body of a loop"),
        (IF, {"condition": mask}, "the condition"),
        (IF, {"otherwise": block(yields=[i])}, "what a branch yields must be (f32), not (i32)"),
    ],
)
def test_control_flow_agrees_with_its_blocks(right, changes, said):
    verify(function(right))
    assert_rejected(said, right._replace(**changes))


def test_a_function_returns_at_most_one_value():
    assert_rejected("at most one", yields=[x, x])


@pytest.mark.parametrize("call", [n.Call("f", (x,)), assign(FLOAT, n.Call("f", (i,))), assign(I32, n.Call("f", (x,)))])
def test_a_call_matches_its_callee_and_the_other_calls(call):
    callees, right = {"f": n.Function((x,), block(yields=[x]), TARGET, {})}, assign(FLOAT, n.Call("f", (x,)))
    verify_calls([function(right)], callees)
    for callers, known in (([function(n.If(c, block(call), block(), ()))], callees), ([function(right, call)], {})):
        with pytest.raises(MalformedLoopsError, match=re.escape("f is (f32) -> (f32), but is called as")):
            verify_calls(callers, known)


def test_the_tests_verify_calls_of_routines_and_of_inlined_kernels():
    b = PhaseBuilder(Kernel(TARGET, 0, 0))
    b.kernel.routines["takes_nothing"] = LoopBuilder(TARGET, ()).finish
    b.call("takes_nothing", b.task)
    with pytest.raises(MalformedLoopsError, match="is called as"):
        b.add_phase(1)
    with pytest.raises(MalformedLoopsError, match="is called as"):
        module_text({"loop": function(n.Call("kernel", ()))}, {"kernel": function()})


@pytest.mark.parametrize(("flags", "is_verified"), [([], True), (["-E"], False)])
def test_a_tests_child_process_verifies_and_a_users_process_does_not(flags, is_verified):
    script = (
        "from hlo_tools.backend.loop_ir.builder import *; b = LoopBuilder(None, ()); b.prefetch(b.index(0)); b.finish()"
    )
    done = subprocess.run([sys.executable, *flags, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.returncode, "MalformedLoopsError" in done.stderr) == (is_verified, is_verified)
