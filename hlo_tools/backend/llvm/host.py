"""The machine that we run on: its instruction set, its caches and its cores."""

from __future__ import annotations

import dataclasses
from functools import cache

from hlo_tools.backend.llvm.machines import host_features
from hlo_tools.backend.target import AARCH64, Target
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.options import Options
from hlo_tools.runtime.llvm_binding import NoMachineCode, llvm
from hlo_tools.runtime.thread_count import allowed_threads
from hlo_tools.system import SYSTEM

_SSE = frozenset({"64bit", "cmov", "cx8", "cx16", "sse", "sse2", "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_AVX = _SSE | {"avx", "xsave"}
_AVX2 = _AVX | {"avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

# XLA's names for x86 levels: the features of each, and a processor that has no others.
_X86_LEVELS = {
    "SSE4_2": ("x86-64-v2", _SSE),
    "AVX": ("x86-64-v2", _AVX),
    "AVX2": ("x86-64-v3", _AVX2),
    "AVX512": ("x86-64-v4", _AVX512),
    "AVX512_VNNI": ("x86-64-v4", _AVX512 | {"avx512vnni"}),
    "AVX512_BF16": ("x86-64-v4", _AVX512 | {"avx512vnni", "avx512bf16"}),
}
# Its names for AArch64 levels: how the names of the features beyond each begin.
_SME = ("sme", "ssve")
_AARCH64_LEVELS = {"NEON": ("sve", "f32mm", "f64mm", *_SME), "SVE": ("sve2", "sve-", *_SME), "SVE2": _SME}
_OTHER_LEVELS = ("AMX", "AMX_FP16")  # these narrow nothing we use

_PLAUSIBLE_CACHE_BYTES = range(8 * 1024, 64 * 1024 * 1024)  # virtual machines sometimes report nonsense


def target_of(options: Options) -> Target:
    """The host, as far as a compilation with these options may use it."""
    target = host_target(options.xla_cpu_max_isa)
    return target if options.xla_cpu_multi_thread_eigen else dataclasses.replace(target, cores=1)


def host_target(max_isa: str = "") -> Target:
    """The count of threads is not cached: the first to ask may be a thread that is pinned to fewer cores."""
    return dataclasses.replace(_processor(max_isa), cores=allowed_threads())


@cache
def _processor(max_isa: str) -> Target:
    """This processor, with no instructions beyond the level that `max_isa` names."""
    level, known = max_isa.upper(), [*_X86_LEVELS, *_OTHER_LEVELS, *_AARCH64_LEVELS]
    if level and level not in known:
        hint = nearest_hint(level, known) or f"the levels are {', '.join(known)}"
        raise HloError(f"option xla_cpu_max_isa: unknown instruction set {max_isa!r}", hint=hint)
    triple, cpu, features = _host_processor()
    cpu, features = narrowed(triple, cpu, features, level)
    if "amx-tile" in features and not SYSTEM.enable_amx():
        features = frozenset(name for name in features if not name.startswith("amx"))
    l1, l2 = SYSTEM.cache_sizes()
    return dataclasses.replace(
        target_for(triple, cpu, features),
        l1_bytes=l1 if l1 in _PLAUSIBLE_CACHE_BYTES else Target.l1_bytes,
        l2_bytes=l2 if l2 in _PLAUSIBLE_CACHE_BYTES else Target.l2_bytes,
    )


def _host_processor() -> tuple[str, str, frozenset[str]]:
    """Its triple, name and features. Without LLVM there are still schedules and loops to show, for a plain one."""
    try:
        features = frozenset(name for name, is_on in host_features().items() if is_on)
        return llvm.get_process_triple(), llvm.get_host_cpu_name(), features
    except NoMachineCode:
        import platform

        return f"{platform.machine().lower().replace('amd64', 'x86_64')}-unknown-unknown", "generic", frozenset()


def narrowed(triple: str, cpu: str, features: frozenset[str], level: str) -> tuple[str, frozenset[str]]:
    """A processor's name and features within a level. The name must go too, since it implies features."""
    if level in _X86_LEVELS and features >= _X86_LEVELS[level][1]:
        return _X86_LEVELS[level]
    if level in _AARCH64_LEVELS and triple.startswith(AARCH64):
        return "generic", frozenset(name for name in features if not name.startswith(_AARCH64_LEVELS[level]))
    return cpu, features


def target_for(triple: str, cpu: str, features: frozenset[str]) -> Target:
    """Any processor, with the vector registers that its features give it, and the default caches and cores."""
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, 128, 32)
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= features:
        return Target(triple, cpu, features, 512, 32)
    return Target(triple, cpu, features, 256 if "avx" in features else 128, 16)
