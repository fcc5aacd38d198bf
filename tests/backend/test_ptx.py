"""The PTX that kernels become: it is exact, it keeps to a launch's limits, and `ptxas` takes it."""

import re
import shutil

import llvmlite.binding as llvm
import pytest

from hlo_tools.backend.emit import arithmetic
from hlo_tools.backend.emit.arithmetic.narrow_floats import narrow
from hlo_tools.backend.emit.elements import from_stored, part_count, stored_type, to_stored
from hlo_tools.backend.gpu.device import PTX_VERSIONS, GpuModel
from hlo_tools.backend.gpu.kernel import GridBuilder, GridKernel
from hlo_tools.backend.loop_ir.nodes import DOUBLE, FLOAT, I16, I32, Assign, Call, Prefetch, Unary
from hlo_tools.errors import InternalError, UnsupportedError
from hlo_tools.ir import ops
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import BF16, ELEMENT_TYPES, F16, F32
from tests.backend.arithmetic_cases import PLAIN_OPS
from tests.ptxas import assemble, assert_assembles, needs_ptxas, ptx_of
from tools.check_ptx import assemble_exact


def operations_on(type):
    return [op for op in PLAIN_OPS if type.kind in op.kinds and not (type.is_complex and op == ops.Remainder())]


def add_elementwise(kernel, op, result_type, types):
    b = GridBuilder(kernel)

    def addresses(pointer, type):
        return [b.offset(pointer, i * part_count(type) + n, stored_type(type)) for n in range(part_count(type))]

    with b.each_thread(1000) as i:
        operands = [
            tuple(from_stored(b, type, b.load(at, stored_type(type))) for at in addresses(b.operand(n), type))
            for n, type in enumerate(types)
        ]
        parts = arithmetic.apply(b, op, result_type, types, operands)
        for at, part in zip(addresses(b.result(0), result_type), parts, strict=True):
            b.store(at, to_stored(b, result_type, part))


def kernel_of(compute, type=FLOAT, device=None, operands=1):
    b = GridBuilder(kernel := GridKernel(device or GpuModel(), operands, 1), threads=64)
    b.store(b.result(0), compute(b, b.load(b.offset(b.operand(operands - 1), b.global_thread, type), type)))
    b.launch(3)
    return kernel


def cooperate(b, x):
    memory = b.shared(64 * 8)
    b.store(b.offset(memory, b.thread, DOUBLE), x)
    b.barrier()
    b.atomic("min", b.workspace(0), b.thread)
    return b.warp_shuffle(b.load(b.offset(memory, 63 - b.thread, DOUBLE), DOUBLE), b.lane ^ 1)


@pytest.mark.parametrize("arch", PTX_VERSIONS)
def test_threads_cooperate_on_every_architecture(arch):
    ptx = ptx_of(kernel_of(cooperate, DOUBLE, GpuModel(arch)))
    for wanted in (f".target {arch}\n", ".reqntid 64", "st.shared", "bar.sync", "ld.shared", "atom.global.min"):
        assert wanted in ptx
    assert ptx.count("shfl.sync.idx.b32") == 2


@needs_ptxas
@pytest.mark.parametrize("name", ["s8", "u64", "bf16", "f32"])
def test_every_operation_assembles_and_is_exact(name):
    type, kernel = ELEMENT_TYPES[name], GridKernel(GpuModel(), 2, 1)
    for op in operations_on(type):
        if name == "f32" or not op.traits & Trait.TRANSCENDENTAL:
            add_elementwise(kernel, op, op.result_type(type), [type] * (1 + isinstance(op, ops.Binary)))
    assert_assembles(kernel)


@pytest.mark.parametrize(
    "instruction", ["div.approx.f32", "add.rn.ftz.f32", "mul.f64", "neg.f32", "add.bf16x2", "abs.s16", "call.uni"]
)
def test_the_judge_of_exactness_can_fail(instruction):
    with pytest.raises(AssertionError, match="is not exact"):
        assemble_exact(f"\t{instruction} \t%r1, %r2;", "sm_80")


def test_arithmetic_rounds_at_every_step():
    ptx = ptx_of(kernel_of(lambda b, x: b.op("sqrt", x * x + x) / x))
    assert re.findall(r"\t(\S+)\.f32\s", ptx) == ["mul.rn", "add.rn", "sqrt.rn", "div.rn"]


@pytest.mark.parametrize(("type", "sign"), [(FLOAT, 1 << 31), (DOUBLE, 1 << 63)])
def test_a_change_of_sign_keeps_the_rest_of_a_nan(type, sign):
    ptx = ptx_of(kernel_of(lambda b, x: -(b.op("abs", x + x) + x), type))
    assert re.findall(rf"\t(\w+)\.b{type.bits}\s.*(0x\w+);", ptx) == [("and", hex(sign - 1)), ("xor", hex(sign))]


