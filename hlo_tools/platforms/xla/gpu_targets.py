"""The GPUs that XLA can compile for with no device: built-in ones by compute capability, and those of target files."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlo_tools.errors import HloError
from hlo_tools.options import Options, TextFile

GPU_BACKENDS = ("gpu", "cuda")  # JAX's names

_CAPABILITY = re.compile(r"\bcuda_compute_capability\s*:?\s*\{[^{}]*\}")


class GpuTarget(NamedTuple):
    """It stands where the name of a JAX backend would."""

    name: str
    memory_bytes: int
    config: str  # a GpuTargetConfigProto in protobuf text
    origin: str  # for errors: the file, or the flag
    toolkit: str = ""  # the folder with `bin/ptxas`, once it has been found

    def __str__(self) -> str:
        return self.name


Backend = str | GpuTarget


class _Card(NamedTuple):
    """From NVIDIA's data sheets and the CUDA programming guide. A core is a streaming multiprocessor."""

    name: str
    cores: int
    fp32_lanes: int  # of a core
    threads: int  # resident on a core
    shared_kib: int  # of a core
    boost_ghz: float
    l2_mib: int
    memory_gib: int
    bandwidth_gb: int  # a second


_CARDS = {
    75: _Card("Tesla T4", 40, 64, 1024, 64, 1.59, 4, 15, 320),  # ECC takes the sixteenth GiB
    80: _Card("A100 SXM 80GB", 108, 64, 2048, 164, 1.41, 40, 80, 2039),
    86: _Card("GeForce RTX 3090", 82, 128, 1536, 100, 1.695, 6, 24, 936),
    89: _Card("GeForce RTX 4090", 128, 128, 1536, 100, 2.52, 72, 24, 1008),
    90: _Card("H100 SXM 80GB", 132, 128, 2048, 228, 1.98, 50, 80, 3350),
    100: _Card("B200", 148, 128, 2048, 228, 1.965, 126, 180, 7700),
    120: _Card("GeForce RTX 5090", 170, 128, 1536, 100, 2.41, 96, 32, 1792),
}
# Alike for every card.
_LIMITS = {
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "shared_memory_per_block": 48 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
# XLA's rewrites ask for versions. These are the oldest that JAX's CUDA 13 plugin runs with.
_VERSIONS = "runtime_version { major: 13 }\ndnn_version_info { major: 9 minor: 12 }\n"
# XLA divides by these, or sizes its launches by them.
_NEEDED = (
    "threads_per_warp",
    "threads_per_block_limit",
    "threads_per_core_limit",
    "block_dim_limit_x",
    "shared_memory_per_block",
    "shared_memory_per_block_optin",
    "core_count",
    "fpus_per_core",
    "clock_rate_ghz",
    "memory_bandwidth",
    "device_memory_size",
)


def describes_gpu(backend: Backend, options: Options) -> bool:
    return backend in GPU_BACKENDS and bool(options.arch or options.xla_gpu_target_config_filename)


def target_of(options: Options) -> GpuTarget:
    """The GPU of the target file, or else the card that stands for `arch`. With both, `arch` overrides the file's."""
    capability = _capability(options.arch) if options.arch else None
    if options.xla_gpu_target_config_filename:
        return _from_file(TextFile.read(options.xla_gpu_target_config_filename), capability)
    if capability is None or capability not in _CARDS:
        known = ", ".join(f"{x // 10}.{x % 10}" for x in _CARDS)
        hint = f"those built in are {known}; --xla_gpu_target_config_filename=FILE describes any other"
        raise HloError(f"xla:gpu has no built-in GPU for --arch={options.arch}", hint=hint)
    card = _CARDS[capability]
    return GpuTarget(card.name, card.memory_gib << 30, _config(card, capability), f"--arch={options.arch}")


def _capability(arch: str) -> int:
    from hlo_tools.backend.gpu.device import GpuModel, arch_name

    return GpuModel(arch_name(arch)).capability


def _capability_field(capability: int) -> str:
    """On a real device from 9.0 on, XLA compiles for the accelerated features, as in `sm_90a`."""
    extension = " feature_extension: ACCELERATED_FEATURES" if capability >= 90 else ""
    return f"cuda_compute_capability {{ major: {capability // 10} minor: {capability % 10}{extension} }}"


def _config(card: _Card, capability: int) -> str:
    reserved_kib = 1 if capability >= 80 else 0  # CUDA's own share of each block's shared memory
    figures = _LIMITS | {
        "core_count": card.cores,
        "fpus_per_core": card.fp32_lanes,
        "threads_per_core_limit": card.threads,
        "shared_memory_per_core": card.shared_kib << 10,
        "shared_memory_per_block_optin": (card.shared_kib - reserved_kib) << 10,
        "clock_rate_ghz": card.boost_ghz,
        "l2_cache_size": card.l2_mib << 20,
        "device_memory_size": card.memory_gib << 30,
        "memory_bandwidth": card.bandwidth_gb * 10**9,
    }
    fields = [_capability_field(capability), *(f"{name}: {value}" for name, value in figures.items())]
    device = "".join(f"  {field}\n" for field in fields)
    return f'platform_name: "CUDA"\ndevice_description_str: "{card.name}"\n{_VERSIONS}gpu_device_info {{\n{device}}}\n'


def _from_file(file: TextFile, capability: int | None) -> GpuTarget:
    from hlo_tools.formats.proto.schemaless import read_nested_fields

    text = _CAPABILITY.sub(_capability_field(capability), file.text) if capability else file.text
    fields = read_nested_fields(text, file.name)
    hint = "a dump of XLA:GPU has a whole description, in *.gpu_target_config.pbtxt"
    if (platform := fields.get("platform_name", "")) != "CUDA":
        raise HloError(f'{file} describes no CUDA device: its platform_name is "{platform}"', hint=hint)
    needed = ("cuda_compute_capability.major", *_NEEDED)
    figures = {name: _positive(fields.get(f"gpu_device_info.{name}", "")) for name in needed}
    if lacking := [name for name, value in figures.items() if not value]:
        raise HloError(f"{file} needs a positive number in gpu_device_info for {', '.join(lacking)}", hint=hint)
    name = fields.get("device_description_str") or f"GPU of {file}"
    return GpuTarget(name, int(figures["device_memory_size"]), text, file.name)


def _positive(written: str) -> float:
    """0 for anything else."""
    return float(written) if re.fullmatch(r"[0-9]{1,19}(\.[0-9]*)?", written) else 0
