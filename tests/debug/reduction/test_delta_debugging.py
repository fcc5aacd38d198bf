"""Reduction, against predicates that stand for a compiler's faults."""

import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData
from hlo_tools.debug.arguments.saved import load_arguments
from hlo_tools.debug.execution.case import Case
from hlo_tools.debug.reduction.delta_debugging import reduce_case
from hlo_tools.debug.reduction.reproducer import write_reproducer
from hlo_tools.debug.reduction.script import script_predicate
from hlo_tools.errors import HloError
from hlo_tools.interpreter.evaluator import evaluate_module
from hlo_tools.ir import ops

NESTED = """HloModule nested
wave {
  x = f32[8] parameter(0)
  unused = f32[8] parameter(1)
  s = f32[8] sine(x)
  t = f32[8] tanh(s)
  ROOT both = (f32[8], f32[8]) tuple(t, s)
}
odd {
  y = f32[8] parameter(0)
  ROOT c = f32[8] cosine(y)
}
even {
  z = f32[8] parameter(0)
  pair = (f32[8], f32[8]) fusion(z, z), kind=kLoop, calls=wave
  ROOT first = f32[8] get-tuple-element(pair), index=0
}
more {
  state = (s32[], f32[8], f32[8]) parameter(0)
  n = s32[] get-tuple-element(state), index=0
  bound = s32[] constant(50)
  ROOT go = pred[] compare(n, bound), direction=LT
}
step {
  old = (s32[], f32[8], f32[8]) parameter(0)
  i = s32[] get-tuple-element(old), index=0
  v = f32[8] get-tuple-element(old), index=1
  w = f32[8] get-tuple-element(old), index=2
  one = s32[] constant(1)
  next = s32[] add(i, one)
  square = s32[] multiply(i, i)
  low = s32[] and(square, one)
  is_odd = pred[] convert(low)
  moved = f32[8] conditional(is_odd, v, w), true_computation=odd, false_computation=even
  ROOT new = (s32[], f32[8], f32[8]) tuple(next, w, moved)
}
ENTRY main {
  a = f32[8] parameter(0)
  e = f32[8] exponential(a)
  zero = s32[] constant(0)
  init = (s32[], f32[8], f32[8]) tuple(zero, a, e)
  loop = (s32[], f32[8], f32[8]) while(init), condition=more, body=step
  last = f32[8] get-tuple-element(loop), index=2
  ROOT out = f32[8] negate(last)
}"""


def case_of(text):
    module = hlo_tools.parse(text)
    return Case(module, FakeData(module).arguments())


def real_case(request, name):
    return case_of((request.config.rootpath / f"testdata/{name}.hlo").read_text())


def opcodes(case):
    return sorted(instr.op.opcode for instr in case.module.instructions())


def computes(opcode, condition=lambda value: True):
    """A fault that shows when such an instruction runs, and gives a value that meets the condition."""

    def fails(case):
        hlo_tools.verify(case.module)
        seen = []
        evaluate_module(
            case.module, case.arguments, watch=lambda x, value: x.op.opcode == opcode and seen.append(value)
        )
        return any(map(condition, seen))

    return fails


def test_one_instruction_of_a_real_program_keeps_its_real_operands(request):
    case = real_case(request, "transformer_block")
    before = case.module.to_text()
    target = [instr for instr in case.module.entry if instr.op.opcode == "dot"][2]
    value, calls = case.values([target])[target], []
    fails = computes("dot", lambda found: np.array_equal(found, value))
    small = reduce_case(case, lambda candidate: calls.append(candidate) or fails(candidate))
    assert opcodes(small) == ["dot", "parameter", "parameter"] and fails(small)
    assert small.module.entry.root.name == target.name and len(calls) < 60
    assert case.module.to_text() == before


def test_a_suspect_is_tried_first(request):
    case = real_case(request, "transformer_block")
    target = next(instr for instr in case.module.entry if instr.op.opcode == "dot")
    found = []
    reduce_case(case, computes("dot"), suspects=[target.name], progress=found.append)
    assert opcodes(found[0]) == ["dot", "parameter", "parameter"]


