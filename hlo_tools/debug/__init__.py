"""Finding out whether a module is run correctly and quickly, and if not, why. Each folder has one job.

From the bottom up: `arguments` and `execution` serve the rest; then `nans`, `differential`, `measuring`, `multihost`,
`diff`, `reduction` and `bisection`.
"""
