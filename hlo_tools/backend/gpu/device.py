"""What code generation needs to know about a GPU."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from pathlib import Path

from hlo_tools.backend.target import Target
from hlo_tools.errors import HloError

TRIPLE = "nvptx64-nvidia-cuda"
WARP = 32
WARPGROUP = 4 * WARP

# LLVM ends the process if it is given a processor or a PTX version that does not fit, so only these reach it. Each has
# the oldest PTX version that will do, which the most drivers can load.
PTX_VERSIONS = {
    "sm_70": 63,
    "sm_72": 63,
    "sm_75": 63,
    "sm_80": 70,
    "sm_86": 71,
    "sm_87": 74,
    "sm_89": 78,
    "sm_90": 78,
    "sm_90a": 80,
    "sm_100": 86,
    "sm_100a": 86,
    "sm_103": 88,
    "sm_103a": 88,
    "sm_110": 90,
    "sm_110a": 90,
    "sm_120": 87,
    "sm_120a": 87,
    "sm_121": 88,
    "sm_121a": 88,
}


@dataclass(frozen=True)
class GpuModel:
    """The defaults are an A100's. Its limits on a launch are also those of every other supported GPU."""

    arch: str = "sm_80"
    name: str = ""
    core_count: int = 108  # streaming multiprocessors, which XLA calls cores
    threads_per_block: int = 1024
    threads_per_core: int = 2048
    shared_bytes: int = 49152  # of a block
    max_blocks: int = 2**31 - 1
    memory_bandwidth: int = 2_039_000_000_000  # bytes a second
    memory_bytes: int = 79_050_250_240
    uses_tensor_cores: bool = True  # in default schedules

    @property
    def capability(self) -> int:
        """90 for `sm_90` or `sm_90a`."""
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def max_shared_bytes(self) -> int:
        """What a block can have if its launch asks for more than `shared_bytes`, on any GPU that runs this code."""
        return 1024 * (227 if self.arch == "sm_90a" else 99 if self.capability >= 80 else 64)

    @property
    def target(self) -> Target:
        """A thread works on scalars: what lanes are to a CPU, the threads of a warp are to a GPU."""
        return Target(TRIPLE, self.arch, frozenset({f"ptx{PTX_VERSIONS[self.arch]}"}), 8, 255)


# A field of XLA's GpuDeviceInfoProto: its name here, and the least value that kernels can be built for.
_FIGURES = {
    "core_count": ("core_count", 1),
    "threads_per_block_limit": ("threads_per_block", GpuModel.threads_per_block),
    "threads_per_core_limit": ("threads_per_core", GpuModel.threads_per_block),
    "shared_memory_per_block": ("shared_bytes", GpuModel.shared_bytes),
    "block_dim_limit_x": ("max_blocks", 65535),
    "memory_bandwidth": ("memory_bandwidth", 1),
    "device_memory_size": ("memory_bytes", 1),
}
_LAUNCH_LIMITS = ("threads_per_block", "shared_bytes", "max_blocks")  # PTX allows no more, whatever a file says


def device_for(arch: str = "", config_file: str = "") -> GpuModel:
    """The device that a target config describes, if there is one. `arch` overrides its compute capability.

    Otherwise the figures are an H100's for 9.0, and an A100's for any other.
    """
    if config_file:
        return _read_config(config_file, arch)
    device = GpuModel(arch_name(arch)) if arch else GpuModel()
    return replace(device, core_count=132, memory_bandwidth=3_352_320_000_000) if device.capability == 90 else device


def arch_name(arch: str, where: str = "") -> str:
    """`sm_90a`, from that or from `9.0a`, `90a` or `compute_90a`."""
    name = "sm_" + re.sub(r"^(sm|compute)_?|\.(?=\d[a-z]?$)", "", arch.strip().lower())
    if name not in PTX_VERSIONS:
        known = ", ".join(re.sub(r"sm_(\d+)(\d)", r"\1.\2", name) for name in PTX_VERSIONS)
        raise HloError(f"{where}unknown GPU architecture {arch!r}", hint=f"the compute capabilities are {known}")
    return name


def _read_config(path: str, arch: str) -> GpuModel:
    from hlo_tools.formats.proto.schemaless import read_nested_fields

    try:
        text = Path(path).read_text(encoding="utf-8", errors="replace")
    except OSError as error:
        raise HloError(f"cannot read the GPU target config {path}: {error.strerror}") from None
    config = read_nested_fields(text, path)
    if config.get("platform_name", "CUDA").upper() != "CUDA":
        raise HloError(f"{path} describes a {config['platform_name']!r} device", hint="only CUDA is supported")

    def number(field: str, least: int = 0, default: int = 0) -> int:
        written = config.get(f"gpu_device_info.{field}", str(default))
        if not (re.fullmatch(r"[0-9]{1,19}", written) and int(written) >= least):
            raise HloError(f"{path}: {field} is {written!r}", hint=f"it must be a whole number, at least {least}")
        return int(written)

    major, minor = (number(f"cuda_compute_capability.{part}") for part in ("major", "minor"))
    if not (arch or major):
        hint = "write gpu_device_info { cuda_compute_capability { major: 8 minor: 0 } }"
        raise HloError(f"{path} gives no compute capability", hint=hint)
    if number("threads_per_warp", default=WARP) != WARP:
        raise HloError(f"{path}: threads_per_warp is {number('threads_per_warp')}", hint=f"a CUDA warp has {WARP}")
    figures = {name: number(field, least, getattr(GpuModel, name)) for field, (name, least) in _FIGURES.items()}
    figures |= {name: min(figures[name], getattr(GpuModel, name)) for name in _LAUNCH_LIMITS}
    arch = arch_name(arch) if arch else arch_name(f"{major}.{minor}", f"{path}: ")
    return GpuModel(arch, config.get("device_description_str", ""), uses_tensor_cores=True, **figures)
