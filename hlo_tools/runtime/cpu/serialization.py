"""A program for a CPU as bytes, for the disk cache. Only the same build of this package reads them."""

from __future__ import annotations

import io
import itertools
import json
from typing import Any

import numpy as np

from hlo_tools.ir import ops
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.types import ELEMENT_TYPES
from hlo_tools.runtime.cpu.linker import NativeCode
from hlo_tools.runtime.program import HostCall, Program, Slot, Step


def program_bytes(program: Program[NativeCode]) -> bytes:
    """A line of JSON, and then the object code and the constants as they are."""
    code = program.code
    routines = {name: len(blob) for name, blob in code.routines.items()}
    header = vars(program) | {
        "code": (code.target, code.names, list(map(len, code.objects)), routines, len(code.runtime), code.lapack),
        "is_serial": code.is_serial,
        "constants": [x.nbytes for x in program.constants],
        "host_calls": [(_alone(call.instr).to_text(), call.slot) for call in program.host_calls],
        "results": [(shape.type.name, shape.dims) for shape in program.results],
    }
    constants = (np.ascontiguousarray(x).reshape(-1).view(np.uint8).data for x in program.constants)
    blobs: list[bytes | memoryview] = [*code.objects, *code.routines.values(), code.runtime, *constants]
    return b"".join([json.dumps(header).encode(), b"\n", *blobs])


def read_program(data: bytes) -> Program[NativeCode]:
    stream = io.BytesIO(data)
    header: dict[str, Any] = json.loads(stream.readline())
    target, names, object_lengths, routine_lengths, runtime_length, lapack = header["code"]
    objects = list(map(stream.read, object_lengths))
    routines = {name: stream.read(length) for name, length in routine_lengths.items()}
    header["code"] = NativeCode(
        target, names, objects, routines, stream.read(runtime_length), lapack, header.pop("is_serial")
    )
    ends = itertools.accumulate(header["constants"], initial=stream.tell())
    header["constants"] = [np.frombuffer(data, np.uint8)[start:end] for start, end in itertools.pairwise(ends)]
    header["steps"], header["table"] = list(map(Step._make, header["steps"])), list(map(Slot._make, header["table"]))
    header["host_calls"] = [HostCall(_instruction(text), slot) for text, slot in header["host_calls"]]
    header["results"] = [ArrayShape(ELEMENT_TYPES[name], dims) for name, dims in header["results"]]
    return Program(**header)


def _alone(instr: Instruction) -> Module:
    """A module that applies the instruction to its parameters."""
    body = Computation("host")
    parameters = [body.add(Instruction(ops.Parameter(n), (), x.shape)) for n, x in enumerate(instr.operands)]
    body.root = body.add(instr.copy(parameters))
    return Module("host", body)


def _instruction(text: str) -> Instruction:
    from hlo_tools.formats.text import parse_module  # few programs have a host call

    return parse_module(text, "<cache>").entry.root
