"""What a fusion computes at one point, as loop IR, in whatever order the points are visited.

`kernels` chooses that order for a CPU, and `grid` for a GPU. Start at `emitter`.
"""
