"""`sharding-propagation`: from a few annotations to a sharding for every value.

It is a propagator network. `network` gives each array a cell, which holds its tiling, and connects the cells of each
instruction by propagators. `priorities` gives an instruction's propagation rules, `projection` applies one, and
`driver` runs the propagators from a worklist, in order of priority, to a fixed point.

Constants stay replicated. An open dimension, `?`, may be split further. Shardy's priorities are ignored at the boundary
of a manual region, and a propagation barrier lets splits pass only in its `allowed_direction`.
"""
