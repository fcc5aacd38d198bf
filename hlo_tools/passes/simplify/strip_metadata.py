"""Making a module safe to publish. Text stays only where it is known to be XLA's or a public library's own.

Metadata, stack frames, origins, statistics and feed configs are dropped. Modules, computations, instructions, meshes,
axes, composites and execution threads are numbered. Frontend attributes and backend configs keep only XLA's own keys,
with no free text.
"""

from __future__ import annotations

import re
from collections import Counter
from typing import Any

from hlo_tools.analysis.mesh_axes import ShardyNames, anonymized_text
from hlo_tools.ir import ops
from hlo_tools.ir.attributes import ReplicaGroups
from hlo_tools.ir.entries import frontend_entries, split_entries
from hlo_tools.ir.general_attributes import HEADER_ATTRIBUTES
from hlo_tools.ir.graph import Instruction
from hlo_tools.ir.module import Module, StackFrames
from hlo_tools.ir.op import Op
from hlo_tools.ir.strings import is_dictionary
from hlo_tools.ir.unknowns import remarks_on_unknowns
from hlo_tools.passes.registry import module_pass

# Every compilation imports this file, so its patterns are compiled only when they are used.
_PUBLIC_TARGET = (
    r"(lapack_|blas_|cpu_csr_|(cu|hip)(solver|sparse|blas|dnn)?_|__(cublas|cudnn|cusolver|cub|onednn|gpu|xla|op)"
    r"|xla\.(sdy|gpu)\.|xla_(ffi_)?python_|te_|mhlo\.|stablehlo\.|mosaic_gpu)[\w.$]*"
    r"|Sharding|SPMD(FullToShard|ShardToFull)Shape|CustomSPMDPartitioning|(Approx)?TopK|PartialReduce|MoveTo(Host|Device)"
    r"|annotate_device_placement|LayoutConstraint|PadToStatic|SliceToDynamic|(Allocate|Create)Buffer|Pin|Unpin"
    r"|SetBound|Qr|Eigh|ProductOfElementaryHouseholderReflectors|LuDecomposition|tpu_custom_call|triton_kernel_call"
    r"|(cu|hip)hybrid_\w+|oneapi(solver|sparse)?_\w+|chlo\.\w+|cpu_(l|di)gamma_ffi|(dynamic_)?ducc_fft|dce_sink"
    r"|tridiagonal_solve_perturbed_ffi"
)
_PUBLIC_ATTRIBUTE = r"_xla_\w+|xla\.sdy\.\w+|_scheduling_group_id|inlineable|num_batch_dims|composite\.\w+"
_PUBLIC_VALUE = (
    r'[-+\d.,:\s"{}\[\]]*|"(true|false|(un)?pinned_host|device|host|dense|sparse|\d+ : i\d+|(chlo|stablehlo)\.\w+)"'
)
_PUBLIC_SETTING = (
    r'\s*"?(known_(trip_count|init_step|induction_variable)|dynamic_variables|outer_dimension_partitions|row_dims|sizes'
    r"|(wait_on_)?operation_queue(s|_id)|force_earliest_schedule|reification_cost|device_type|\w+_backend_config"
    r'|(fusion|onednn_\w+|window|barrier|megacore)_config|(flag|scoped_memory|used_scoped_memory)_configs)"?\s*[:=]'
)
_PUBLIC_OPAQUE = r"unspecified_dims=\[[\d,]*\]|\d+|[01],[01],\d+,[-+.\de]+"  # the last is Eigh's
_PUBLIC_THREADS = ("main", "host", "parallel", "sparsecore")
_PUBLIC_HEADER = r"alias_passthrough_params|allow_spmd_sharding_propagation_to_\w+"
# Their strings name enumerators.
_CHOICE_KEYS = r"kind|epilogue|algorithm|transpose_a|\w+_(mode|type|precision)"
_CONFIG_TOKEN = r'(?P<key>"\w+"|\b\w+)\s*(?::(?!\s*[a-z]+\d+\b)|=)|(?P<string>"(?:[^"\\]|\\.)*+")'
_NUMBER = r'"(-?\d+(\.\d+)?(e[-+]?\d+)?|true|false)"'


@module_pass("strip-metadata", value_preserving=False)
def strip_metadata(module: Module, *, keep_custom_calls: bool = False) -> None:
    """Remove source lines, paths and every name that comes from the user's code, for a public report.

    Shapes and the values of constants stay. A custom call that is not XLA's or JAX's own loses its target and its
    configuration, unless `keep_custom_calls` is set.
    """
    stripper, counts = _Stripper(module, keep_custom_calls), Counter[str]()
    module.name, module.stack_frames = "module", StackFrames()
    module.extras = stripper.header(module)
    for number, computation in enumerate(module.computations(), 1):
        computation.name = "main" if computation is module.entry else f"computation.{number}"
        computation.execution_thread = stripper.thread(computation.execution_thread)
        computation.extras = tuple(extra for extra in computation.extras if extra[0] != "backend_config")
        for instr in computation.post_order():
            counts[instr.op.opcode] += 1
            before = _annotations(instr)
            instr.name = f"{instr.op.opcode}.{counts[instr.op.opcode]}"
            stripper.annotations(instr)
            if (op := stripper.op(instr.op)) != instr.op or _annotations(instr) != before:
                computation.update(instr, op=op)
    if remarks_on_unknowns(module):
        module.remarks += ("unknown opcodes and attributes are not stripped, and may hold names from your code",)


