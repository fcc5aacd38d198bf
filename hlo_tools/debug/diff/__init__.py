"""Comparing two modules.

By structure: `hashes` computes structural hashes, `matching` pairs instructions by them, and `changes` lists what still
differs. By value: `runs` compares results, `value_log` keeps `sketches` of all arrays, and `departure` finds the first
new one. `constants` fills in what text elides, and `folders` pairs the modules of two dumps.
"""
