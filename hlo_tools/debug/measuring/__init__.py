"""Measuring a module: benchmarks, kernel profiles, pass ablation and memory use."""
