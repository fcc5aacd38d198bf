"""Checks of the cuda platform that need a driver. They run on a real GPU, and on the mock of NVIDIA's library."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hlo_tools
from hlo_tools.backend.gpu import kernel
from hlo_tools.debug.measuring.benchmark import Workload
from hlo_tools.debug.measuring.profile import profile
from hlo_tools.options import Options
from hlo_tools.runtime.device_buffer import DeviceBuffer
from hlo_tools.runtime.distributed.devices import Device
from tests.generators.loops import random_loops

DOUBLING = """
add { a = s32[] parameter(0)  b = s32[] parameter(1)  ROOT c = s32[] add(a, b) }
again { x = s32[5,300] parameter(0)  zero = s32[] constant(0)  limit = s32[] constant(100000000)
  sum = s32[] reduce(x, zero), dimensions={0,1}, to_apply=add
  ROOT more = pred[] compare(sum, limit), direction=LT }
double { x = s32[5,300] parameter(0)  ROOT y = s32[5,300] add(x, x) }
ENTRY main { x = s32[5,300] parameter(0)  none = f32[0] parameter(1)
  y = s32[5,300] while(x), condition=again, body=double
  ROOT all = (s32[5,300], s32[5,300], f32[0]) tuple(y, x, none) }
"""
NUMBERS, NONE = np.arange(1500, dtype=np.int32).reshape(5, 300), np.empty(0, np.float32)

COUNTED = """
more { s = (s32[], s32[5,300]) parameter(0)  i = get-tuple-element(s), index=0
  ROOT p = compare(i, s32[] constant(150)), direction=LT }
step { s = (s32[], s32[5,300]) parameter(0)  i = get-tuple-element(s), index=0  x = get-tuple-element(s), index=1
  b = s32[5,300] broadcast(i), dimensions={}  r = reverse(x), dimensions={1}
  ROOT t = tuple(add(i, s32[] constant(1)), add(r, b)) }
ENTRY main { x = s32[5,300] parameter(0)  ROOT w = while(tuple(s32[] constant(0), x)), condition=more, body=step }
"""
# A loop of known length, in which a switch picks between nothing, an `if` and a loop of unknown length.
NESTED = """
keep { ROOT x = s32[7] parameter(0) }
flip { x = s32[7] parameter(0)  ROOT y = s32[7] reverse(x), dimensions={0} }
either { x = s32[7] parameter(0)  h = s32[1] slice(x), slice={[2:3]}  s = s32[] reshape(h)  c = s32[] constant(40)
  p = pred[] compare(s, c), direction=LT
  ROOT y = s32[7] conditional(p, x, x), true_computation=flip, false_computation=keep }
large { x = s32[7] parameter(0)  h = s32[1] slice(x), slice={[0:1]}  s = s32[] reshape(h)  c = s32[] constant(9)
  ROOT p = pred[] compare(s, c), direction=GT }
halve { x = s32[7] parameter(0)  two = s32[7] constant({2,2,2,2,2,2,2})  ROOT y = s32[7] divide(x, two) }
shrink { x = s32[7] parameter(0)  ROOT y = s32[7] while(x), condition=large, body=halve }
more { s = (s32[], s32[7]) parameter(0)  i = s32[] get-tuple-element(s), index=0  n = s32[] constant(37)
  ROOT p = pred[] compare(i, n), direction=LT }
step { s = (s32[], s32[7]) parameter(0)  i = s32[] get-tuple-element(s), index=0
  x = s32[7] get-tuple-element(s), index=1
  one = s32[] constant(1)  five = s32[] constant(5)  r = s32[] remainder(i, five)  k = s32[] subtract(r, one)
  y = s32[7] conditional(k, x, x, x), branch_computations={keep, shrink, either}
  b = s32[7] broadcast(i), dimensions={}  z = s32[7] add(y, b)  j = s32[] add(i, one)
  ROOT t = (s32[], s32[7]) tuple(j, z) }
