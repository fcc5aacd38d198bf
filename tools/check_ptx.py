"""Give NVIDIA's `ptxas` the PTX of every module in some folders, for each architecture. It needs no GPU.

It also fails on an instruction that is not exact, and reports the kernels that spill registers.
"""

from __future__ import annotations

import argparse
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

INEXACT = re.compile(
    r"^\s*(?:\S+\.(?:ftz|approx|full)\b\S*|(?:add|sub|mul|mad|neg|abs)\.b?f\d\d(?:x2)?|(?:neg|abs|sub)\.s16|call\S*)\s",
    re.M,
)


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


def check(path: Path, arch: str) -> str:
    command = [sys.executable, "-c", "from hlo_tools.cli.hlo_opt import main; main()"]
    done = subprocess.run(
        [*command, "--platform=cuda", "--stage=ptx", f"--arch={arch}", path], capture_output=True, text=True
    )
    if done.returncode:
        raise AssertionError(done.stderr.strip())
    said = assemble_exact(done.stdout, arch)
    spills = [int(count) for count in re.findall(r"(\d+) bytes spill stores", said)]
    return f"{len(spills)} kernels" + (f", {sum(map(bool, spills))} spill" if any(spills) else "")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--arch", default="sm_80,sm_90", help="a list, with commas")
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
            print(f"{path.name} {arch}: {check(path, arch)}", flush=True)
        except (AssertionError, subprocess.TimeoutExpired) as error:
            print(f"{path.name} {arch} FAILS: {error}", flush=True)
            failures += 1
    print(f"{len(cases) - failures} of {len(cases)} assemble")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
