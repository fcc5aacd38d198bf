"""SPMD partitioning: from one global module to the program that each device runs.

`shardy` rewrites Shardy's annotations as GSPMD's, and `propagation` gives every value a sharding. `partitioner` then
visits each instruction: `strategies` chooses how to divide its work, `resharding` brings the operands to those tilings
by the cheapest of `routes`, and a rule emits the local computation with the builder in `shards`.

`rules` has the table of rules and the general one. The others are in one file for each family of ops, and `fallback`
replicates what has none. `halos` is the halo exchange, built on `halo_transfers` and `local_dimension`.

Uneven shards are padded to one size, and the padding is masked wherever it could reach a result. Calls and fusions are
inlined; loops and conditionals run their partitioned callees.
"""