ENTRY main { x = s32[7] parameter(0)  zero = s32[] constant(0)  s = (s32[], s32[7]) tuple(zero, x)
  ROOT w = (s32[], s32[7]) while(s), condition=more, body=step }
"""
# Kernels that can run side by side, a copy of an odd size, and a result in the memory of an argument that others read.
STEP = """HloModule step, input_output_alias={ {0}: (0, {}, may-alias) }
ENTRY main { x = s32[301] parameter(0)  y = s32[301] parameter(1)  b = s8[4099] parameter(2)
  r = s32[301] reverse(x), dimensions={0}  held = s32[301] opt-barrier(r)  u = s32[301] add(held, y)
  v = s32[301] add(x, y)  ROOT t = (s32[301], s32[301], s8[4099]) tuple(v, u, b) }
"""
STEP_ARGUMENTS = [np.arange(301, dtype=np.int32), np.ones(301, np.int32), np.arange(4099).astype(np.int8)]


def compiled(text, options=None):
    return hlo_tools.compile(hlo_tools.parse(text), "cuda", options=options)


def check_against_interpreter(text, args):
    np.testing.assert_equal(compiled(text).run(args), hlo_tools.compile(hlo_tools.parse(text), "interpreter").run(args))


def check_threads():
    executable = compiled(DOUBLING)
    with ThreadPoolExecutor(3) as pool:
        for n, (doubled, same, none) in enumerate(pool.map(executable.run, [[NUMBERS + n, NONE] for n in range(6)])):
            assert (doubled == (NUMBERS + n) * 128).all() and (same == NUMBERS + n).all() and none.size == 0


def check_many_operands():
    count = kernel.MAX_PARAMETERS + 8
    lines = "".join(f"p{n} = s32[1] parameter({n})\n" for n in range(count))
    root = f"ROOT all = s32[{count}] concatenate({', '.join(f'p{n}' for n in range(count))}), dimensions={{0}}"
    (joined,) = compiled(f"ENTRY main {{ {lines} {root} }}").run([np.int32([n]) for n in range(count)])
    assert joined.tolist() == list(range(count))


def check_control_flow(random_count=1):
    check_against_interpreter(NESTED, [np.int32([100, 3, 50, 7, 1, 0, 77])])
    check_against_interpreter(COUNTED, [NUMBERS])
    rng = random.Random(0)
    for _ in range(random_count):
        check_against_interpreter(
            random_loops(rng), [np.int32([3, -1, 4]), np.int32([2, 7, 1]), np.int32(rng.randint(0, 3))]
        )


def check_buffers_that_move():
    """All results are kept, so each run has new addresses, and is enqueued before the previous one has ended."""
    executor = compiled(STEP).device_executor
    shapes = executor.program.results
    for donated in ((), (0,)):
        buffers, kept = [DeviceBuffer.holding(executor.memory, x) for x in STEP_ARGUMENTS], []
        for _ in range(7):
            buffers = executor.enqueue(buffers, donated)
            kept.append(buffers[1:])
        x, y, b = STEP_ARGUMENTS
        for results in kept:
            x, y = x + y, x[::-1] + y
            np.testing.assert_equal([r.read(shape) for r, shape in zip(results, shapes[1:], strict=True)], [y, b])


class _Interrupted(Device):
    def checkpoint(self):
        raise KeyboardInterrupt


def check_interrupt():
    """Zeros never grow, so the loop is endless. The device is free for the next run."""
    executable = compiled(DOUBLING)
    with pytest.raises(KeyboardInterrupt):
        executable.device_executor.run_on(_Interrupted(), [NUMBERS * 0, NONE], None)
    assert (executable.run([NUMBERS, NONE])[0] == NUMBERS * 128).all()


def check_profile():
    workload = Workload(hlo_tools.parse(DOUBLING), [NUMBERS, NONE], Options())
    kernels = profile(workload, Options(), 0, "cuda").kernels
    assert {7, 8} <= {x.calls for x in kernels} or any(x.opcode == "while" for x in kernels)  # merged, or not
    return kernels


ALL = [check_threads, check_control_flow, check_buffers_that_move, check_interrupt, check_profile]
