"""Writes the tables of docs/operations.md. Run it from the project's root as `python -m tools.list_operations`.

Nothing is listed by hand. The element types are those that the verifier and the interpreter accept in the tests' random
instructions, and an expander is the pass after which such an instruction is gone.
"""

from __future__ import annotations

import inspect
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable

import hlo_tools
from hlo_tools.analysis.fusions import runs_on_host
from hlo_tools.analysis.index_maps import REDUCTIONS, has_index_map
from hlo_tools.backend.cpu.kernels import HERO_KERNELS
from hlo_tools.errors import UnsupportedError
from hlo_tools.interpreter.calls import BUILT_IN_TARGETS
from hlo_tools.interpreter.evaluator import Evaluator
from hlo_tools.ir import ops, types
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import OPCODES
from hlo_tools.ir.ops.collectives import Reducing
from hlo_tools.passes.library.table import expansions
from hlo_tools.passes.registry import Pipeline, find_pass
from hlo_tools.runtime.host.functions import DEVICE_OPS, HOST_OPS, REFUSALS
from hlo_tools.runtime.host.libraries import TARGETS
from tests.generators.instructions import random_instruction
from tools.pages import DOCS, filled, table

PAGE = DOCS / "operations.md"
MISSING = "MISSING"

_SAMPLES = {
    types.PRED: "pred",
    types.S32: "signed",
    types.U32: "unsigned",
    types.F32: "f32, f64",
    types.BF16: "narrow float",
    types.C64: "complex",
}


def example(opcode: str) -> Instruction | None:
    """An instruction of which no operand is empty, in a module of its own."""
    for seed, type in itertools.product(range(20), [types.F32, *_SAMPLES]):
        made = random_instruction(opcode, type, seed)
        if made and all(leaf.size for x in made[0].entry for leaf in x.shape.arrays()):
            for found in _named(made[0].entry, opcode):
                if not isinstance(found.op, ops.BitcastConvert) or has_index_map(found):  # it keeps the width
                    return found
    return None


def _named(instructions: Iterable[Instruction], opcode: str) -> list[Instruction]:
    return [x for x in instructions if x.op.opcode == opcode]


def _is_interpreted(module: Module) -> bool:
    try:
        Evaluator(module.entry)
    except UnsupportedError:
        return False
    return True


def element_types(instr: Instruction) -> str:
    opcode = instr.op.opcode
    if isinstance(instr.op, ops.Transfer):  # the examples name no pair of devices, so they cannot run
        return "all"
    made = {name: random_instruction(opcode, type, 0) for type, name in _SAMPLES.items()}
    names = [name for name, found in made.items() if found and _is_interpreted(found[0])]
    if names and not instr.operands and not isinstance(instr.op, ops.Parameter | ops.Constant | ops.Iota):
        return ", ".join(leaf.type.name for leaf in instr.shape.arrays()) or "token"
    text = ", ".join(names).replace("signed, unsigned", "integer").replace("f32, f64, narrow float", "float")
    return "all" if len(names) == len(_SAMPLES) else text or "none"


def _is_exchange(instr: Instruction) -> bool:
    return isinstance(instr.op, DEVICE_OPS)


def on_interpreter(instr: Instruction) -> str:
    if _is_exchange(instr):
        return "runtime"
    if not _is_interpreted(Module("example", instr.parent)):
        return "refused"
    return "host" if isinstance(instr.op, HOST_OPS) else "NumPy"


def on_cpu(instr: Instruction) -> str:
    op = instr.op
    if isinstance(op, ops.Cholesky | ops.TriangularSolve):
        return "own kernel"
    if isinstance(op, HOST_OPS) and not isinstance(op, ops.Fft):
        return "host"
    if _is_exchange(instr):
        return "runtime"
    if isinstance(op, Reducing) and not op.has_side_effect:  # the example is for one device, and needs no expander
        return "`all-reduce-expander`"
    if type(op) in HERO_KERNELS:
        return "own kernel" + ", or fused" * has_index_map(instr)
    if has_index_map(instr) and not isinstance(op, ops.Map | ops.GetTupleElement):
        return "fused reduction" if isinstance(op, REDUCTIONS) else "fused"
    if not runs_on_host(instr) and not isinstance(op, ops.Bitcast | ops.Fusion):
        return "program"
    module, pipeline = Module("example", instr.parent), find_pass("prepare-for-codegen")
    assert isinstance(pipeline, Pipeline)
    for spec in pipeline.specs:
        module = hlo_tools.run_passes(module, [spec])
        if not _named(module.entry, op.opcode):
            return f"`{spec.partition('{')[0]}`"
    return "refused" if type(op) in REFUSALS else MISSING


def opcode_rows() -> dict[str, tuple[str, str, str]]:
    """The element types of each opcode, and how the interpreter and cpu run it."""
    examples = {opcode: example(opcode) for opcode in sorted(OPCODES)}
    return {
        opcode: (element_types(x), on_interpreter(x), on_cpu(x)) if x else (MISSING, MISSING, MISSING)
        for opcode, x in examples.items()
    }


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names))


def _grouped(rows: dict[str, tuple[str, str, str]]) -> list[tuple[str, ...]]:
    """One row for all the opcodes that take the same types and run in the same way."""
    groups = defaultdict(list)
    for name, (element_types, interpreter, cpu) in rows.items():
        groups[cpu, interpreter, element_types].append(name)
    ordered = sorted(groups, key=lambda group: (group[0].startswith("`"), group))  # expanders last
    return [(_quoted(groups[group]), *reversed(group)) for group in ordered]


def _target_rows() -> list[tuple[str, str]]:
    letters = defaultdict(list)
    for found in filter(None, (re.fullmatch(r"lapack_(.)(\w+)", target) for target in TARGETS)):
        letters[found[2]].append(found[1])
    lapack = [f"lapack_[{''.join(letters[name])}]{name}" for name in sorted(letters)]
    return [
        (_quoted(BUILT_IN_TARGETS), "NumPy on the interpreter; rewritten as plain ops for cpu"),
        (", ".join(f"`{name}`" for name in lapack), "SciPy's LAPACK on the host; own kernel for cpu"),
        (_quoted(target for target in TARGETS if not target.startswith("lapack_")), "host"),
    ]


def _library_rows() -> list[tuple[str, str]]:
    """One for each file of `passes/library`, with the first sentence of its docstring."""
    targets = defaultdict(list)
    for target, function in expansions().items():
        if not target.startswith(("hip", "oneapi")):
            targets[inspect.getmodule(getattr(function, "func", function))].append(target)
    return sorted((re.split(r"\.\s", f"{file.__doc__} ")[0], _quoted(names)) for file, names in targets.items())


def page(rows: dict[str, tuple[str, str, str]]) -> str:
    """The page as it should be."""
    formats = [type for type in types.ELEMENT_TYPES.values() if type.is_float]
    tables = {
        "opcodes": table(["Opcodes", "Element types", "`interpreter`", "`cpu`"], _grouped(rows)),
        "floats": table(
            ["Type", "Exponent bits", "Mantissa bits", "Special values"],
            (
                (f"`{type}`", str(form.exponent_bits), str(form.mantissa_bits), form.specials.value)
                for type in formats
                if (form := type.format)
            ),
        ),
        "targets": table(["Targets", "How they run"], _target_rows()),
        "libraries": table(["Calls", "Targets"], _library_rows()),
    }
    return filled(PAGE, tables)


if __name__ == "__main__":
    PAGE.write_text(page(opcode_rows()))
