"""Reading a list of passes as users write it: `algsimp,cse{layout_sensitive=true}`."""

from __future__ import annotations

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.passes.registry import Pass, Pipeline, canonical, find_pass

_COMMA_OUTSIDE_BRACES = re.compile(r",(?![^{}]*\})")
_SPEC = re.compile(r"\s*([^{}\s]+)\s*(?:\{([^{}]*)\})?\s*")
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


class PassSpec(NamedTuple):
    """A pass or a pipeline, with the options that were given for it."""

    entry: Pass | Pipeline
    arguments: dict[str, Any]


def parse_specs(specs: Iterable[str]) -> list[PassSpec]:
    """Each string names one pass, or several with commas between them."""
    texts = [specs] if isinstance(specs, str) else specs
    return [_resolved(name, settings) for text in texts for name, settings in _split(text)]


@lru_cache(maxsize=1024)
def _split(text: str) -> list[tuple[str, list[str]]]:
    """The name and the settings of each pass. Every compilation reads the same texts."""
    return [_split_spec(spec) for spec in _COMMA_OUTSIDE_BRACES.split(text) if spec.strip()]


def _split_spec(spec: str) -> tuple[str, list[str]]:
    if (match := _SPEC.fullmatch(spec)) is None:
        raise HloError(f"cannot read the pass {spec!r}", hint="write NAME or NAME{option=value,option=value}")
    return match[1], [setting for setting in (match[2] or "").split(",") if setting.strip()]


def _resolved(name: str, settings: list[str]) -> PassSpec:
    entry = find_pass(name)
    return PassSpec(entry, dict(_parse_setting(entry, setting) for setting in settings) if settings else {})


def _parse_setting(entry: Pass | Pipeline, setting: str) -> tuple[str, Any]:
    written, has_value, text = (part.strip() for part in setting.partition("="))
    name, defaults = canonical(written), entry.defaults if isinstance(entry, Pass) else {}
    if name not in defaults:
        known = f"its options are {', '.join(defaults)}" if defaults else "it takes none"
        raise HloError(f"the pass {entry.name} has no option {written!r}", hint=nearest_hint(name, defaults) or known)
    kind = type(defaults[name])
    try:
        return name, _BOOLEANS[text.lower() if has_value else "true"] if kind is bool else kind(text)
    except (KeyError, ValueError):
        wanted = {bool: "true or false", int: "an integer"}.get(kind, "a number")
        raise HloError(f"the option {name} of {entry.name} takes {wanted}, not {text!r}") from None
