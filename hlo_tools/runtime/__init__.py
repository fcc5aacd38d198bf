"""Internal: all that a compiled `Program` needs to run. It imports no compiler.

`program` is the value that every backend gives. `cpu` executes one natively, and `host_driven` through a device's
driver, such as those in `cuda`. Both call out to `host` for libraries, and to `distributed` for collectives.
"""
