"""Internal: from a module to one `Program`. Start at `compile.py`, which tells a compilation from top to bottom.

Shared by all targets:   `compile`, `interface` (what a target supplies), `schedules`, `kernel_shapes`, `buffers/`,
                         `tight_loops`, `steps`, `stages`.
For each kind of target: `cpu/` and `gpu/` choose a schedule for each fusion, and apply it.
What they build on:      `emit/` computes a fusion at one point, in `loop_ir/`; `llvm/` makes machine code of that.
"""
