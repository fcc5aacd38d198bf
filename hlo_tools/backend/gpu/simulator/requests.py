"""Native code that groups the accesses of a warp's threads into requests, for `runtime/cuda/simulator_traffic.py`.

The simulator runs one thread after another, but a GPU issues a load or a store once for the whole warp. Accesses belong
to one request if they are made by one warp, at one site in the kernel, in the same iteration of every loop around it.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlo_tools.backend.gpu.device import WARP
from hlo_tools.backend.gpu.simulator.state import StructView
from hlo_tools.backend.loop_ir.builder import LoopBuilder
from hlo_tools.backend.loop_ir.nodes import I64, PTR, Function, Value
from hlo_tools.backend.target import Target
from hlo_tools.runtime.cuda.simulator_state import BUCKET_BITS, GridState, Request, RequestTable, ThreadState

HASH_FACTOR = -0x61C8864680B583EB  # 2**64 over the golden ratio, as in Fibonacci hashing


def record_access(target: Target) -> Function:
    """`(thread, address, site, iteration, nbytes, writes)` enters the address in its request."""
    b = LoopBuilder(target, (PTR, PTR, I64, I64, I64, I64))
    thread, (_, address, site, iteration, nbytes, writes) = StructView(b, ThreadState, b.parameters[0]), b.parameters
    grid = StructView(b, GridState, thread["grid"])
    table = StructView(b, RequestTable, grid["requests"])
    warp = b.op("udiv", grid["block"] * grid["thread_count"] + thread["number"], WARP)
    key = {"warp": warp, "site": site, "iteration": iteration}
    hashed = ((warp * HASH_FACTOR + site) * HASH_FACTOR + iteration) * HASH_FACTOR
    bucket = b.offset(table["buckets"], b.op("lshr", hashed, 64 - BUCKET_BITS), I64)

    def row(number: Value) -> StructView:
        return StructView(b, Request, table["rows"], number)

    def is_another(numbers: Sequence[Value]) -> Value:
        first, second, third = (b.compare("ne", row(numbers[0])[name], x) for name, x in key.items())
        return b.compare("ne", numbers[0], 0) & (first | second | third)

    def append() -> Sequence[Value]:
        table["count"] += 1
        number = b.select(b.compare("slt", table["count"], table["capacity"]), table["count"], 0)
        for name, x in {**key, "nbytes": nbytes, "writes": writes, "next": b.load(bucket, I64)}.items():
            row(number)[name] = x
        b.store(bucket, number)
        return [number]

    (found,) = b.while_loop([b.load(bucket, I64)], is_another, lambda numbers: [row(numbers[0])["next"]])
    (number,) = b.choose(b.compare("eq", found, 0), append, lambda: [found])
    lanes = b.offset(row(number).address, Request.addresses.offset)
    b.store(b.offset(lanes, thread["number"] & WARP - 1, I64), b.cast("ptrtoint", address, I64))
    return b.finish()
