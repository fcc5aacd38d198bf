"""Adding passes, simplifier rules, platforms and custom-call targets from outside the package.

A plug-in is a Python module that calls these functions as it is imported. It is found through the entry point group
`hlo_tools.plugins`, or named by `--plugin=FILE.py`. Every command imports this package, so it imports little.
"""

from hlo_tools.errors import PluginError, PluginWarning
from hlo_tools.plugins.backends import register_loop_platform, register_platform
from hlo_tools.plugins.custom_calls import register_c_custom_call, register_custom_call, register_ffi_handler
from hlo_tools.plugins.passes import register_pass, register_rule

__all__ = [
    "PluginError",
    "PluginWarning",
    "register_c_custom_call",
    "register_custom_call",
    "register_ffi_handler",
    "register_loop_platform",
    "register_pass",
    "register_platform",
    "register_rule",
]
