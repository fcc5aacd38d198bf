"""A module, or the part round one instruction, as a graph in Graphviz's language DOT."""

from __future__ import annotations

import html
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from hlo_tools.ir import ops
from hlo_tools.ir.attribute_text import attribute_texts, shape_text
from hlo_tools.ir.graph import Computation, Instruction, post_order
from hlo_tools.ir.literal_text import literal_text
from hlo_tools.ir.module import Module
from hlo_tools.ir.op import Trait
from hlo_tools.ir.printer import instruction_text
from hlo_tools.ir.shapes import ArrayShape
from hlo_tools.ir.sources import SourceLine

_LINE_WIDTH = 44
_TOOLTIP_WIDTH = 400
_MOST_ATTRIBUTES = 4
_MOST_NEIGHBOURS = 8  # a loop's state tuple touches everything, so a neighbourhood does not spread through one
_MOST_NEARBY = 80
_GREY = "#5f6b7a"
_PLUMBING = (ops.Tuple, ops.GetTupleElement, ops.Constant, ops.Iota, ops.Bitcast, ops.AfterAll)
_REDUCTIONS = (ops.Reduce, ops.ReduceWindow, ops.SelectAndScatter, ops.Sort, ops.Scatter)

# The fill and the border of the first kind that an instruction is of.
_COLOURS: tuple[tuple[Callable[[Instruction], object], str, str], ...] = (
    (lambda x: isinstance(x.op, ops.Parameter), "#ffe8c2", "#c98a1b"),
    (lambda x: isinstance(x.op, _PLUMBING), "#f1f3f5", "#adb5bd"),
    (lambda x: isinstance(x.op, ops.Dot | ops.Convolution), "#cfe2ff", "#3b74c9"),
    (lambda x: isinstance(x.op, _REDUCTIONS), "#e6d9fa", "#8458c9"),
    (lambda x: x.op.traits & Trait.COLLECTIVE, "#ffd9d6", "#cf4f45"),
    (lambda x: x.op.traits & Trait.CONTROL_FLOW or isinstance(x.op, ops.CustomCall), "#fff6b8", "#ab9a1e"),
    (lambda x: x.op.traits & Trait.MOVES_DATA, "#dcf3dc", "#54a05a"),
    (lambda x: True, "#ffffff", "#6c7a89"),
)


