"""A user's LLVM IR to PTX. LLVM ends the process on IR that it cannot compile, so it gets a process of its own."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from hlo_tools.backend.gpu.device import PTX_VERSIONS, GpuModel
from hlo_tools.errors import HloError, Place, PlatformCrash, Source
from hlo_tools.formats.characters import decoded, is_text
from hlo_tools.platforms.isolation.child import Child
from hlo_tools.runtime.llvm_binding import llvm
from hlo_tools.system import SYSTEM

_BITCODE = (b"BC\xc0\xde", b"\xde\xc0\x17\x0b")
_PTX_VERSION = 87  # later than our own kernels need, since others may use recent intrinsics
_DIAGNOSTIC = re.compile(r"^\s*(?:LLVM ERROR|error): (.*)", re.MULTILINE)


def foreign_ptx(data: bytes, name: str, device: GpuModel, *, level: int = 3, timeout: float | None = None) -> str:
    """`data` is text or bitcode. It goes through LLVM's usual passes for that level of optimisation."""
    child = Child("LLVM")
    try:
        return child.call(_compile, data, name, device, level, timeout=timeout)
    except PlatformCrash as crash:
        if not (diagnostic := _DIAGNOSTIC.search(str(crash))):
            raise
        hint = None
        if "libcall" in diagnostic[1] or "external symbol" in diagnostic[1].lower():
            hint = "a GPU has no C library: link a definition in, or use an llvm.nvvm.* intrinsic"
        raise HloError(f"{name} cannot be compiled for {device.arch}: {diagnostic[1]}", hint=hint) from None
    finally:
        child.close()


def _compile(data: bytes, name: str, device: GpuModel, level: int) -> str:
    from hlo_tools.backend.llvm import machines

    SYSTEM.forbid_core_files()
    module = _parse(data, name)
    if module.triple and not module.triple.startswith(("nvptx64", "unknown")):
        raise HloError(f"{name} is written for {module.triple}", hint=f"the triple must be {device.target.triple}")
    target = replace(device.target, features=frozenset({f"ptx{max(_PTX_VERSION, PTX_VERSIONS[device.arch])}"}))
    with machines.machine_for(target) as machine:
        module.triple, module.data_layout = machine.triple, str(machine.target_data)
        try:
            module.verify()
        except RuntimeError as error:
            raise HloError(f"{name} is not valid LLVM IR: {str(error).strip()}") from None
        machines.run_pipeline(module, machine, level)
        return machines.generate(module, machine, as_object=False).decode(errors="replace")


def _parse(data: bytes, name: str) -> Any:
    if data.startswith(_BITCODE):
        try:
            return llvm.parse_bitcode(data)
        except RuntimeError as error:
            raise HloError(f"{name} is damaged LLVM bitcode: {str(error).splitlines()[-1]}") from None
    if not is_text(data) or "\0" in (text := decoded(data)):
        raise HloError(f"{name} is not LLVM IR, as text or as bitcode")
    text = text.encode(errors="replace").decode()
    try:
        return llvm.parse_assembly(text)
    except RuntimeError as error:
        raise _placed(str(error), Source(name, text)) from None


def _placed(message: str, source: Source) -> HloError:
    if not (found := re.search(r":(\d+):(\d+): error: (.*)", message)):
        return HloError(f"{source.name} is not valid LLVM IR: {message.strip()}")
    line, column = int(found[1]), int(found[2])
    before = source.text.split("\n", line - 1)[:-1]
    start = min(sum(len(x) + 1 for x in before) + column - 1, len(source.text))
    is_hlo = re.search(r"^\s*(HloModule|ENTRY)\b", source.text, re.MULTILINE)
    hint = "this is HLO; use hlo-opt --platform=cuda --stage=ptx" if is_hlo else None
    return HloError(f"not valid LLVM IR: {found[3]}", place=Place(source, start, start + 1), hint=hint)
