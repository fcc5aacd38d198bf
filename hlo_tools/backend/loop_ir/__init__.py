"""The loop IR: structured SSA with explicit vectors and memory accesses. It knows no HLO opcode."""
