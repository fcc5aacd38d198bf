"""The checks of GPU code that need no GPU can fail."""

import pytest

import hlo_tools
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import PLATFORM
from tests.ptxas import needs_ptxas
from tools import check_ptx, check_sectors

DOT = """HloModule m
ENTRY main {
  x = bf16[128,64] parameter(0)
  ROOT y = bf16[128,128] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}
}"""


@needs_ptxas
def test_a_spill_fails():
    """All 64 words are loaded before any is stored."""
    loads = "".join(f"ld.volatile.global.b32 %r{n}, [%p+{4 * n}];" for n in range(64))
    stores = "".join(f"st.volatile.global.b32 [%p], %r{n};" for n in range(64))

    def said(registers):
        head = f".version 7.0\n.target sm_80\n.address_size 64\n.entry k(.param .u64 p) .maxnreg {registers}"
        body = f".reg .b32 %r<64>; .reg .b64 %p; ld.param.u64 %p, [p]; {loads} {stores} ret;"
        return check_ptx.assemble(f"{head} {{ {body} }}", "sm_80")

    assert check_ptx.refuse_spills(said(128)) == 1
    with pytest.raises(AssertionError, match=r"k spills \d+ bytes"):
        check_ptx.refuse_spills(said(32))


def test_a_bf16_dot_without_tensor_cores_fails():
    module, options = hlo_tools.parse(DOT), Options(arch="7.0")
    optimized = PLATFORM.optimize(module, options)
    ptx = PLATFORM.stages["ptx"](optimized, options)
    with pytest.raises(AssertionError, match="no tensor-core instruction for %dot_fusion"):
        check_ptx.require_tensor_cores(module, optimized, ptx)
    with_one = ptx.replace("\tret;", "\twmma.mma.sync.aligned.row.col.m16n16k16.f32.bf16.bf16.f32 ...;")
    assert check_ptx.require_tensor_cores(module, optimized, with_one) == 1


@pytest.mark.parametrize(("stride", "status"), [(1, 0), (16, 1)])
def test_wasted_sectors_fail(tmp_path, stride, status):
    root = f"ROOT y = f32[512] slice(x), slice={{[0:{512 * stride}:{stride}]}}"
    (tmp_path / "m.hlo").write_text(f"HloModule m\nENTRY main {{ x = f32[8192] parameter(0) {root} }}")
    assert check_sectors.main([str(tmp_path), "--arch=8.0"]) == status