class Drawing:
    """`text` is the DOT, and `size` its number of nodes.

    The whole of a module is its entry and, in a box each, the computations that control flow enters. With `around`,
    it is the instructions at most `radius` edges from that one.
    """

    def __init__(
        self,
        module: Module,
        source_of: Callable[[Instruction], SourceLine | None],
        *,
        around: Instruction | None = None,
        radius: int = 3,
        open_fusions: bool = False,
    ) -> None:
        self._module, self._focus, self._open_fusions = module, around, open_fusions
        self._source_of = source_of
        self._lines: list[str] = []
        self._edges: list[str] = []  # they come last: an edge inside a box would draw both its ends into the box
        self._numbers = itertools.count()
        self.size = 0
        if around and around.parent:
            title = f"{module.name}: around {around.name} in {around.parent.name}"
            self._draw(around.parent, _nearby(around, radius))
        else:
            title = module.name
            self._draw_whole()
        self.text = "\n".join([*_preamble(title), *self._lines, *self._edges, "}\n"])

    def _draw_whole(self) -> None:
        drawn: dict[Instruction, str] = {}
        for computation in post_order([self._module.entry], _entered):
            if computation is self._module.entry:
                drawn |= self._draw(computation, computation)
            else:
                self._open_box(_bold(computation.name), "#fffdf0")
                drawn |= self._draw(computation, computation)
                self._lines.append("}")
        for caller, node in drawn.items():
            for role, callee in _roles(caller):
                self._edge(drawn[callee.root], node, f'style=dashed color="#ab9a1e" label={_quoted(role)}')

    def _draw(
        self, computation: Computation, shown: Iterable[Instruction], inputs: dict[int, str] | None = None
    ) -> dict[Instruction, str]:
        """Gives the node that yields each instruction's value. `inputs` has those that feed a fusion's parameters."""
        chosen, nodes = set(shown), dict[Instruction, str]()
        for instr in computation.post_order():
            if instr not in chosen or self._is_inlined(instr):
                continue
            given = {i: nodes[x] for i, x in enumerate(instr.operands) if x in nodes}
            if self._open_fusions and isinstance(instr.op, ops.Fusion) and inputs is None:
                nodes[instr] = self._draw_fusion(instr, given)
            else:
                nodes[instr] = self._node(instr)
                for position, source in given.items():
                    self._edge(source, nodes[instr], f'label=" {position}"' if _order_matters(instr) else "")
            if inputs and isinstance(instr.op, ops.Parameter) and instr.op.number in inputs:
                self._edge(inputs[instr.op.number], nodes[instr])
            for before in instr.control_predecessors:
                if before in nodes:
                    self._edge(nodes[before], nodes[instr], 'style=dotted label="control"')
            self._mark_hidden(instr, nodes[instr], chosen)
        return nodes

    def _draw_fusion(self, fusion: Instruction[ops.Fusion], inputs: dict[int, str]) -> str:
        body = fusion.op.calls
        heading = [_bold(fusion.name) + " " + _small(f"fusion {fusion.op.kind.value}")]
        heading += [_small(f"operand {i}: {_scalar(x)}") for i, x in enumerate(fusion.operands) if self._is_inlined(x)]
        self._open_box("<br/>".join(heading), "#f3f6fb", is_focus=fusion is self._focus)
        root = self._draw(body, body, inputs)[body.root]
        self._lines.append("}")
        return root

    def _is_inlined(self, instr: Instruction) -> bool:
        """A scalar constant is written in its users. As a node it would tie distant parts of the picture together."""
        is_scalar = isinstance(instr.op, ops.Constant) and isinstance(instr.shape, ArrayShape) and not instr.shape.rank
        return (
            is_scalar and bool(instr.users) and not (instr is self._focus or _is_root(instr) or instr.has_control_edges)
        )

    def _node(self, instr: Instruction) -> str:
        details = [*itertools.islice(_attributes(instr), _MOST_ATTRIBUTES)]
        inlined = (f"operand {i}: {_scalar(x)}" for i, x in enumerate(instr.operands) if self._is_inlined(x))
        details += itertools.islice(inlined, _MOST_ATTRIBUTES)
        if source := self._source_of(instr):
            details.append(f"{source.file.rpartition('/')[2][-_LINE_WIDTH + 8 :]}:{source.line}")
        rows = [_bold(instr.name), _escaped(_operation(instr)), *map(_small, details)]
        fill, border = next(colours for is_kind, *colours in _COLOURS if is_kind(_telling(instr)))
        outline = 'color="#d6336c" penwidth=3' if instr is self._focus else f'color="{border}"'
        shape = " shape=box3d style=filled" * isinstance(instr.op, ops.Fusion) + " peripheries=2" * _is_root(instr)
        tooltip = _quoted(_cut(instruction_text(instr, large_constants=False), _TOOLTIP_WIDTH))
        return self._add(f'label=<{_stacked(rows)}> fillcolor="{fill}" {outline}{shape} tooltip={tooltip}')

    def _mark_hidden(self, instr: Instruction, node: str, shown: set[Instruction]) -> None:
        """Say where the graph goes on beyond the picture."""
        operands = sum(x not in shown and not self._is_inlined(x) for x in set(instr.operands))
        for count, noun in ((operands, "operand"), (sum(x not in shown for x in instr.users), "user")):
            if count:
                label = f"{count} more {noun}{'s' * (count > 1)}"
                stub = self._add(f'label="{label}" shape=plain style="" fontsize=9 fontcolor="{_GREY}"')
                self._edge(*((stub, node) if noun == "operand" else (node, stub)), 'style=dashed color="#adb5bd"')

    def _add(self, attributes: str) -> str:
        self.size += 1
        node = f"n{next(self._numbers)}"
        self._lines.append(f"{node} [{attributes}]")
        return node

    def _edge(self, source: str, target: str, attributes: str = "") -> None:
        self._edges.append(f"{source} -> {target}" + (f" [{attributes}]" if attributes else ""))

    def _open_box(self, label: str, fill: str, *, is_focus: bool = False) -> None:
        outline = 'color="#d6336c" penwidth=3' if is_focus else 'color="#adb5bd" penwidth=1'
        self._lines.append(f"subgraph cluster_{next(self._numbers)} {{")
        self._lines.append(
            f'graph [label=<{label}> labeljust=l fontsize=11 style="rounded,filled" fillcolor="{fill}" {outline}]'
        )


def _preamble(title: str) -> list[str]:
    return [
        "digraph module {",
        f"graph [label={_quoted(_cut(title, 3 * _LINE_WIDTH))} labelloc=t fontname=Helvetica fontsize=14 "
        "ranksep=0.3 nodesep=0.3 pad=0.2]",
        'node [shape=box style="rounded,filled" fontname=Helvetica fontsize=11 margin="0.1,0.03"]',
        f'edge [color="#6c7a89" arrowsize=0.7 fontname=Helvetica fontsize=9 fontcolor="{_GREY}"]',
    ]


