"""Settings for lit, which runs the RUN lines of each .hlo file in this folder. It defines `config`."""

# ruff: noqa: F821
import atexit
import os
import shlex
import shutil
import sysconfig
import tempfile
from pathlib import Path

import lit.formats

config.name = "hlo_example_plugin"
config.test_format = lit.formats.ShTest()
config.suffixes = [".hlo"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = tempfile.mkdtemp(prefix="lit-")  # where %t is, so that the sources stay clean
atexit.register(shutil.rmtree, config.test_exec_root, ignore_errors=True)

# lit clears the environment. The commands are those beside the Python that runs lit, activated or not.
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")
config.environment["HLO_TOOLS_PLUGINS"] = "off"  # test this copy of the plug-in, and no installed one

plugin = Path(__file__).resolve().parents[1] / "hlo_example_plugin.py"
config.substitutions.append(("%plugin", shlex.quote(f"--plugin={plugin}")))
if not shutil.which("FileCheck", path=config.environment["PATH"]):
    config.substitutions.append((r"\bFileCheck\b", "filecheck"))  # the port to Python
