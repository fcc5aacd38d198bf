"""XLA's typed foreign function interface (FFI), from the side of the runtime that calls the handlers.

`api` is what a handler can call back, `sites` is one instruction's call of a handler, and `records` lays out what
both hand to C.
"""