def _nearby(centre: Instruction, radius: int) -> dict[Instruction, int]:
    """What feeds the centre and what it feeds, nearest first, with the other operands of its own users."""
    found, work = {centre: 0}, deque([(centre, True), (centre, False)])
    while work:
        instr, upward = work.popleft()
        edges = (*instr.operands, *instr.control_predecessors) if upward else (*instr.users, *instr.control_successors)
        neighbours = dict.fromkeys(edges)
        if found[instr] >= radius or (len(neighbours) > _MOST_NEIGHBOURS and instr is not centre):
            continue
        for neighbour in itertools.islice(neighbours, _MOST_NEARBY // 2):
            if neighbour not in found and len(found) < _MOST_NEARBY * max(radius // 3, 1):
                found[neighbour] = found[instr] + 1
                work.append((neighbour, upward))
                if instr is centre and not upward:
                    work.append((neighbour, True))
    return found


def _roles(caller: Instruction) -> list[tuple[str, Computation]]:
    """The computations that an instruction runs on whole values, each with the part that it plays."""
    op = caller.op
    if isinstance(op, ops.Conditional):
        return [(f"branch {number}", callee) for number, callee in enumerate(op.callees)]
    is_control = op.traits & Trait.CONTROL_FLOW and not isinstance(op, ops.Fusion)
    return list(zip(op.callee_fields, op.callees, strict=False)) if is_control else []


def _entered(computation: Computation) -> list[Computation]:
    return [callee for instr in computation for _, callee in _roles(instr)]


def _is_root(instr: Instruction) -> bool:
    return instr.parent is not None and instr is instr.parent.root


def _order_matters(instr: Instruction) -> bool:
    return len(set(instr.operands)) > 1 and not instr.op.traits & Trait.COMMUTATIVE


def _telling(instr: Instruction) -> Instruction:
    """What a fusion is best known by: a contraction or a reduction in it, or else its root."""
    if not isinstance(instr.op, ops.Fusion):
        return instr
    heavy = (
        x for kinds in ((ops.Dot, ops.Convolution), _REDUCTIONS) for x in instr.op.calls if isinstance(x.op, kinds)
    )
    return next(heavy, instr.op.calls.root)


def _operation(instr: Instruction) -> str:
    opcode = f"parameter {instr.op.number}" if isinstance(instr.op, ops.Parameter) else instr.op.opcode
    is_laid_out = isinstance(instr.shape, ArrayShape) and instr.shape.layout is not None
    return f"{opcode}  {_cut(shape_text(instr.shape, is_laid_out), _LINE_WIDTH - 8)}"


def _attributes(instr: Instruction) -> Iterator[str]:
    op = instr.op
    if isinstance(op, ops.Constant):
        yield literal_text(op.literal, large=False)
    elif isinstance(op, ops.Fusion):
        inside = [x.op.opcode for x in op.calls.post_order() if not isinstance(x.op, (ops.Parameter, *_PLUMBING))]
        yield f"{op.kind.value}, {len(op.calls) - len(instr.operands)} inside"
        yield ", ".join(dict.fromkeys([_telling(instr).op.opcode, *reversed(inside)]))
    elif not isinstance(op, ops.Parameter):
        for name, text in attribute_texts(op).items():
            callee = getattr(op, name, None) if name in op.callee_fields else None
            if (
                isinstance(callee, Computation)
                and callee.root.operands == tuple(callee.parameters)
                and len(callee) == 3
            ):
                text = callee.root.op.opcode
            if text != "{}":
                yield f"{name}={text}"
    if instr.sharding:
        yield f"sharding={instr.sharding}"


def _scalar(constant: Instruction) -> str:
    return f"{constant.name} = {literal_text(constant.op.literal, large=False)}"


def _cut(text: str, width: int = _LINE_WIDTH) -> str:
    return text if len(text) <= width else text[: width - 1] + "…"


def _escaped(text: str) -> str:
    """Graphviz reads both XML's entities and backslash escapes of its own, in either kind of string."""
    visible = text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return html.escape(visible.replace("\\", "\\\\"))


def _quoted(text: str) -> str:
    return f'"{_escaped(text)}"'.replace("&#x27;", "'")


def _stacked(rows: list[str]) -> str:
    cells = "".join(f"<tr><td>{row}</td></tr>" for row in rows)
    return f'<table border="0" cellspacing="0" cellpadding="1">{cells}</table>'


def _bold(text: str) -> str:
    return f"<b>{_escaped(_cut(text)) or ' '}</b>"


def _small(text: str) -> str:
    return f'<font point-size="9" color="{_GREY}">{_escaped(_cut(text)) or " "}</font>'
