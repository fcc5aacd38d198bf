"""Which elements of its operands an instruction or a fusion reads, written as formulas of the result's indices."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from rich.console import RenderableType

from hlo_tools.analysis.accesses import live_reads
from hlo_tools.analysis.affine import Atom, FloorDiv, Index, Lookup, Point, Var, fresh_point, inner_point
from hlo_tools.analysis.fusions import outputs_of
from hlo_tools.analysis.index_maps import dims_of, has_index_map, reduction_sizes
from hlo_tools.analysis.origins import Origins
from hlo_tools.errors import HloError
from hlo_tools.ir import ops
from hlo_tools.ir.graph import Instruction
from hlo_tools.report.tables import heading, plain, source_text, table
from hlo_tools.report.views.request import Report, Request

_MOST_MAPS = 32  # for one instruction of a fusion; the paths through a graph may be exponentially many
_LONGEST = 64  # terms in one map


class _Map(NamedTuple):
    point: Point
    guards: tuple[Index, ...] = ()


def indexing_view(request: Request) -> Report:
    module = request.module
    instr = request.find(request.instruction) if request.instruction else module.entry.root
    if not isinstance(instr.op, ops.Fusion) and not has_index_map(instr):
        hint = "--instruction=NAME chooses an array operation or a fusion"
        raise HloError(f"%{instr.name} is a {instr.op.opcode}, which has no index map", place=instr.place, hint=hint)
    data = indexing_data(instr) | {"source": Origins(module).text(instr)}
    return request.report(data, _tables(data))


def indexing_data(instr: Instruction) -> dict[str, Any]:
    outputs = outputs_of(instr.op.calls) if isinstance(instr.op, ops.Fusion) else (instr,)
    return {"name": instr.name, "opcode": instr.op.opcode, "outputs": [_output(instr, x) for x in outputs]}


def _output(instr: Instruction, output: Instruction) -> dict[str, Any]:
    dims = dims_of(output) if output.shape.arrays() else ()
    point, variables = fresh_point(dims)
    found: list[list[_Map | None]]
    if isinstance(instr.op, ops.Fusion):
        reached = _through_fusion(output, point, instr.op.calls.post_order())
        found = [list(reached.get(parameter, ())) for parameter in instr.op.calls.parameters]
    else:
        reads = [] if 0 in dims else list(_reads(instr, _Map(point)))
        found = [[at for x, at in reads if x is operand] for operand in instr.operands]
        if tuple(x for x, _ in reads) == instr.operands:  # so that an operand that is given twice is told apart
            found = [[at] for _, at in reads]
    inside = dict(zip(instr.op.calls.parameters, instr.operands, strict=True)) if output is not instr else {}
    operands = []
    for operand, maps in zip(instr.operands, found, strict=True):
        written = [_Writer(variables, inside).entry(at) for at in maps]
        unique = list({str(entry): entry for entry in written}.values())
        operands.append({"name": operand.name, "shape": str(operand.shape), "maps": unique})
    return {"shape": str(output.shape), "indices": [f"d{d}" for d in range(len(dims))], "operands": operands}


def _reads(instr: Instruction, at: _Map | None) -> Iterator[tuple[Instruction, _Map | None]]:
    """None stands for elements that no formula gives."""
    if at is None or not has_index_map(instr) or any(0 in x.dims for x in instr.shape.arrays()):
        yield from ((operand, None) for operand in instr.operands)
        return
    inner, _ = inner_point(reduction_sizes(instr), at.point)
    for read in live_reads(instr, at.point, inner):
        is_short = sum(index.length for index in read.point) <= _LONGEST
        yield read.operand, _Map(read.point, tuple(dict.fromkeys(at.guards + read.guards))) if is_short else None


def _through_fusion(
    output: Instruction, point: Point, order: list[Instruction]
) -> dict[Instruction, dict[_Map | None, None]]:
    reached: dict[Instruction, dict[_Map | None, None]] = {output: {_Map(point): None}}
    for instr in reversed(order):
        for at in reached.get(instr, ()):
            for operand, read in _reads(instr, at):
                maps = reached.setdefault(operand, {})
                maps[read if len(maps) < _MOST_MAPS or read in maps else None] = None
    return reached


class _Writer:
    """Writes one map. The result's indices are d0, d1..., and those that range for each of its elements s0, s1..."""

    def __init__(self, variables: tuple[Var, ...], renamed: dict[Instruction, Instruction]) -> None:
        self._names = {var: f"d{d}" for d, var in enumerate(variables)}
        self._renamed = renamed
        self._ranges: list[str] = []

    def entry(self, at: _Map | None) -> dict[str, Any]:
        if at is None:
            return {"indices": None, "where": []}
        indices = [self._index(index) for index in at.point]
        guards = [self._guard(guard) for guard in at.guards]
        return {"indices": indices, "where": self._ranges + guards}

    def _guard(self, guard: Index) -> str:
        terms = Index(guard.terms)
        if next(iter(guard.terms.values()), 1) > 0:
            return f"{self._index(terms)} >= {-guard.constant}"
        return f"{self._index(terms * -1)} <= {guard.constant}"

    def _index(self, index: Index) -> str:
        terms = _with_remainders(index)
        parts = [(factor, self._term(atom, modulus, factor)) for (atom, modulus), factor in terms]
        constant = index.constant - sum(f * _dividend(atom).constant for (atom, modulus), f in terms if modulus)
        if constant or not parts:
            parts.append((constant, str(abs(constant))))
        parts.sort(key=lambda part: part[0] < 0)
        text = "".join(f" {'-' if factor < 0 else '+'} {term}" for factor, term in parts)
        return ("-" if text[1] == "-" else "") + text[3:]

    def _term(self, atom: Atom, modulus: int, factor: int) -> str:
        text = f"{self._bracketed(_dividend(atom))} % {modulus}" if modulus else self._atom(atom)
        if abs(factor) == 1:
            return f"({text})" if factor < 0 and isinstance(atom, FloorDiv) else text
        return f"{abs(factor)} * ({text})" if isinstance(atom, FloorDiv) else f"{abs(factor)} * {text}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, FloorDiv):
            return f"{self._bracketed(atom.dividend)} // {atom.divisor}"
        if isinstance(atom, Lookup):
            name, indices = self._renamed.get(atom.instr, atom.instr).name, ", ".join(map(self._index, atom.point))
            return f"clamp({atom.low}, %{name}[{indices}], {atom.high})"
        if atom not in self._names:
            self._names[atom] = f"s{len(self._ranges)}"
            self._ranges.append(f"0 <= {self._names[atom]} < {atom.size}")
        return self._names[atom]

    def _bracketed(self, index: Index) -> str:
        text = self._index(index)
        return text if text.isalnum() else f"({text})"


