"""Running a program on this processor, in one native call.

`executor` is the Python side, with memory from `frames`. `program.ll` walks the steps and `threads.ll` is the thread
pool; they take raw pointers, so any language can call them. `python.ll` alone knows Python's objects.
"""
