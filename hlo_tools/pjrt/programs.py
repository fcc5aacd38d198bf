"""What a client asks to have compiled: a program in one of its formats, and a CompileOptionsProto."""

from __future__ import annotations

import struct
from dataclasses import dataclass, replace
from functools import cached_property

from hlo_tools import formats
from hlo_tools.analysis.devices import communicates, is_sharded
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import TupleShape, braces, compatible
from hlo_tools.pjrt import transformations
from hlo_tools.pjrt.bytecode import bytecode_text
from hlo_tools.pjrt.wire import Message
from hlo_tools.sharding.sharding import REPLICATED

_BYTECODE_MAGIC = b"ML\xefR"
_NAME = "<program>"


class CompileOptions:
    def __init__(self, data: bytes) -> None:
        whole = Message(data)
        build = whole.message(3)
        self.is_portable = bool(whole.integer(4))  # it runs on whichever device each call names
        self.overrides = dict(map(_override, whole.strings(7)))
        self.replicas, self.partitions = max(1, build.integer(4)), max(1, build.integer(5))
        self.open_shardings = {"parameters": build.integers(18), "output": build.integers(12)}
        by_partition = [Message(x).integers(1) for x in build.message(9).strings(3)]
        # Replica by replica, or empty if the client leaves the choice to us.
        self.device_ids = [id for replica in zip(*by_partition, strict=False) for id in replica]


def _override(data: bytes) -> tuple[str, object]:
    """An entry of the map of options, whose value is a string, a bool, an integer or a double."""
    pair = Message(data)
    name, value = b"".join(pair.strings(1)).decode(errors="replace"), pair.message(2)
    if doubles := value.strings(4):
        return name, struct.unpack("<d", doubles[-1])[0]
    if value.integers(2) or value.integers(3):
        return name, value.integer(3) if value.integers(3) else bool(value.integer(2))
    return name, b"".join(value.strings(1)).decode(errors="replace")


@dataclass(frozen=True)
class Request:
    """It is far smaller than its module, so an executable keeps it, and reads it again for a report."""

    format: str
    code: bytes
    options_bytes: bytes
    transformed: bytes = b""  # the HloModuleProto that users' passes have made of the code, if they changed it

    @cached_property
    def options(self) -> CompileOptions:
        return CompileOptions(self.options_bytes)

    def module(self, *, with_locations: bool) -> Module:
        """Source locations take time to read, and only reports and errors need them."""
        module, options = self._read(with_locations), self.options
        if self.transformed:
            module = _replacement(module, self.transformed)
        module.replica_count, module.num_partitions = options.replicas, options.partitions
        if options.partitions > 1:
            extras = dict(module.extras)
            for side, flags in options.open_shardings.items():
                if flags:
                    extras[f"allow_spmd_sharding_propagation_to_{side}"] = braces(str(bool(x)).lower() for x in flags)
            module.extras = tuple(extras.items())
            if not (is_sharded(module) or communicates(module)):  # then it is partitioned like any other
                module.entry.root.sharding = REPLICATED
        return module

    def after_transformations(self) -> Request:
        """Users' passes run only here, so a report or a stored executable has what they gave for this compilation."""
        if not (passes := transformations.registered()):
            return self
        proto = original = self.module(with_locations=True).to_proto_bytes()
        for transformation in passes:
            result = transformation(proto)
            if result is not None and not (isinstance(result, bytes) and result):
                raise HloError(f"the pass {transformation.name!r} must give the bytes of an HloModuleProto, or None")
            proto = result or proto
        return self if proto == original else replace(self, transformed=proto)

    def _read(self, with_locations: bool) -> Module:
        if self.format not in ("mlir", "hlo", "hlo_with_config"):
            raise HloError(f"a program's format must be mlir, hlo or hlo_with_config, not {self.format!r}")
        if self.code.startswith(_BYTECODE_MAGIC):
            from hlo_tools.formats.stablehlo import parse_modules

            return next(parse_modules(bytecode_text(self.code, with_locations), _NAME))
        code = b"".join(Message(self.code).strings(1)) if self.format == "hlo_with_config" else self.code
        return next(iter(formats.load_bytes(code, _NAME))).module


def _replacement(original: Module, proto: bytes) -> Module:
    """The transformed module, with the interface that the client expects. A proto has no place for memory kinds."""
    from hlo_tools.formats.proto import read_binary

    module = read_binary(proto, "<transformed program>").module
    before, after = (x.entry.signature for x in (original, module))
    if not compatible(*(TupleShape([*x.parameters, x.result]) for x in (before, after))):
        raise HloError(f"a registered pass has changed the signature of {original.name} from {before} to {after}")
    module.entry_layout, module.memory_kinds = original.entry_layout, original.memory_kinds
    return module
