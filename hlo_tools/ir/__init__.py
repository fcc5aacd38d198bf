"""Internal: what a module is made of. Each line builds on those above it.

Values:     `types`, `shapes`, `literal`; `floats` encodes the narrow floats, and `arrays` pads NumPy's.
Sizes:      `sizes` rounds them, and `reshapes` says which dimensions a reshape regroups.
Opcodes:    `op` is their base and `ops` declares them; `attributes` describes what they carry.
Graphs:     `instruction`, `graph`, `module`, with `general_attributes`; `sources` and `entries` read their notes.
Building:   `builder`; formulas use the operators of `instruction`, whose shape rules are in `operators`, and the
            functions of `arithmetic`. `replacing` and `plain` serve users and plug-ins.
Checking:   `verifier`; `unknowns` finds what a newer XLA wrote and we only keep.
Printing:   `printer`, with `attribute_text`, `literal_text` and `strings`.
Shardings:  the package `sharding` has the values. `sharded_shapes` applies them to shapes, and
            `sharding_annotations` writes Shardy's constraints and manual computations as custom calls.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from hlo_tools.ir.module import Module

# The binary formats that a `Module` offers, by name. They are written in `formats`, which lies above this package, so
# `hlo_tools/__init__.py` supplies them. That file runs before any `Module` can exist.
WRITERS: dict[str, Callable[[Module], bytes]] = {}
