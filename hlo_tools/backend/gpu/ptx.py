"""LLVM text to PTX. No device, driver or CUDA toolkit is involved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.gpu.nvptx import nvptx_text
from hlo_tools.backend.llvm import machines
from hlo_tools.runtime.cuda.code import PtxCode
from hlo_tools.runtime.llvm_binding import llvm

_SIGN_CHANGE = re.compile(r"^\t(neg|abs)\.b?f(16|32|64)(x2)?(\s[^;]*);", re.MULTILINE)
_NEGATION_IN_16_BITS = re.compile(r"^\t(neg|abs|sub)\.s16\s+([^;]*);", re.MULTILINE)


def ptx_code(launches: Mapping[str, Launch], device: GpuModel) -> PtxCode:
    text = ptx(nvptx_text(launches), device) if launches else ""
    return PtxCode(device.arch, text, {name: launch.config for name, launch in launches.items()})


def ptx(text: str, device: GpuModel) -> str:
    """Only for text that we generated. LLVM may abort on any other, so `ptx-opt` compiles in a child process."""
    with machines.machine_for(device.target) as machine, machines.parsed(text, machine) as module:
        _run_cleanup_passes(module, machine)
        generated = machines.generate(module, machine, as_object=False).decode()
    return _NEGATION_IN_16_BITS.sub(_in_32_bits, _SIGN_CHANGE.sub(_as_bit_operation, generated))


def optimized(text: str, device: GpuModel) -> str:
    """The module as LLVM's code generator gets it."""
    with machines.machine_for(device.target) as machine, machines.parsed(text, machine) as module:
        _run_cleanup_passes(module, machine)
        return str(module)


def _as_bit_operation(found: re.Match[str]) -> str:
    """PTX's `neg` and `abs` give any NaN for a NaN, where only the sign may change.

    This cannot be fixed in the IR: LLVM turns the same operations on bits back into those two.
    """
    name, width, is_pair, operands = found.groups()
    bits, signs = (32, 0x8000_8000) if is_pair else (int(width), 1 << int(width) - 1)
    operation, mask = ("xor", signs) if name == "neg" else ("and", (1 << bits) - 1 - signs)
    return f"\t{operation}.b{bits}{operands}, {mask:#x};"


def _in_32_bits(found: re.Match[str]) -> str:
    """`ptxas` negates an s16 in a 32-bit register and does not narrow it again, so -32768 gives +32768.

    It does the same for a `sub` from what it finds to be 0. In the IR, LLVM would narrow 32-bit operations again.
    """
    result, *operands = found[2].split(", ")
    wide = [f"%wide{number}" for number in range(len(operands))]
    widening = " ".join(f"cvt.s32.s16 {to}, {x};" for to, x in zip(wide, operands, strict=True))
    operation = f"{found[1]}.s32 %wide0, {', '.join(wide)};"
    return f"\t{{ .reg .b32 %wide<2>; {widening} {operation} cvt.u16.u32 {result}, %wide0; }}"


def _run_cleanup_passes(module: Any, machine: Any) -> None:
    """The driver optimises PTX in full, so little is done here."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    machines.run_passes(passes, module, machine)
