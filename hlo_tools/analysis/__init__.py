"""Internal: facts about a module that change nothing in it.

Structure: `call_graph`, `dimensions`, `fingerprint`, `leaves`, `lookups`, `demand`.
What an instruction amounts to: `contractions`, `orders`, `reducers`, `scans`, `trip_counts`.
Kernels: `affine` has the expressions that `index_maps` compose, and `accesses` and `fusions` follow those.
Memory: `dataflow`, `liveness` and `cuts` serve the passes; `memory` and `tiles` estimate it for any device.
Reports: `cost`, `lapack_cost`, `communication`, `origins`.
Several devices: `devices`, `replication`; `annotations`, `shardy` and `mesh_axes` read what users wrote;
`factor_rules` says how the work of each opcode can be divided.
"""
