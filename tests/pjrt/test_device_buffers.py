"""The plugin on a platform with memory of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, needs_xla


@needs_xla
def test_buffers_stay_on_the_device_between_calls():
    settings = {"JAX_PLATFORMS": "hlo", "HLO_TOOLS_PLATFORM": "cuda-sim"}
    settings["PYTHONPATH"] = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    line = [sys.executable, Path(__file__).with_name("resident_program.py")]
    done = subprocess.run(line, env=os.environ | settings, capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr
    loss = 8 * (0.75**3) ** 2
    # What moves or waits in the loop; whether it is in place; whether the argument is deleted; the loss, and its copy.
    assert json.loads(done.stdout) == {"0": [{}, False, False, loss, 1], "1": [{}, True, True, loss, 1]}
