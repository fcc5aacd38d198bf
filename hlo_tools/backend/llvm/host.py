"""The machine that we run on: its instruction set, its caches and its cores."""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path

from hlo_tools.backend.target import Target
from hlo_tools.errors import HloError, nearest_hint
from hlo_tools.runtime.cpu.native import core_count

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
_OTHER_LEVELS = ("AMX", "AMX_FP16", "NEON", "SVE", "SVE2")  # these narrow nothing we use

_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18  # Linux's numbers on x86-64

_LINUX_CACHES = Path("/sys/devices/system/cpu/cpu0/cache")
_PLAUSIBLE_CACHE_BYTES = range(8 * 1024, 64 * 1024 * 1024)  # virtual machines sometimes report nonsense


@cache
def host_target(max_isa: str = "") -> Target:
    """This processor, with no instructions beyond the level that `max_isa` names."""
    import llvmlite.binding as llvm

    from hlo_tools.backend.llvm.machines import host_features

    level, known = max_isa.upper(), [*_X86_LEVELS, *_OTHER_LEVELS]
    if level and level not in known:
        hint = nearest_hint(level, known) or f"the levels are {', '.join(known)}"
        raise HloError(f"option xla_cpu_max_isa: unknown instruction set {max_isa!r}", hint=hint)
    triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    features = frozenset(name for name, is_on in host_features().items() if is_on)
    if level in _X86_LEVELS and features >= _X86_LEVELS[level][1]:
        cpu, features = _X86_LEVELS[level]
    if "amx-tile" in features and not _may_use_amx():
        features = frozenset(name for name in features if not name.startswith("amx"))
    l1, l2 = macos_cache_sizes(_sysctl) if sys.platform == "darwin" else linux_cache_sizes(_LINUX_CACHES)
    return dataclasses.replace(
        target_for(triple, cpu, features),
        l1_bytes=l1 if l1 in _PLAUSIBLE_CACHE_BYTES else Target.l1_bytes,
        l2_bytes=l2 if l2 in _PLAUSIBLE_CACHE_BYTES else Target.l2_bytes,
        cores=core_count(),
    )


def _may_use_amx() -> bool:
    """Linux ends a process that uses the tile registers without having asked for them."""
    arguments = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and not ctypes.CDLL(None).syscall(*arguments)


def target_for(triple: str, cpu: str, features: frozenset[str]) -> Target:
    """Any processor, with the vector registers that its features give it, and the default caches and cores."""
    if not triple.startswith("x86_64"):
        return Target(triple, cpu, features, 128, 32)
    if {"avx512f", "avx512bw", "avx512dq", "avx512vl"} <= features:
        return Target(triple, cpu, features, 512, 32)
    return Target(triple, cpu, features, 256 if "avx" in features else 128, 16)


def linux_cache_sizes(folder: Path) -> tuple[int, int]:
    """The bytes of L1 data cache and of L2 cache for each core, from a processor's folder in sysfs. 0 if unknown."""
    sizes, threads = {1: 0, 2: 0}, {1: 1, 2: 1}
    for number in range(3):  # L1 data, L1 instructions and L2 come first
        entry = folder / f"index{number}"
        with contextlib.suppress(OSError, ValueError):
            if (entry / "type").read_text().strip() != "Instruction":
                level = int((entry / "level").read_text())
                sizes[level] = int((entry / "size").read_text().strip().removesuffix("K")) * 1024
                threads[level] = int((entry / "shared_cpu_map").read_text().replace(",", ""), 16).bit_count() or 1
    # The hardware threads that share an L1 cache are one core.
    return sizes[1], sizes[2] // max(1, threads[2] // threads[1])


def macos_cache_sizes(sysctl: Callable[[str], int]) -> tuple[int, int]:
    """The same, from macOS. Of Apple's cores these are the performance cores, which share L2 caches."""
    l1, l2 = (sysctl(f"hw.perflevel0.{name}") or sysctl(f"hw.{name}") for name in ("l1dcachesize", "l2cachesize"))
    return l1, l2 // (sysctl("hw.perflevel0.cpusperl2") or 1)


def _sysctl(name: str) -> int:
    """0 if the system has no such value."""
    value, size = ctypes.c_uint64(0), ctypes.c_size_t(8)
    read = ctypes.CDLL(None).sysctlbyname
    return 0 if read(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0)) else value.value