def test_only_the_stack_frames_in_use_are_kept():
    case = case_of("""HloModule traced
    FileNames
    1 "other.py"
    2 "model.py"
    FunctionNames
    1 "other"
    2 "main"
    3 "layer"
    FileLocations
    1 {file_name_id=1 function_name_id=1 line=1}
    2 {file_name_id=2 function_name_id=2 line=20}
    3 {file_name_id=2 function_name_id=3 line=30}
    StackFrames
    1 {file_location_id=1 parent_frame_id=1}
    2 {file_location_id=2 parent_frame_id=1}
    3 {file_location_id=3 parent_frame_id=3}
    ENTRY main {
      x = f32[] parameter(0)
      a = f32[] abs(x), metadata={stack_frame_id=1}
      ROOT s = f32[] sine(a), metadata={op_name="stack_frame_id=1" stack_frame_id=3}
    }""")
    module = reduce_case(case, computes("sine")).module
    tables = module.stack_frames
    assert (tables.file_names, tables.function_names) == (("model.py",), ("main", "layer"))
    assert [place[:3] for place in tables.file_locations] == [(1, 1, 20), (1, 2, 30)]
    assert tables.frames == ((1, 0), (2, 1))
    assert module.entry.root.metadata == 'op_name="stack_frame_id=1" stack_frame_id=2'


@pytest.mark.parametrize("opcode", ["tanh", "cosine"])
def test_loops_branches_and_fusions_are_unwrapped(opcode):
    small = reduce_case(case_of(NESTED), computes(opcode))
    assert opcodes(small) == sorted([opcode, "parameter"]) and small.arguments[0].shape == (1,)


def test_a_fault_in_one_late_iteration_leaves_the_loop():
    small = reduce_case(case_of(NESTED), computes("multiply", lambda value: value == 37 * 37))
    assert opcodes(small) == ["multiply", "parameter"] and small.arguments == [37]


def test_a_loop_that_the_fault_needs_loses_its_other_state():
    def fails(case):
        return case.trips(limit=2000).total() == 50

    small = reduce_case(case_of(NESTED), fails)
    (loop,) = (instr for instr in small.module.entry if instr.op.opcode == "while")
    assert str(loop.shape) == "(s32[])" and small.instruction_count <= 12


def test_a_fusion_that_the_fault_needs_is_simplified_within():
    def fails(case):
        every = case.module.instructions()
        return any(x.op.opcode == "fusion" and "sine" in [y.op.opcode for y in x.op.calls] for x in every)

    small = reduce_case(case_of(NESTED), fails)
    (fusion,) = (instr for instr in small.module.entry if instr.op.opcode == "fusion")
    assert len(fusion.operands) == 1 and len(fusion.shape.arrays()) == 1 and "tanh" not in opcodes(small)


def test_an_operand_becomes_a_constant_if_the_fault_needs_one():
    case = case_of("""ENTRY main {
      x = s32[] parameter(0)
      two = s32[] constant(2)
      four = s32[] add(two, two)
      minus = s32[] negate(four)
      ROOT q = s32[] divide(x, minus)
    }""")

    def fails(candidate):
        divisors = [x.operands[1] for x in candidate.module.entry if x.op.opcode == "divide"]
        no_arguments = Case(candidate.module, [np.int32(0)] * len(candidate.arguments))
        return -4 in no_arguments.values(divisors).values()

    assert opcodes(reduce_case(case, fails)) == ["constant", "divide", "parameter"]


def test_shapes_shrink_to_the_size_that_the_fault_needs():
    case = case_of("""ENTRY main {
      x = f32[64,30] parameter(0)
      part = f32[64,20] slice(x), slice={[0:64], [10:30]}
      flat = f32[1280] reshape(part)
      ROOT s = f32[1280] sine(flat)
    }""")

    def fails(candidate):
        return {"slice", "reshape"} <= set(opcodes(candidate)) and computes("sine", lambda x: x.size >= 8)(candidate)

    assert 8 <= reduce_case(case, fails).module.entry.root.array.size <= 10


