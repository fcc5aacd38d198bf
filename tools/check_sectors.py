"""Run every module in some folders on cuda-sim, and require that its kernels use most of the bytes that they fetch.

Each 32-byte sector that a warp's load or store touches counts as fetched, as in `run-hlo-module --profile`.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import hlo_tools
from hlo_tools.debug.arguments.fake import FakeData, fill_elided_constants
from hlo_tools.debug.measuring.benchmark import Workload
from hlo_tools.debug.measuring.traffic import count_traffic
from hlo_tools.ir.module import Module
from hlo_tools.options import Options


def share_used(module: Module, arch: str) -> tuple[float, str]:
    """The percentage over all kernels, and a remark on the one that wastes the most."""
    fill_elided_constants(module)
    options = Options(arch=arch)
    kernels = count_traffic(Workload(module, FakeData(module).arguments(), options), options)
    fetched, used = sum(x.traffic.bytes_fetched for x in kernels), sum(x.traffic.bytes_used for x in kernels)
    if used == fetched:
        return 100, ""
    worst = max(kernels, key=lambda x: x.traffic.bytes_fetched - x.traffic.bytes_used)
    share = worst.traffic.bytes_used / worst.traffic.bytes_fetched
    return 100 * used / fetched, f" ({worst.kernel}, for %{worst.fusions[0]}: {share:.1%})"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--arch", default="sm_80,sm_90,sm_90a", help="a list, with commas")
    parser.add_argument("--every", type=int, default=1, help="take every Nth module only")
    parser.add_argument("--min", type=float, default=90, help="the percentage that each module must reach")
    options = parser.parse_args(arguments)
    paths = [path for folder in options.folders for path in sorted(folder.rglob("*.hlo"))][:: options.every]
    if not paths:
        parser.error("there is no *.hlo in those folders")
    cases, failures = [(path, arch) for path in paths for arch in options.arch.split(",")], 0
    for path, arch in cases:
        try:
            percentage, remark = share_used(hlo_tools.load(path), arch)
            passed, said = percentage >= options.min, f"{percentage:.1f}% used{remark}"
        except hlo_tools.HloError as error:
            passed, said = False, str(error)
        print(f"{path.name} {arch}{'' if passed else ' FAILS'}: {said}", flush=True)
        failures += not passed
    print(f"{len(cases) - failures} of {len(cases)} use at least {options.min:g}% of the bytes in fetched sectors")
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
