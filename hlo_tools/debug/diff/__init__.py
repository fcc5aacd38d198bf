"""Comparing two modules by structure.

`hashes` computes structural hashes, `matching` pairs instructions by them, and `changes` lists what still differs.
"""
