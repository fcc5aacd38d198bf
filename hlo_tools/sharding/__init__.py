"""Internal: how arrays are divided among devices. It knows no shape and no opcode. Each line builds on those above it.

`splits`:        a split assigns each device a position along one dimension. `device_order` lists devices.
`tiling`:        a split for each dimension of one array. Propagation, the partitioner and the runners compute with it.
`mesh`:          devices along named axes.
`forms`:         the four ways in which HLO writes the sharding of one array.
`sharding`:      the value that an instruction holds: a form with its metadata, or a tuple of those.
`factors`:       which dimensions of an operation's operands and results are split together.
`shardy`:        what Shardy's shardings mean in a manual computation, and its op sharding rules.

The readers in `formats` build the values. `ir.sharded_shapes` applies them to shapes, and `analysis.factor_rules` has
the factors of each opcode.
"""
