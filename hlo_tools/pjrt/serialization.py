"""Executables as bytes, for JAX's persistent cache among others.

They hold the request, and for the CPU its `Program` too. That is used only by the same compiler, with the same options,
on the same kind of machine. Any other compiles the request again, so old bytes never give stale code.
"""

from __future__ import annotations

import hashlib

from hlo_tools import _sources
from hlo_tools.errors import HloError
from hlo_tools.pjrt import records
from hlo_tools.pjrt.client import Client, client_at
from hlo_tools.pjrt.entries import cancel, entry
from hlo_tools.pjrt.executables import LoadedExecutable, compile_request, executable_at
from hlo_tools.pjrt.native import native, new_reference
from hlo_tools.pjrt.programs import Request
from hlo_tools.pjrt.records import Address, Keeper, Record, Span, read_bytes
from hlo_tools.pjrt.wire import Message, field

_MAGIC = b"hlo_tools executable 1\n"  # a checksum follows, and then a message whose fields are the parts
_PARTS = 6


def _identity(client: Client, request: Request) -> bytes:
    """Equal where the same code gives the same program. Empty if no program may be stored."""
    from hlo_tools.platforms import cpu, program_cache

    given, options = request.options, client.settings.options(request.options.overrides)
    if not cpu.may_store(client.settings.platform, options) or not _sources.digest():
        return b""
    facts = program_cache.compiler_identity(options), given.replicas, given.partitions, given.open_shardings
    return hashlib.sha256(repr(facts).encode()).digest()


def serialized(loaded: LoadedExecutable) -> bytes:
    from hlo_tools.runtime.cpu.serialization import program_bytes

    request, identity, program = loaded.request, b"", b""
    if loaded.cpu_executor and (identity := _identity(loaded.client, request)):
        program = program_bytes(loaded.cpu_executor.program)
    parts = request.format.encode(), request.code, request.options_bytes, identity, program, request.transformed
    body = b"".join(field(number, part) for number, part in enumerate(parts, 1))
    return _MAGIC + hashlib.sha256(body).digest() + body


def deserialized(client: Client, data: bytes, new_options: bytes) -> LoadedExecutable:
    start = len(_MAGIC) + hashlib.sha256().digest_size
    if data[:start] != _MAGIC + hashlib.sha256(data[start:]).digest():
        raise HloError("these bytes are not an executable that hlo_tools has serialised, or they are damaged")
    message = Message(data[start:])
    format, code, options, identity, program, transformed = (b"".join(message.strings(1 + n)) for n in range(_PARTS))
    request = Request(format.decode(errors="replace"), code, new_options or options, transformed)
    if not identity or identity != _identity(client, request):
        return compile_request(client, request)
    from hlo_tools.platforms.cpu import replaying
    from hlo_tools.runtime.cpu.serialization import read_program

    return compile_request(client, request, replaying(read_program(program)))


@entry("Executable_Serialize", executable=Address, data=records.Loan)
def _serialize(args: Record) -> None:
    keeper = Keeper()
    data = keeper.text(serialized(executable_at(args.executable)))
    args.data = records.Loan(data, new_reference(keeper), native.address("release_owner"))


@entry(
    "Executable_DeserializeAndLoad", after_interrupt=cancel, client=Address, data=Span, executable=Address, options=Span
)
def _deserialize(args: Record) -> None:
    has_options = args.struct_size > type(args).options.offset
    options = read_bytes(args.options) if has_options else b""
    args.executable = deserialized(client_at(args.client), read_bytes(args.data), options).publish()
