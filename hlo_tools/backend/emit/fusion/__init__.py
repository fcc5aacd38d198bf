"""What a fusion computes at one point, as loop IR, in whatever order the points are visited.

A schedule in `backend/cpu` or `backend/gpu` chooses that order. Start at `emitter.py`.
"""
