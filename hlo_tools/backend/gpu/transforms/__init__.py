"""Passes over the loop IR of one launch. Kernels emit scalar code with 64-bit indices, which these edit in place."""