def test_a_module_that_the_interpreter_cannot_run_is_reduced_too():
    case = case_of("""ENTRY main {
      x = f32[4] parameter(0)
      opaque = f32[4] custom-call(x), custom_call_target="vendor"
      t = token[] after-all()
      sent = token[] outfeed(opaque, t), outfeed_shape=f32[4]
      ROOT s = f32[4] sine(opaque)
    }""")
    small = reduce_case(case, lambda candidate: "sine" in opcodes(candidate))
    assert opcodes(small) == ["parameter", "sine"] and len(small.arguments) == 1


def test_a_reducer_can_become_the_entry(request):
    def fails(case):
        return any(isinstance(instr.op, ops.Maximum) for instr in case.module.instructions())

    small = reduce_case(real_case(request, "softmax_bf16"), fails, any_entry=True)
    assert opcodes(small) == ["maximum", "parameter", "parameter"]


def test_the_case_comes_back_if_nothing_smaller_fails_or_there_is_no_time():
    def refuses(candidate):
        raise HloError("not supported")

    case = case_of(NESTED)
    assert reduce_case(case, refuses) is case
    assert reduce_case(case, lambda candidate: True, seconds=0) is case


@pytest.mark.parametrize(("name", "seed"), [("nested", 0), ("nested", 1), ("greedy_decode", 2)])
def test_every_candidate_reads_back_verifies_and_ends(request, name, seed):
    chance, sizes = random.Random(seed), []

    def fails(case):
        try:
            module = hlo_tools.parse(case.module.to_text())
            hlo_tools.compile(module, "interpreter").run(case.arguments)
        except HloError as error:
            pytest.fail(str(error))
        sizes.append(case.instruction_count)
        return chance.random() < 0.08

    case = case_of(NESTED.replace("(50)", "(5)")) if name == "nested" else real_case(request, name)
    assert reduce_case(case, fails).instruction_count in (*sizes, case.instruction_count) and len(sizes) > 3


def test_a_reproducer_runs_from_a_folder_with_any_name(tmp_path):
    case = case_of("HloModule a.b\nENTRY main { x = bf16[3] parameter(0)\n ROOT n = bf16[3] negate(x) }")
    echo = [sys.executable, "-c", "import sys; print(*sys.argv[1:], sep='\\n')"]
    files = write_reproducer(case, tmp_path / "it's $here", echo)
    assert files.module.name == "a.b_trimmed.hlo"
    printed = subprocess.run([files.script], capture_output=True, text=True, check=True).stdout
    assert printed.splitlines() == [f"--inputs={files.arguments}", str(files.module)]
    (argument,) = load_arguments([str(files.arguments)], hlo_tools.load(files.module))
    assert argument.dtype == ml_dtypes.bfloat16 and argument.tobytes() == case.arguments[0].tobytes()
    assert len(hlo_tools.load(write_reproducer(case, tmp_path, echo, output_format="pb").module).entry) == 2
    with pytest.raises(HloError, match="cannot write"):
        write_reproducer(case, files.module, echo)


def script(tmp_path, body, mode=0o700):
    path = tmp_path / "check.sh"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(mode)
    return str(path)


def test_a_script_says_that_the_fault_is_there_by_failing(tmp_path):
    fails = script_predicate(script(tmp_path, '! { test -f "${1%.hlo}.npz" && grep -q "tanh(" "$1"; }'))
    assert opcodes(reduce_case(case_of(NESTED), fails)) == ["parameter", "tanh"]


def test_a_script_that_cannot_answer_is_an_error(tmp_path):
    with pytest.raises(HloError, match="cannot find"):
        script_predicate(str(tmp_path / "missing.sh"))
    with pytest.raises(HloError, match="not executable"):
        script_predicate(script(tmp_path, "exit 1", mode=0o600))
    with pytest.raises(HloError, match="did not finish"):
        script_predicate(script(tmp_path, "sleep 20"), seconds=0.1)(case_of(NESTED))
