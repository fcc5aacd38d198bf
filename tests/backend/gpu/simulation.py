"""Running a module on the simulator with schedules of a test's choosing."""

from dataclasses import replace

from hlo_tools.analysis.fusions import hero_of
from hlo_tools.analysis.liveness import roles
from hlo_tools.backend.compile import compile_module
from hlo_tools.backend.gpu.backend import SimulatorBackend
from hlo_tools.backend.gpu.contraction.choose import Candidates
from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.ir import ops
from hlo_tools.options import Options
from hlo_tools.platforms.cuda import SIMULATED
from hlo_tools.runtime.cuda.executor import load_on
from hlo_tools.runtime.cuda.simulator import Simulator

BACKEND = SimulatorBackend(GpuModel())


def optimized(module):
    return SIMULATED.optimize(module, Options())


def fusions_of(fused):
    return [x for computation in roles(fused) for x in computation if isinstance(x.op, ops.Fusion)]


def simulate(fused, args, schedules, backend=BACKEND):
    """The results with threads in each order. A race or a stray access is an error."""
    program = compile_module(fused, backend, lambda module: module, schedules)
    simulators = (Simulator(GpuModel.memory_bytes, reverse=reverse, races=True) for reverse in (False, True))
    return [load_on(simulator, program).run(args, False, None) for simulator in simulators]


def simulate_changed(module, args, change=lambda fusion, schedule: schedule):
    """`change` is given each fusion and its default schedule."""
    fused = optimized(module)
    return simulate(fused, args, {x.name: change(x, BACKEND.choose_schedule(x)) for x in fusions_of(fused)})


def any_gemm_schedule(rng, fusion, device, unit=None):
    """One of the candidates, perhaps with a split along K."""
    schedules = Candidates(fusion.op.calls, hero_of(fusion.op.calls), device)
    c, schedule = schedules.c, rng.choice([x for x in schedules if unit in (None, x.tiling.unit)])
    tiling = replace(schedule.tiling, split_k=rng.choice([1, rng.randint(1, schedule.tiling.k_tiles(c))]))
    return replace(schedule, tiling=tiling) if tiling.stages >= min(2, tiling.steps(c)) else schedule
