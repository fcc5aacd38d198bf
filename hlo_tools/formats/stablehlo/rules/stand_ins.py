"""The custom calls that stand for plain HLO: operations that StableHLO lacks, and JAX's symbolic forms of others."""

from __future__ import annotations

import re
from functools import partial

from hlo_tools.errors import HloError
from hlo_tools.formats.stablehlo.attributes import Attributes
from hlo_tools.formats.stablehlo.functions import callee
from hlo_tools.formats.stablehlo.refinement import refined
from hlo_tools.formats.stablehlo.rules.contractions import window
from hlo_tools.formats.stablehlo.rules.dynamic import constant_padding, constant_sizes, sized
from hlo_tools.formats.stablehlo.rules.plain import random_algorithm
from hlo_tools.formats.stablehlo.site import RULES, Rule, Site, rule_name
from hlo_tools.formats.stablehlo.size_arithmetic import known_sizes
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.graph import Computation, Instruction
from hlo_tools.ir.shapes import TupleShape


def stand_in(site: Site, target: str) -> Rule | None:
    if target in _STAND_INS:
        return _STAND_INS[target]
    is_operation = target.startswith(("mhlo.", "chlo.")) and not site.attributes.items("called_computations")
    if is_operation and (name := rule_name(target)) in RULES and name != "stablehlo.custom_call":
        return partial(_carried_operation, RULES[name], f"{target[:4]}.attributes")
    return None


def _carried_operation(rule: Rule, key: str, site: Site) -> Instruction | list[Instruction]:
    """A portable artifact carries an operation that StableHLO lacks as a call, with its attributes under `key`."""
    outer, site.attributes = site.attributes, site.attributes.struct(key)
    try:
        return rule(site)
    finally:
        site.attributes = outer  # the sharding and the frontend attributes are the call's


def callees(site: Site) -> tuple[Computation, ...]:
    return tuple(callee(site, str(name)).computation for name in site.attributes.items("called_computations"))


def _only_callee(site: Site) -> Computation:
    if len(found := callees(site)) != 1:
        raise HloError(f"it must name 1 function in called_computations, but names {len(found)}")
    return found[0]


def _config(site: Site) -> Attributes:
    return site.attributes.struct(
        "mhlo.backend_config" if "mhlo.backend_config" in site.attributes else "backend_config"
    )


def _scalar_size(site: Site, x: Instruction, what: str) -> int:
    if x.array.size != 1:
        raise HloError(f"{what} must be a scalar, but is {x.shape}")
    return constant_sizes(site, x, what)[0]


def _shape_assertion(site: Site) -> list[Instruction]:
    """The message refers to the operands after the condition as {0}, {1} and so on."""
    condition, *others = site.arrays()
    if _scalar_size(site, condition, "the condition"):
        return []
    values = {str(n): str(known[0]) for n, x in enumerate(others) if (known := known_sizes(x))}
    message = site.attributes.string("error_message", "the sizes of the arguments break a constraint")
    raise site.operation.token.error(re.sub(r"\{(\d+)\}", lambda found: values.get(found[1], "?"), message))


def _approximate_top_k(site: Site) -> list[Instruction]:
    """The exact answer is a fine approximation, and the one that XLA gives off the TPU."""
    inputs = site.arrays()[: len(site.operands) // 2]
    config = _config(site)
    along, kept = config.integer("reduction_dim"), TupleShape(site.shapes).arrays()
    ranks = [shape.rank for shape in kept] + [x.array.rank for x in inputs]
    if not inputs or len(kept) != len(inputs) or not 0 <= along < min(ranks):
        raise HloError("ApproxTopK takes a comparator, and for each result an input and an initial value")
    count = kept[0].dims[along]
    if kept[0].is_dynamic(along):
        count = _scalar_size(site, site.operands[-1], "k") if len(site.operands) % 2 else config.integer("top_k")
    op = ops.Sort(dimensions=(along,), is_stable=True, to_apply=_only_callee(site))
    ordered = site.elements(site.emit(op, *inputs, shape=TupleShape(x.shape for x in inputs)))
    return [site.slice(x, along, 0, count) for x in ordered]


def _dynamic_top_k(site: Site) -> Instruction:
    x, k = site.arrays(2)
    return site.become(ops.TopK(_scalar_size(site, k, "k"), is_stable=site.attributes.flag("is_stable", True)), [x])


def _dynamic_reduce_window(site: Site) -> Instruction:
    if len(operands := site.arrays()) < 7:
        raise HloError("it takes inputs, initial values, and 5 operands that describe the window")
    sizes, *steps = (constant_sizes(site, x, "the window") for x in operands[-5:-1])
    names = ("window_strides", "base_dilations", "window_dilations")
    described = Attributes(dict(zip(names, steps, strict=True)))
    found = window(described, sizes, names[1:], constant_padding(site, operands[-1]))
    return site.become(ops.ReduceWindow(window=found, to_apply=_only_callee(site)), operands[:-5])


def _dynamic_rng_bit_generator(site: Site) -> Instruction:
    (state, sizes), results = site.arrays(2), TupleShape(site.shapes).arrays()
    if len(results) != 2:
        raise HloError("it gives the new state and the random bits")
    shape = TupleShape([refined(results[0], state.shape), sized(site, results[1], sizes)])
    return site.emit(ops.RngBitGenerator(random_algorithm(site.attributes)), state, shape=shape)


def _ragged_all_to_all(site: Site) -> Instruction:
    config = _config(site)
    groups = ReplicaGroups(tuple(config.rows("replica_groups")))
    return site.become(ops.RaggedAllToAll(channel_id=config.integer("channel_id", 0) or None, replica_groups=groups))


def _ordering_hint(site: Site) -> list[Instruction]:
    """It asks that its first operand be scheduled before its second, which changes no value."""
    return []


_STAND_INS: dict[str, Rule] = {
    "ApproxTopK": _approximate_top_k,
    "control_dep": _ordering_hint,
    "ragged_all_to_all": _ragged_all_to_all,
    "shape_assertion": _shape_assertion,
    "stablehlo.dynamic_approx_top_k": _approximate_top_k,
    "stablehlo.dynamic_reduce_window": _dynamic_reduce_window,
    "stablehlo.dynamic_rng_bit_generator": _dynamic_rng_bit_generator,
    "stablehlo.dynamic_top_k": _dynamic_top_k,
}