def test_stack_that_is_asked_for_after_a_loop_has_a_fixed_size():
    def compute(b, x):
        with b.loop(0, 5) as i:
            b.store(b.offset(b.result(0), i, FLOAT), x)
        b.store(b.offset(memory := b.stack(128), b.lane, FLOAT), x)
        return b.load(b.offset(memory, b.warp, FLOAT), FLOAT)

    assert "__local_depot0[128]" in ptx_of(kernel_of(compute))


@needs_ptxas
@pytest.mark.parametrize(("operands", "parameters"), [(510, 512), (511, 1), (5000, 1)])
def test_too_many_addresses_for_parameters_come_in_a_table(operands, parameters):
    ptx = ptx_of(kernel_of(lambda b, x: x, operands=operands))
    assert ptx.count(".param .u64") == parameters
    assert parameters > 1 or (f"+{8 * (operands - 1)}]" in ptx and f"+{8 * operands}]" in ptx)
    assemble(ptx)


@pytest.mark.parametrize(
    ("type", "arch", "instructions"),
    [
        (F16, "sm_75", ["cvt.f32.f16", "mul.rn.f32", "cvt.rn.f16.f32"]),
        (F16, "sm_80", ["mul.rn.f16"]),
        (BF16, "sm_80", ["fma.rn.bf16"]),
        (BF16, "sm_90", ["mul.rn.bf16"]),
    ],
)
def test_16_bit_floats_use_the_instructions_that_there_are(type, arch, instructions):
    def compute(b, x):
        return arithmetic.apply(b, ops.Multiply(), type, [type, type], [(x,), (x,)])[0]

    ptx = ptx_of(kernel_of(compute, stored_type(type), GpuModel(arch)))
    assert re.findall(r"\t(\S+\.b?f\d\d)\s", ptx) == instructions


def test_only_a_nan_that_arithmetic_did_not_make_is_kept_in_rounding():
    for compute, is_kept in ((lambda x: x, True), (lambda x: x * x, False)):
        ptx = ptx_of(kernel_of(lambda b, x, compute=compute: narrow(b, BF16, compute(x))))
        assert "cvt.rn.bf16.f32" in ptx and ("setp.nan" in ptx) == is_kept


def test_no_f32_function_computes_in_f64():
    kernel = GridKernel(GpuModel(), 2, 1)
    for op in operations_on(F32):
        add_elementwise(kernel, op, op.result_type(F32), [F32] * (1 + isinstance(op, ops.Binary)))
    assert ".f64" not in ptx_of(kernel)


@pytest.mark.parametrize(
    "compute", [lambda b, x: -x, lambda b, x: b.op("abs", x), lambda b, x: 7 - x], ids=["neg", "abs", "sub"]
)
def test_a_16_bit_integer_is_negated_in_32_bits_and_narrowed(compute):
    kernel = kernel_of(lambda b, x: b.cast("sext", compute(b, x), I32), I16)
    assert re.search(r"(neg|abs|sub)\.s32 (%\w+), .* cvt\.u16\.u32 %\w+, \2;", ptx_of(kernel))
    if shutil.which("ptxas"):
        assert_assembles(kernel)


@pytest.mark.parametrize("name", ["exp", "call", "prefetch"])
def test_what_would_end_the_process_never_reaches_llvm(name):
    kernel = kernel_of(lambda b, x: -x)
    statements = kernel.launches[0].function.body.statements
    at = next(n for n, x in enumerate(statements) if isinstance(x, Assign) and isinstance(x.op, Unary))
    result, (_, x) = statements[at]
    faults = {"exp": Assign(result, Unary("exp", x)), "call": Call("expf", (x,)), "prefetch": Prefetch(x)}
    statements[at] = faults[name]
    with pytest.raises(InternalError, match=f"launch0 has a `{name}`"):
        ptx_of(kernel)


@pytest.mark.parametrize(
    ("build", "said"),
    [
        (lambda: kernel_of(lambda b, x: b.shared(2**18)), "262,144 bytes of shared memory"),
        (lambda: kernel_of(lambda b, x: b.stack(2**20)), "bytes of stack"),
        (lambda: kernel_of(lambda b, x: x, device=GpuModel(max_blocks=2)), "3 blocks"),
    ],
)
def test_a_launch_keeps_to_the_limits(build, said):
    with pytest.raises(UnsupportedError, match=said):
        build()


def test_a_pass_manager_is_freed_once(monkeypatch):
    lib, freed = llvm.ffi.lib, []
    free = lib.LLVMPY_DisposeNewModulePassManger
    monkeypatch.setitem(lib._fntab, "LLVMPY_DisposeNewModulePassManger", lambda passes: freed.append(free(passes)))
    ptx_of(kernel_of(lambda b, x: x))
    assert len(freed) == 1
