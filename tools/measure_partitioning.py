"""What partitioning leaves each device to do. Nothing is run.

    python tools/measure_partitioning.py FILE...    # those of the modules that have `num_partitions`
    python tools/measure_partitioning.py --scaling  # one training step, from 4 to 512 devices

Work is the flops of dots and convolutions, and the even share is that of the whole module over its partitions. Both
count a loop's trips where they are known. With files, it exits with 1 if a module fails to partition or to verify.
"""

import re
import sys
import time
from pathlib import Path

import hlo_tools
from hlo_tools.analysis.communication import exchanges
from hlo_tools.analysis.cost import Costs, executions
from hlo_tools.analysis.devices import is_per_device
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.sharded_shapes import tiling_of

PASSES = ["sharding-propagation", "spmd-partitioning"]
BATCH, WIDTH, HIDDEN = 32768, 4096, 16384

# A step of gradient descent on relu(x @ up) @ down, with the error as its own gradient.
STEP = """
HloModule step, num_partitions=$DEVICES
ENTRY main {
  x = f32[$B,$W] parameter(0), sharding=$x
  up = f32[$W,$H] parameter(1), sharding=$up
  down = f32[$H,$W] parameter(2), sharding=$down
  zero = f32[] constant(0)
  zeros = f32[$B,$H] broadcast(zero), dimensions={}
  h = f32[$B,$H] dot(x, up), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding=$h
  a = f32[$B,$H] maximum(h, zeros)
  y = f32[$B,$W] dot(a, down), lhs_contracting_dims={1}, rhs_contracting_dims={0}, sharding=$x
  dy = f32[$B,$W] subtract(y, x)
  da = f32[$B,$H] dot(dy, down), lhs_contracting_dims={1}, rhs_contracting_dims={1}
  active = pred[$B,$H] compare(h, zeros), direction=GT
  dh = f32[$B,$H] select(active, da, zeros)
  dup = f32[$W,$H] dot(x, dh), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  ddown = f32[$H,$W] dot(a, dy), lhs_contracting_dims={0}, rhs_contracting_dims={0}
  new_up = f32[$W,$H] subtract(up, dup)
  new_down = f32[$H,$W] subtract(down, ddown)
  ROOT new = (f32[$W,$H], f32[$H,$W]) tuple(new_up, new_down), sharding={$up, $down}
}"""


def products(module: Module) -> dict[Instruction, int]:
    costs = Costs()
    return {
        instr: costs.of(instr).flops * times
        for computation, times in executions(module.entry).items()
        for instr in computation
        if isinstance(instr.op, ops.Dot | ops.Convolution | ops.RaggedDot)
    }


def total_work(module: Module) -> int:
    """A product in a manual region is there once, but each of the region's devices computes one of its own."""
    annotated, devices = hlo_tools.run_passes(module, PASSES[:1]), module.num_partitions
    tilings = {x: x.sharding and tiling_of(x.sharding, x.shape, devices) for x in products(annotated)}
    return sum(flops * (t.manual.count if (t := tilings[x]) else 1) for x, flops in products(annotated).items())


def measure(module: Module) -> tuple[Module, int, float, int, float]:
    """The per-device module, its work, that over the even share, the bytes that it sends, and the seconds taken."""
    start = time.process_time()
    local = hlo_tools.run_passes(module, PASSES)
    seconds = time.process_time() - start
    hlo_tools.verify(local)
    work, total = sum(products(local).values()), total_work(module)
    sent = sum(times * exchange.sent_bytes for _, times, exchange in exchanges(local))
    return local, work, work * module.num_partitions / total if total else 1.0, sent, seconds


def report_files(paths: list[Path]) -> int:
    print("| Module | Partitions | Seconds | Work over the even share | GB sent | Computed whole |")
    print("|---|---|---|---|---|---|")
    ratios, failures = [], 0
    for path in paths:
        name = path.name.partition(".hlo")[0]
        try:
            if (module := hlo_tools.load(path)).num_partitions == 1:
                continue
            if is_per_device(module):
                print(f"| {name} | {module.num_partitions} | | per device already | | |", flush=True)
                continue
            local, _, ratio, sent, seconds = measure(module)
        except hlo_tools.HloError as error:
            print(f"| {name} | fails: {error.message} |", flush=True)
            failures += 1
            continue
        ratios.append(ratio)
        whole = ", ".join(remark.partition(" is computed")[0] for remark in local.remarks)
        row = [name, module.num_partitions, f"{seconds:.1f}", f"{ratio:.2f}", f"{sent / 1e9:.3g}", whole]
        print(f"| {' | '.join(map(str, row))} |", flush=True)
    even = sum(ratio <= 2 for ratio in ratios)
    print(f"\n{len(ratios)} partition and verify, {even} of them within twice the even share; {failures} fail")
    return int(failures > 0 or not ratios)


def strategies(devices: int) -> dict[str, dict[str, str]]:
    rows, columns = f"{{devices=[{devices},1]<=[{devices}]}}", f"{{devices=[1,{devices}]<=[{devices}]}}"
    model = 1 << (devices.bit_length() - 1) // 2
    grid = f"{{devices=[{devices // model},{model}]<=[{devices}]}}"
    transposed = f"{{devices=[{model},{devices // model}]<=[{devices // model},{model}]T(1,0)}}"
    return {
        "Data": {"x": rows, "h": rows, "up": "{replicated}", "down": "{replicated}"},
        "Fully sharded": {"x": rows, "h": rows, "up": rows, "down": columns},
        "Tensor": {"x": "{replicated}", "h": columns, "up": columns, "down": rows},
        "Both, on a square mesh": {"x": grid, "h": grid, "up": grid, "down": transposed},
    }


def training_step(devices: int, shardings: dict[str, str]) -> Module:
    values = {"DEVICES": devices, "B": BATCH, "W": WIDTH, "H": HIDDEN, **shardings}
    return hlo_tools.parse(re.sub(r"\$(\w+)", lambda found: str(values[found[1]]), STEP))


def report_scaling() -> int:
    names = list(strategies(4))
    print(f"Gflop and MB sent, for each device\n\n| Devices | {' | '.join(names)} |\n{'|---' * (len(names) + 1)}|")
    for devices in (4 << k for k in range(8)):
        figures = [measure(training_step(devices, shardings)) for shardings in strategies(devices).values()]
        cells = [f"{work / 1e9:,.0f} / {sent / 1e6:,.0f}" for _, work, _, sent, _ in figures]
        print(f"| {devices} | {' | '.join(cells)} |", flush=True)
    return 0


if __name__ == "__main__":
    if not sys.argv[1:]:
        sys.exit(__doc__)
    sys.exit(report_scaling() if sys.argv[1:] == ["--scaling"] else report_files(list(map(Path, sys.argv[1:]))))