def _annotations(x: Instruction) -> tuple[object, ...]:
    return x.name, x.metadata, x.sharding, x.frontend_attributes, x.backend_config, x.extras


class _Stripper:
    def __init__(self, module: Module, keep_custom_calls: bool) -> None:
        self._keep_custom_calls = keep_custom_calls
        self._shardy = ShardyNames(module)
        self._aliases: dict[str, dict[str, str]] = {}

    def header(self, module: Module) -> tuple[tuple[str, str], ...]:
        kept = [
            (name, text)
            for name, text in module.extras
            if re.fullmatch(_PUBLIC_HEADER, name) or name not in HEADER_ATTRIBUTES
        ]
        attributes = self._frontend_attributes(module.frontend_attributes)
        return (*kept, ("frontend_attributes", f"{{{attributes}}}")) if attributes else tuple(kept)

    def thread(self, name: str) -> str:
        return name if name in _PUBLIC_THREADS else self._alias("thread_", name)

    def annotations(self, instr: Instruction) -> None:
        instr.metadata = ""
        instr.extras = tuple(extra for extra in instr.extras if extra[0] not in ("origin", "statistics"))
        instr.sharding = instr.sharding and instr.sharding.anonymized()
        instr.frontend_attributes = self._frontend_attributes(instr.frontend_attributes)
        if not isinstance(instr.op, ops.CustomCall):
            instr.backend_config = _config(instr.backend_config, any_key=False)
        elif not self._keep_custom_calls:
            is_public = re.fullmatch(_PUBLIC_TARGET, instr.op.custom_call_target)
            instr.backend_config = _config(instr.backend_config, any_key=True) if is_public else ""

    def op(self, op: Op) -> Op:
        if isinstance(op, ops.Unknown):
            return op.replace(known=op.known and self.op(op.known))
        changes: dict[str, Any] = {}
        for name, value in vars(op).items():
            if name == "custom_call_target" and not (self._keep_custom_calls or re.fullmatch(_PUBLIC_TARGET, value)):
                changes[name] = self._alias("target_", value)
            elif name in ("infeed_config", "outfeed_config"):
                changes[name] = ""
            elif name == "async_execution_thread":
                changes[name] = self.thread(value)
            elif name == "domain":
                changes[name] = anonymized_text(value)
            elif isinstance(value, ReplicaGroups):
                changes[name] = value._replace(compact=anonymized_text(value.compact))
        return op.replace(**changes) if changes else op

    def _frontend_attributes(self, text: str) -> str:
        entries = frontend_entries(text)
        return ",".join(
            f"{key}={self._value(key, value)}" for key, value in entries if re.fullmatch(_PUBLIC_ATTRIBUTE, key)
        )

    def _value(self, key: str, value: str) -> str:
        if key == "composite.attributes":
            return _config(value, any_key=False) or "{}"
        if re.fullmatch(_PUBLIC_VALUE, value):
            return value
        if key.startswith("xla.sdy.") and "#sdy" in value:
            return self._shardy.plain(value)
        return f'"{self._alias("composite.op_" if key == "composite.name" else "name_", value)}"'

    def _alias(self, stem: str, name: str) -> str:
        """Equal names get equal aliases, since it may matter that they are equal."""
        known = self._aliases.setdefault(stem, {})
        return known.setdefault(name, f"{stem}{len(known)}")


def _config(text: str, *, any_key: bool) -> str:
    """A backend_config with only XLA's own settings, or with `any_key` all of them, and with no free text."""
    if not is_dictionary(text := text.strip()):
        return text if re.fullmatch(_PUBLIC_OPAQUE, text) else ""
    entries = split_entries(text[1:-1])
    kept = [_without_text(entry) for entry in entries if any_key or re.match(_PUBLIC_SETTING, entry)]
    return f"{{{','.join(kept)}}}" if kept or not entries else ""


def _without_text(entry: str) -> str:
    key = ""

    def cleaned(found: re.Match[str]) -> str:
        nonlocal key
        if found["key"]:
            key = found["key"].strip('"')
            return found[0]
        is_choice = re.fullmatch(_CHOICE_KEYS, key) and re.fullmatch(r'"(__[\w$]+|[A-Z][A-Z\d_]*|k[A-Z]\w+)"', found[0])
        return found[0] if is_choice or re.fullmatch(_NUMBER, found[0]) else '""'

    return re.sub(_CONFIG_TOKEN, cleaned, entry)
