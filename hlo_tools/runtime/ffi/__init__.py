"""XLA's typed foreign function interface (FFI), from the side of the runtime that calls the handlers.

`api` is what a handler can call back, `sites` is one instruction's call of a handler, and `records` lays out what
both hand to C.

- Attributes: the `backend_config` is an MLIR dictionary of numbers (`2 : ui8`; i64 or f64 if they have no type),
  booleans, strings, arrays (`array<i32: 1, 2>` or `dense<...>`, flattened) and dictionaries.
- Buffers: tuples are flattened, depth first, and a token has rank 0 and no data. An aliased result has its operand's
  address, and the operand is copied first only if it is still needed. Python packs types of 2 and 4 bits, so such a
  call is not native.
- Stages: `instantiate` runs once for each instruction of an executable, and its state is deleted with that. `prepare`,
  `initialize` and `execute` run at each call, after which their state is deleted. It takes a registered type to delete
  one.
- Threads: a task gets a new thread while a core is free, and otherwise runs at once on the caller's. The run waits for
  a handler's future before its next step.
- Context: the device ordinal is the device's position among those of the run, and `LogicalDeviceInfo` gives its replica
  and partition.
"""
