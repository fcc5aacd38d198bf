"""The loop IR: structured SSA with explicit vectors and memory accesses. It knows no HLO opcode.

`nodes.py` defines it, `builder.py` builds it, and `verifier.py` checks it. `legalize.py` and `scalarize.py` rewrite it
for a renderer, and `printer.py` and `export.py` write it out.
"""
