"""What a program's other threads can do and see while one of them compiles."""

import gc
import os
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest

import hlo_tools
from hlo_tools import _forks, _tuning
from hlo_tools.formats.limits import MAX_NESTING

needs_fork = pytest.mark.skipif(sys.platform != "linux", reason="only there is it safe to fork")

FORKING = """
import os, signal, sys, threading, time, hlo_tools
def work(n):
    hlo_tools.compile(hlo_tools.parse(f"y = f32[{n}] negate(f32[{n}] x)"))
def background():
    while not done.is_set():
        work(99)
done = threading.Event()
(thread := threading.Thread(target=background)).start()
for moment in ("numpy", "logging", "llvmlite", "hlo_tools.backend.compile", "sys"):
    while moment not in sys.modules:
        time.sleep(0.001)
    if not (child := os.fork()):
        signal.alarm(60)
        work(7)
        os._exit(0)
    print(os.waitpid(child, 0)[1])
done.set()
"""


@needs_fork
def test_a_child_can_compile_although_it_was_forked_during_imports_and_compilations():
    done = subprocess.run([sys.executable, "-Wignore", "-c", FORKING], capture_output=True, text=True, timeout=300)
    assert (done.stdout.split(), done.stderr) == (["0"] * 5, "")


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_fork_does_not_wait_for_ever_for_a_thread_that_waits_for_it(monkeypatch):
    monkeypatch.setattr(_forks, "_STALLED_SECONDS", 0.05)
    inside, forked = threading.Event(), threading.Event()

    @_forks.delaying_forks()
    def wait():
        inside.set()
        forked.wait(60)

    (thread := threading.Thread(target=wait)).start()
    inside.wait()
    if not (child := os.fork()):
        os._exit(len(_forks._busy))
    assert thread.is_alive()
    forked.set()
    assert os.waitpid(child, 0)[1] == 0


def settings():
    python = gc.get_threshold(), gc.isenabled(), sys.getswitchinterval(), sys.getrecursionlimit(), sys.stdout
    return *python, tuple(warnings.filters), signal.getsignal(signal.SIGINT), tuple(os.environ.items())


@pytest.mark.parametrize("platform", ["cpu", "interpreter"])
def test_no_setting_changes_while_there_is_another_thread(monkeypatch, platform):
    monkeypatch.setattr(_tuning, "_is_command", False)  # other tests run commands in this process
    for module, name in ((gc, "set_threshold"), (gc, "disable"), (gc, "freeze"), (sys, "setswitchinterval")):
        monkeypatch.delattr(module, name)
    seen = set()

    def work():
        executable = hlo_tools.compile(hlo_tools.parse("y = f32[4] negate(f32[4] x)"), platform)
        seen.add(("result", *executable.run([np.ones(4, np.float32)])[0]))

    before = settings()
    (thread := threading.Thread(target=work)).start()
    while True:
        seen.add(settings())
        thread.join(0.001)
        if not thread.is_alive():
            break
    assert seen == {before, ("result", -1, -1, -1, -1)}


N = MAX_NESTING
DEEPEST = {
    "constant": f"ROOT x = {'(' * N}f32[]{')' * N} constant({'(' * N}1{')' * N})",
    "operands": f"x = f32[] parameter(0)  ROOT y = negate({'negate(' * N}x{')' * N})",
    "calls": f"{'ROOT c = f32[] call(), to_apply={ ' * N} ROOT c = f32[] constant(1) {'}' * N}",
}


@pytest.mark.parametrize(("kind", "size"), [("constant", 1), ("operands", N + 2), ("calls", N + 1)])
def test_the_deepest_text_needs_no_higher_limit_on_recursion(monkeypatch, kind, size):
    monkeypatch.delattr(sys, "setrecursionlimit")
    assert len(list(hlo_tools.parse(f"ENTRY main {{ {DEEPEST[kind]} }}").instructions())) == size
