"""Where the compiler's threads run."""

import os

import pytest

from hlo_tools.backend.threads import CompilerThreads


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="the system has no affinity masks")
def test_threads_on_other_cores_leave_one_to_the_caller():
    allowed = os.sched_getaffinity(0)
    with CompilerThreads(1, on_other_cores=True) as apart, CompilerThreads(1) as anywhere:
        cores = apart.submit(os.sched_getaffinity, 0).result()
        assert cores <= allowed and len(cores) == max(len(allowed) - 1, 1)
        assert anywhere.submit(os.sched_getaffinity, 0).result() == allowed
    assert os.sched_getaffinity(0) == allowed
