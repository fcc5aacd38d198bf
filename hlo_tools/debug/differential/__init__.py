"""Differential testing: running a module on two platforms, comparing the results, and telling rounding from bugs."""
