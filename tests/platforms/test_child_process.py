"""A crash or a hang in a child process is a verdict, and the next module is served as usual."""

import ctypes
import faulthandler
import os
import select
import subprocess
import sys
import time

import numpy as np
import pytest

import hlo_tools
from hlo_tools.cli.command import Status, diagnose
from hlo_tools.errors import InternalError, PlatformCrash, UnsupportedError
from hlo_tools.options import Options
from hlo_tools.platforms import registry
from hlo_tools.platforms.interpreter import Interpreted
from hlo_tools.platforms.isolation.child import Child
from hlo_tools.platforms.isolation.remote import guarded, isolated

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning", "ignore:.*fork:RuntimeWarning")

NEGATE = hlo_tools.parse("ENTRY main {\nx = s32[] parameter(0)\nROOT y = s32[] negate(x)\n}")
CRASH, HANG, RAISE = 1, 2, 3


class Moody(Interpreted):
    def _execute(self, args, donate, feeds):
        if args[0] == CRASH:
            faulthandler.disable()
            os.write(2, b"Check failed: all is lost\n")
            ctypes.string_at(0)
        if args[0] == HANG:
            time.sleep(60)
        if args[0] == RAISE:
            raise KeyError("lost")
        return super()._execute(args, donate, feeds)


MOODY = registry.Platform("moody", Moody)


@pytest.mark.parametrize(
    ("argument", "error", "message"),
    [
        (CRASH, PlatformCrash, r"running \w+: moody crashed: signal 11 .*\n  Check failed: all is lost"),
        (HANG, PlatformCrash, "moody timed out after 1 s"),
        (RAISE, InternalError, "KeyError: 'lost'"),
    ],
)
def test_a_failure_has_status_3_and_the_executable_still_works(argument, error, message):
    executable = isolated(MOODY, timeout=1).build(NEGATE, Options())
    with pytest.raises(error, match=message) as caught:
        executable.run([np.int32(argument)])
    assert diagnose(caught.value)[0] is Status.CRASH
    assert executable.run([np.int32(7)]) == [-7]


def test_one_process_serves_until_it_dies():
    child = Child("worker")
    first = child.call(os.getpid)
    assert child.call(os.getpid) == first != os.getpid()
    with pytest.raises(PlatformCrash, match="exit status 9"):
        child.call(os._exit, 9)
    assert child.call(os.getpid) != first
    child.close()


def test_a_busy_child_dies_with_its_parent():
    script = (
        "from hlo_tools.platforms.isolation.child import Child;"
        "Child('worker').call(exec, 'import time; print(flush=True); time.sleep(30)')"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.kill()
        assert select.select([parent.stdout], [], [], 5)[0]
        assert parent.stdout.read() == b""  # the pipe ends once the child has gone too


def test_feeds_reach_native_code_in_the_child():
    module = hlo_tools.parse("""ENTRY main {
      t = token[] after-all()
      in = (s32[2], token[]) infeed(t)
      x = s32[2] get-tuple-element(in), index=0
      y = s32[2] add(x, x)
      ROOT out = token[] outfeed(y, t), outfeed_shape=s32[2]
    }""")
    feeds = hlo_tools.Feeds([[np.int32([3, 4])]])
    executable = isolated(registry.find("cpu")).build(module, Options())
    executable.run([], feeds=feeds)
    assert feeds.outfeed[0][0].tolist() == [6, 8]
    with pytest.raises(hlo_tools.HloError, match="the queue is empty"):
        executable.run([], feeds=feeds)


def test_a_refusal_points_into_the_users_text():
    module = hlo_tools.parse('ENTRY main {\n\n\n\n\n\nROOT y = f32[] custom-call(), custom_call_target="mystery"\n}')
    with pytest.raises(UnsupportedError, match="mystery") as caught:
        isolated(registry.find("cpu")).build(module, Options())
    assert caught.value.place == module.entry.root.place


def test_commands_isolate_only_foreign_platforms_and_those_with_a_time_limit():
    cpu, xla = registry.find("cpu"), registry.find("xla")
    assert guarded(cpu) is cpu
    assert guarded(cpu, 5).compile is not cpu.compile
    assert guarded(xla).compile is not xla.compile
