"""Math functions of f32 and f64 vectors, written out in loop IR. docs/operations.md gives their errors.

Each function reduces its argument to a short range, evaluates a polynomial there, and undoes the reduction.
`tools/fit_polynomials.py` finds the coefficients by Remez's algorithm. `remainder` and huge angles branch, but a lane's
result never depends on its neighbours.

A GPU runs the same functions on scalars, with no approximate instruction, so the simulator gives the same bits. An
exact division takes ten instructions there, and most GPUs are slow at f64. So there, f32 `tanh`, `logistic` and `erf`
refine a guess at the reciprocal, f32 logarithms use a longer polynomial with no division, and no f32 function computes
in f64.
"""
