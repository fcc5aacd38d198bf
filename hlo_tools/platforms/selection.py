"""Which passes of a pipeline run, by the flags that switch passes on and off."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.limit import Limit
from hlo_tools.passes.registry import Pass, canonical, find_pass, spellings
from hlo_tools.passes.specs import parse_specs


class PlatformPipeline(NamedTuple):
    """A platform's passes, as the flags that choose and dump passes see them."""

    platform: str
    name: str  # by which a flag names the whole pipeline
    specs: tuple[str, ...]
    required: frozenset[str]
    compiles: bool  # whether a backend takes the result


def selected(pipeline: PlatformPipeline, options: Options) -> tuple[Options, list[Observer]]:
    """The options and observers under which the driver runs just the chosen passes. It is faster with no observer."""
    disabled, only = options.xla_disable_hlo_passes, options.xla_enable_hlo_passes_only
    limits: list[Observer] = []
    if options.bisect_limit >= 0:
        limits.append(Limit(options.bisect_limit, _PassFilter(pipeline, options).is_required))
    if not (disabled or only or options.xla_run_hlo_passes_starting_from or options.xla_disable_all_hlo_passes):
        return options, limits
    allowed = _may_disable(disabled, pipeline.required)
    for_driver = dataclasses.replace(options, xla_disable_hlo_passes=allowed, xla_disable_all_hlo_passes=False)
    return for_driver, [_PassFilter(pipeline, options), *limits]


class _PassFilter(Observer):
    """Skips the passes that the options leave out, unless the platform cannot do without them."""

    def __init__(self, pipeline: PlatformPipeline, options: Options) -> None:
        whole = canonical(pipeline.name)
        disabled = set(map(canonical, options.xla_disable_hlo_passes))
        only = set(map(canonical, options.xla_enable_hlo_passes_only))
        self._only = _passes(only) if only and whole not in only else None
        if options.xla_disable_all_hlo_passes or whole in disabled:
            self._only = set()
        first = options.xla_run_hlo_passes_starting_from
        self._start_at = _passes([find_pass(first).name]) if first else set()
        self._required = _passes(pipeline.required)
        # Passes that the user listed feed no backend, so even those marked as required may be skipped.
        self._listed = set() if pipeline.compiles else {step.entry for step in parse_specs(pipeline.specs)}
        self._disabled = {entry for entry in self._listed if not disabled.isdisjoint(spellings(entry))}

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        if pass_ in self._start_at:
            self._start_at = set()
        chosen = not self._start_at and pass_ not in self._disabled and (self._only is None or pass_ in self._only)
        return chosen or self.is_required(pass_)

    def is_required(self, pass_: Pass) -> bool:
        return pass_ in self._required or (pass_.required and pass_ not in self._listed)


def _may_disable(names: Iterable[str], required: Iterable[str]) -> tuple[str, ...]:
    """The names, with each that includes a required pass replaced by its optional passes."""
    needed, allowed = _passes(required), []
    for name in names:
        held = _passes([name])
        allowed += [name] if needed.isdisjoint(held) else sorted(pass_.name for pass_ in held - needed)
    return tuple(allowed)


def _passes(names: Iterable[str]) -> set[Pass]:
    """The passes, with each named pipeline expanded. A script may name passes that only XLA has; they are left out."""
    found: set[Pass] = set()
    for name in names:
        try:
            entry = find_pass(name)
        except HloError:
            continue
        found |= {entry} if isinstance(entry, Pass) else _passes(step.entry.name for step in parse_specs(entry.specs))
    return found
