"""Running a program under the plugin. JAX chooses its backend once, so that takes a process of its own."""

import json
import os
import subprocess
import sys
import traceback
from pathlib import Path

from tests.support import ROOT


def run_program(name, *words, **variables):
    """The standard output of a file of this folder."""
    paths = os.pathsep.join([str(ROOT), os.environ["PYTHONPATH"]])
    settings = os.environ | {"JAX_PLATFORMS": "hlo", "PYTHONPATH": paths, "OPENBLAS_NUM_THREADS": "1"} | variables
    line = [sys.executable, Path(__file__).with_name(name), *words]
    done = subprocess.run(line, env=settings, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def check_program(name, *words, **variables):
    """For a program that ends by calling `run_checks`."""
    outcomes = json.loads(run_program(name, *words, **variables))
    assert outcomes and not any(outcomes.values()), "\n".join(filter(None, outcomes.values()))


def run_checks(names):
    """Call each function `check_...`, and print its traceback, or "" if it passed."""
    outcomes = {}
    for name, check in list(names.items()):
        if name.startswith("check_"):
            try:
                check()
                outcomes[name] = ""
            except Exception:
                outcomes[name] = traceback.format_exc()
    print(json.dumps(outcomes))
