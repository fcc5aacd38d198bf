"""Ctrl-C ends a run within a second, wherever native code is."""

import signal
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

import hlo_tools

ADD = "add {\na = f32[] parameter(0)\nb = f32[] parameter(1)\ns = f32[] sine(a)\nROOT c = f32[] add(s, b)\n}\n"
# Each takes a minute or so. The reducer is not associative, so the second is a single task.
MANY_TASKS = f"""{ADD}ENTRY main {{
  x = f32[] parameter(0)
  wide = f32[2000000] broadcast(x), dimensions={{}}
  ROOT y = f32[1970001] reduce-window(wide, x), window={{size=30000}}, to_apply=add
}}"""
ONE_TASK = f"""{ADD}ENTRY main {{
  x = f32[] parameter(0)
  wide = f32[60000,60000] broadcast(x), dimensions={{}}
  ROOT y = f32[] reduce(wide, x), dimensions={{0,1}}, to_apply=add
}}"""


def seconds_to_stop(executable):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    started = time.monotonic()
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
            executable.run([np.float32(1)])
    finally:
        signal.signal(signal.SIGINT, previous)
    return time.monotonic() - started - 0.1


def test_a_parallel_kernel_stops_and_leaves_the_pool_usable():
    executable, before = hlo_tools.compile(hlo_tools.parse(MANY_TASKS)), set(threading.enumerate())
    assert seconds_to_stop(executable) < 1
    for thread in set(threading.enumerate()) - before:
        thread.join(10)
        assert not thread.is_alive()
    double = hlo_tools.parse("ENTRY main {\nx = s32[400000] parameter(0)\nROOT y = s32[400000] add(x, x)\n}")
    x = np.arange(400000, dtype=np.int32)
    np.testing.assert_array_equal(hlo_tools.compile(double).run([x])[0], 2 * x)


def test_a_process_ends_in_the_middle_of_one_long_task():
    script = (
        "import signal, sys, numpy, hlo_tools; signal.signal(signal.SIGINT, signal.default_int_handler);"
        "executable = hlo_tools.compile(hlo_tools.parse(sys.argv[1])); print(flush=True);"
        "executable.run([numpy.float32(1)])"
    )
    with subprocess.Popen([sys.executable, "-c", script, ONE_TASK], stdout=-1, stderr=-1) as process:
        try:
            process.stdout.readline()
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            assert process.wait(3) == -signal.SIGINT
            assert b"KeyboardInterrupt" in process.stderr.read()
        finally:
            process.kill()
