"""A program that imports the whole package, then runs each command line of its argument and prints the outcomes."""

import importlib
import json
import pkgutil
import sys

import hlo_tools
from tests.commands import invoke

NOT_FOR_ALL = ("hlo_tools.system.", "hlo_tools.jax", "hlo_tools.pjrt", "hlo_tools.watch.", "hlo_tools.platforms.xla")

for module in pkgutil.walk_packages(hlo_tools.__path__, "hlo_tools."):
    if not module.name.startswith(NOT_FOR_ALL) and "jaxlib" not in module.name:
        importlib.import_module(module.name)
results = (invoke(words, status=None) for words in json.loads(sys.argv[1]))
print(json.dumps([(result.exit_code, result.output) for result in results]))
