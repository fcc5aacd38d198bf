"""LLVM text to PTX. No device, driver or CUDA toolkit is involved."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import llvmlite.binding as llvm

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.backend.gpu.kernel import Launch
from hlo_tools.backend.gpu.nvptx import nvptx_text
from hlo_tools.backend.llvm import machines
from hlo_tools.runtime.cuda.code import PtxCode

_SIGN_CHANGE = re.compile(r"^\t(neg|abs)\.f(32|64)(\s[^;]*);", re.MULTILINE)


def ptx_code(launches: Mapping[str, Launch], device: GpuModel) -> PtxCode:
    text = ptx(nvptx_text(launches), device) if launches else ""
    return PtxCode(device.arch, text, {name: launch.config for name, launch in launches.items()})


def ptx(text: str, device: GpuModel) -> str:
    """Only for text that we generated. LLVM may abort on any other, so `ptx-opt` compiles in a child process."""
    with machines.machine_for(device.target) as machine, machines.parsed(text, machine) as module:
        _run_cleanup_passes(module, machine)
        return _SIGN_CHANGE.sub(_as_bit_operation, machines.generate(module, machine, as_object=False).decode())


def optimized(text: str, device: GpuModel) -> str:
    """The module as LLVM's code generator gets it."""
    with machines.machine_for(device.target) as machine, machines.parsed(text, machine) as module:
        _run_cleanup_passes(module, machine)
        return str(module)


def _as_bit_operation(found: re.Match[str]) -> str:
    """PTX's `neg` and `abs` give any NaN for a NaN, where only the sign may change.

    This cannot be fixed in the IR: LLVM turns the same operations on bits back into those two.
    """
    name, bits, operands = found.groups()
    sign = 1 << int(bits) - 1
    return f"\txor.b{bits}{operands}, {sign:#x};" if name == "neg" else f"\tand.b{bits}{operands}, {sign - 1:#x};"


def _run_cleanup_passes(module: Any, machine: Any) -> None:
    """The driver optimises PTX in full, so little is done here."""
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_dead_code_elimination_pass()
    machines.run_passes(passes, module, machine)
