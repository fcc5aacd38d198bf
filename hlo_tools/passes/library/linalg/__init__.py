"""Linear algebra: the solvers of GPUs, the decompositions that XLA expands itself, and older LAPACK calls."""
