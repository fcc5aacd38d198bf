"""Count launches and temporary memory on `cuda`, beside XLA:GPU. Neither side needs a GPU.

    python tools/measure_launches.py FOLDER TARGET

TARGET is a compute capability, such as 9.0, or a file with XLA's description of a GPU. It needs the xla-gpu extra.
Exits with 1 if a geometric mean of ours over XLA's is above 1.

Where the count is in doubt, it favours XLA:

- Each of our kernel launches and copies counts. Each operation of XLA's schedule counts once, though a sort or a
  library call may launch several kernels. A call to the host counts once on either side.
  Both are given the arguments that the module's header lets them overwrite.
- `listed` counts each loop's body once, and every branch. `executed` multiplies a body by its trip count where that is
  known, and takes the longest branch. A condition counts only where the trip count is unknown. A loop that is one
  kernel lowers `executed` a thousandfold, which could hide many losses, so both must hold.
- The memory is our arena, workspaces included, and XLA's temporary allocation less its largest library workspace.
  Either may be 0, so 4 KiB are added to both. A module with no launch counts as one launch.
- A module that XLA cannot compile is listed, and left out of the means. One that we cannot compile is a failure.
"""

from __future__ import annotations

import argparse
import math
import statistics
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

import hlo_tools
from hlo_tools.analysis.liveness import roles
from hlo_tools.analysis.trip_counts import expected_trips, trip_count
from hlo_tools.backend.gpu.backend import GpuBackend
from hlo_tools.backend.stages import lower
from hlo_tools.errors import HloError, PlatformCrash
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import PLATFORM, device_of
from hlo_tools.platforms.xla.platform import platform_for

_PAGE = 4096
_LIBRARIES = ("__cublas", "__cudnn", "__cub", "xla.gpu.ext.cub")  # the last result of such a call is its workspace

_Count = Callable[[Instruction], int | None]


class Counts(NamedTuple):
    listed: int
    executed: int
    temp_bytes: int

    def over(self, other: Counts) -> tuple[float, float, float]:
        return (
            max(self.listed, 1) / max(other.listed, 1),
            max(self.executed, 1) / max(other.executed, 1),
            (self.temp_bytes + _PAGE) / (other.temp_bytes + _PAGE),
        )


def count_launches(module: Module, own: _Count, trips_of: _Count) -> tuple[int, int]:
    """Listed and executed. `own` gives the launches of an instruction, or None if they are those of its callees."""
    listed: dict[Computation, int] = {}
    executed: dict[Computation, int] = {}

    def of(instr: Instruction) -> tuple[int, int]:
        if (count := own(instr)) is not None:
            return count, count
        everything = sum(listed.get(callee, 0) for callee in instr.op.callees)
        if isinstance(instr.op, ops.While):
            if (trips := trips_of(instr)) is not None:
                return listed[instr.op.body], trips * executed[instr.op.body]
            return everything, executed[instr.op.body] + executed[instr.op.condition]
        return everything, max(executed[callee] for callee in instr.op.callees)

    for computation in roles(module):
        counts = [of(instr) for instr in computation]
        listed[computation], executed[computation] = map(sum, zip(*counts, strict=True))
    return listed[module.entry], executed[module.entry]


def _launches(instr: Instruction) -> int | None:
    if isinstance(instr.op, ops.While | ops.Conditional):
        return None
    return 0 if instr.op.traits & Trait.NO_WORK or isinstance(instr.op, ops.Bitcast) else 1


def count_ours(module: Module, options: Options) -> Counts:
    optimized = PLATFORM.optimize(module, options)
    kernels, buffers, _, merged = lower(optimized, GpuBackend(device_of(options)), {})
    is_first = {member: member is launch.members[0] for launch in merged for member in launch.members}
    donated = {(buffers.arguments[argument], buffers.results[result]) for result, argument in buffers.donations.items()}

    def own(instr: Instruction) -> int | None:
        if instr in is_first:
            return int(is_first[instr])
        if instr in kernels:
            return len(kernels[instr].phases)
        if isinstance(instr.op, ops.Copy) and instr.parent:
            live = buffers.liveness[instr.parent]
            pairs = zip(buffers.of(live.inputs(instr)), buffers.of(live.held[instr]), strict=True)
            return sum(source is not to and (source, to) not in donated for source, to in pairs)
        return _launches(instr)

    return Counts(*count_launches(optimized, own, trip_count), buffers.arena_bytes)


def count_xla(module: Module, options: Options) -> Counts:
    platform = platform_for("gpu")
    made = platform.compilation(platform.optimize(module, options), options)
    assert made.memory is not None
    optimized = made.module()
    workspace = max(_library_workspace(instr) for instr in optimized.instructions())
    return Counts(*count_launches(optimized, _launches, expected_trips), max(made.memory.temp_bytes - workspace, 0))


def _library_workspace(instr: Instruction) -> int:
    is_library = isinstance(instr.op, ops.CustomCall) and instr.op.custom_call_target.startswith(_LIBRARIES)
    results = instr.shape.arrays()
    return results[-1].nbytes if is_library and len(results) > 1 else 0


def summarize(ratios: Mapping[str, tuple[float, float, float]]) -> bool:
    """Print each geometric mean and its worst case. Says whether all hold."""
    holds = True
    for column, title in enumerate(("listed launches", "executed launches", "temporary memory")):
        values = {name: row[column] for name, row in ratios.items()}
        mean, worst = statistics.geometric_mean(values.values()), max(values, key=values.__getitem__)
        above = sum(value > 1 for value in values.values())
        print(
            f"{title}: {mean:.2f} of XLA's, as a geometric mean of {len(values)}; "
            f"more than XLA in {above}; the worst is {values[worst]:.2f}, {worst}"
        )
        holds &= mean <= 1 or math.isclose(mean, 1)
    return holds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("target")
    parser.add_argument("--every", type=int, default=1, help="take every Nth module only")
    options = parser.parse_args()
    paths = sorted(options.folder.rglob("*.hlo"))[:: max(options.every, 1)]
    if not paths:
        parser.error(f"there is no *.hlo in {options.folder}")
    device = Options.of({"xla_gpu_target_config_filename" if Path(options.target).exists() else "arch": options.target})
    try:
        count_xla(hlo_tools.parse("HloModule empty ENTRY main { ROOT x = f32[] parameter(0) }"), device)
    except HloError as error:
        parser.error(f"XLA:GPU cannot be set up with {options.target}: {error}")
    ratios, failures = {}, 0
    print(f"{'ours / XLA':48}{'listed':>12}{'executed':>20}{'temporary bytes':>26}")
    for path in paths:
        try:
            ours = count_ours(module := hlo_tools.parse(path.read_text()), device)
        except HloError as error:
            print(f"{path.stem:48}FAILS: {error}", flush=True)
            failures += 1
            continue
        try:
            theirs = count_xla(module, device)
        except (HloError, PlatformCrash) as error:
            print(f"{path.stem:48}{ours.listed:8} / -, as XLA cannot compile it: {str(error).splitlines()[0][:60]}")
            continue
        ratios[path.stem] = ours.over(theirs)
        cells = (f"{x:,} / {y:,}".rjust(width) for x, y, width in zip(ours, theirs, (12, 20, 26), strict=True))
        print(f"{path.stem:48}{''.join(cells)}", flush=True)
    if not ratios:
        print("nothing was compared")
    return int(not (ratios and summarize(ratios)) or failures > 0)


if __name__ == "__main__":
    sys.exit(main())