def _dividend(atom: Atom) -> Index:
    assert isinstance(atom, FloorDiv)
    return atom.dividend


def _with_remainders(index: Index) -> list[tuple[tuple[Atom, int], int]]:
    """The terms, with `x - c * (x // c)` put together again as the quotient and the modulus c. Others have 0."""
    terms, remainders = dict(index.terms), []
    for atom in sorted(terms, key=lambda atom: -atom.length):
        if isinstance(atom, FloorDiv) and terms.get(atom, 1) % atom.divisor == 0:
            times = -terms[atom] // atom.divisor
            if all(terms.get(x) == factor * times for x, factor in atom.dividend.terms.items()):
                for x in (atom, *atom.dividend.terms):
                    del terms[x]
                remainders.append(((atom, atom.divisor), times))
    return [*(((atom, 0), factor) for atom, factor in terms.items()), *remainders]


def _tables(data: dict[str, Any]) -> Iterator[RenderableType]:
    yield heading(f"%{data['name']}: {data['opcode']}", source_text(data["source"]))
    for number, output in enumerate(data["outputs"]):
        which = f" {number}" if len(data["outputs"]) > 1 else ""
        yield plain(f"Element [{', '.join(output['indices'])}] of result{which}, {output['shape']}, reads:")
        rows = []
        for operand in output["operands"]:
            reads = [(_indices_text(x["indices"]), ", ".join(x["where"])) for x in operand["maps"]] or [("none", "")]
            rows += [(operand["name"], operand["shape"], *reads[0]), *(("", "", *read) for read in reads[1:])]
        yield table(("Operand", "Shape", "Elements", "Where" * any(row[3] for row in rows)), rows)


def _indices_text(indices: list[str] | None) -> str:
    return "any: no formula is known" if indices is None else f"[{', '.join(indices)}]"
