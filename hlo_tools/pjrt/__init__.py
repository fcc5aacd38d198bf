"""The PJRT C API, by which JAX and other clients compile and run their programs.

`table` has the functions that a client calls, or *entries*. What runs on every call is native code, in the `.ll` files,
and works on the `records`. All else is Python: `client`, `transfers`, `executables`, `execution` and `reports`.
An entry may be both. Its native half then does the usual case, and calls the Python half for the rest and for errors.

A call of a compiled function on one CPU device never enters Python, unless the program has a host call or a long loop.
`execute.ll` checks the arguments, takes one block for the table of addresses and the temporaries, makes the result
buffers, and runs the steps.

Freed memory is kept for later arrays, since fresh pages cost more than most kernels (`memory.ll`).
"""
