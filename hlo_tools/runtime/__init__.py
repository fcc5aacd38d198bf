"""Internal: all that a compiled `Program` needs to run. It imports no compiler.

`program` is the value that every backend gives. `cpu` executes one natively, and `host_driven` through a device's
driver. The other files are what both call out to: libraries on the host, feeds, and exchanges between devices.
"""
