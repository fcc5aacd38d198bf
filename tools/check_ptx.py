"""Give NVIDIA's `ptxas` the PTX of every module in some folders, for each architecture. It needs no GPU.

A module fails if `ptxas` complains or spills registers, if an instruction is not exact, or if a kernel with a bf16 dot
has no tensor-core instruction.
"""

from __future__ import annotations

import argparse
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import hlo_tools
from hlo_tools.analysis.fusions import hero_of
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.types import BF16
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import PLATFORM

INEXACT = re.compile(
    r"^\s*(?:\S+\.(?:ftz|approx|full)\b\S*|(?:add|sub|mul|mad|neg|abs)\.b?f\d\d(?:x2)?|(?:neg|abs|sub)\.s16|call\S*)\s",
    re.M,
)
_TENSOR_CORES = re.compile(r"^\s*(?:wmma\.mma|mma\.sync|wgmma\.mma_async)\S*\.bf16", re.M)
_LEAST_SIDE = 16  # a dot with a smaller M, N or K does not fill one instruction


def assemble(ptx: str, arch: str) -> str:
    """What `ptxas` says of each kernel's resources. It raises if `ptxas` has any complaint."""
    command = ["ptxas", f"--gpu-name={arch}", "--warning-as-error", "--verbose", "-o", os.devnull, "-"]
    done = subprocess.run(command, input=ptx, capture_output=True, text=True, timeout=600)
    if done.returncode:
        raise AssertionError(done.stderr.strip())
    return done.stderr


def assemble_exact(ptx: str, arch: str) -> str:
    """Without a rounding mode, an `add` or a `mul` is one that `ptxas` may contract."""
    if found := INEXACT.search(ptx):
        raise AssertionError(f"{found[0].strip()} is not exact")
    return assemble(ptx, arch)


def refuse_spills(said: str) -> int:
    """`said` is from `assemble`. Gives the number of kernels."""
    found = re.findall(r"Function properties for (\w+)\n.* (\d+) bytes spill stores", said)
    if len(found) < said.count("Compiling entry function"):
        raise AssertionError("ptxas does not say whether each kernel spills")
    if spills := [f"{kernel} spills {nbytes} bytes" for kernel, nbytes in found if int(nbytes)]:
        raise AssertionError(", ".join(spills))
    return len(found)


def require_tensor_cores(module: Module, optimized: Module, ptx: str) -> int:
    """Gives the number of fusions that have a bf16 dot."""
    fusions = [x for x in optimized.instructions() if isinstance(x.op, ops.Fusion)]
    wanted = [x.name for x in fusions if _is_bf16_gemm(hero_of(x.op.calls))]
    if not wanted and any(map(_is_bf16_gemm, module.instructions())):
        raise AssertionError("the passes leave none of its bf16 dots")
    entries = [text.partition("(") for text in ptx.split(".entry ")[1:]]
    kernels = [name for name, _, body in entries if _TENSOR_CORES.search(body)]
    users = dict(re.findall(r"^// (\w+): .* for (%.*)$", ptx, re.M))
    served = {name for kernel in kernels for name in re.findall(r"%([^\s,]+)", users[kernel])}
    if missing := [f"%{name}" for name in wanted if name not in served]:
        raise AssertionError(f"there is no tensor-core instruction for {', '.join(missing)}")
    return len(wanted)


def _is_bf16_gemm(instr: Instruction | None) -> bool:
    if instr is None or not isinstance(op := instr.op, ops.Dot) or not all(map(_holds_bf16, instr.operands)):
        return False
    lhs, rhs = (x.array.dims for x in instr.operands)
    k, batch = (math.prod(lhs[d] for d in dims) for dims in (op.lhs_contracting_dims, op.lhs_batch_dims))
    return k >= _LEAST_SIDE and batch > 0 and min(math.prod(lhs), math.prod(rhs)) >= _LEAST_SIDE * k * batch


def _holds_bf16(x: Instruction) -> bool:
    """A pass may have widened it."""
    while x.array.type is not BF16 and len(x.operands) == 1:
        if not (isinstance(x.op, ops.Convert) or x.op.traits & Trait.MOVES_DATA):
            break
        (x,) = x.operands
    return x.array.type is BF16


def check(module: Module, arch: str) -> str:
    options = Options(arch=arch)
    optimized = PLATFORM.optimize(module, options)
    ptx = PLATFORM.stages["ptx"](optimized, options)
    (target,) = re.findall(r"^\.target (\w+)", ptx, re.M)
    kernels = refuse_spills(assemble_exact(ptx, target))
    has_bf16_tensor_cores = int(target.removeprefix("sm_").rstrip("a")) >= 80
    dots = require_tensor_cores(module, optimized, ptx) if has_bf16_tensor_cores else 0
    return f"{kernels} kernels" + f", {dots} bf16 dots on tensor cores" * bool(dots)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--arch", default="sm_80,sm_90,sm_90a", help="a list, with commas")
    parser.add_argument("--every", type=int, default=1, help="take every Nth module only")
    options = parser.parse_args()
    if shutil.which("ptxas") is None:
        parser.error("ptxas is not on the PATH")
    paths = [path for folder in options.folders for path in sorted(folder.rglob("*.hlo"))][:: options.every]
    if not paths:
        parser.error("there is no *.hlo in those folders")
    cases, failures = [(path, arch) for path in paths for arch in options.arch.split(",")], 0
    for path, arch in cases:
        try:
            print(f"{path.name} {arch}: {check(hlo_tools.load(path), arch)}", flush=True)
        except (AssertionError, hlo_tools.HloError, subprocess.TimeoutExpired) as error:
            print(f"{path.name} {arch} FAILS: {error}", flush=True)
            failures += 1
    print(f"{len(cases) - failures} of {len(cases)} pass")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
