"""A shared object that holds nothing but absolute symbols, written with no C toolchain."""

from __future__ import annotations

import os
import struct
from collections.abc import Mapping


def shared_object(symbols: Mapping[bytes, int], model: bytes) -> bytes:
    """A 64-bit ELF file, for the same machine as the header `model`, that only defines the symbols."""
    names, table = b"\0", bytes(24)
    for name, address in symbols.items():
        table += struct.pack("=IBBHQQ", len(names), 0x12, 0, 0xFFF1, address, 0)  # a global function, absolute
        names += name + b"\0"
    count = len(symbols) + 1
    hashes = struct.pack(f"={count + 3}I", 1, count, count - 1, 0, *range(count - 1))  # one chain of them all
    dynamic_at = 64 + 3 * 56
    table_at = dynamic_at + 6 * 16
    hashes_at = table_at + len(table)
    names_at = hashes_at + len(hashes)
    size = names_at + len(names)
    # DT_HASH, DT_STRTAB, DT_SYMTAB, DT_STRSZ, DT_SYMENT and DT_NULL
    dynamic = struct.pack("=12Q", 4, hashes_at, 5, names_at, 6, table_at, 10, len(names), 11, 24, 0, 0)
    header = model[:16] + struct.pack("=H2sI3Q4s6H", 3, model[18:20], 1, 0, 64, 0, model[48:52], 64, 56, 3, 0, 0, 0)
    # PT_LOAD, PT_DYNAMIC and PT_GNU_STACK, each to be read and written
    spans = [(1, 0, size, os.sysconf("SC_PAGESIZE")), (2, dynamic_at, len(dynamic), 8), (0x6474E551, 0, 0, 16)]
    segments = b"".join(struct.pack("=2I6Q", kind, 6, at, at, at, n, n, align) for kind, at, n, align in spans)
    return header + segments + dynamic + table + hashes + names
