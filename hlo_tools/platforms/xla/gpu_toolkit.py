"""What XLA:GPU needs where there is no GPU: JAX's CUDA plugin, and `ptxas` with libdevice from a CUDA toolkit."""

from __future__ import annotations

import importlib.util
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from hlo_tools.errors import HloError

DATA_DIR_FLAG = "xla_gpu_cuda_data_dir"

_INSTALL = "pip install 'hlo_tools[xla-gpu]'"
_PLUGINS = ("jax-cuda13-pjrt", "jax-cuda12-pjrt")
_WHEEL_FOLDERS = ("cu13", "cuda_nvcc")  # under `nvidia`, for CUDA 13 and 12
_VARIABLES = ("CUDA_ROOT", "CUDA_HOME")
_USUAL_FOLDERS = ("/usr/local/cuda", "/opt/cuda")


def _plugin_version() -> str | None:
    """From its distribution, since finding its module would import jax."""
    from importlib import metadata

    return next((found.version for name in _PLUGINS for found in metadata.distributions(name=name)), None)


def has_plugin() -> bool:
    return _plugin_version() is not None


def compiles_cudnn_attention() -> bool:
    """Later releases ask cuDNN itself, on a device."""
    return (_plugin_version() or "").startswith("0.10.")


def require_plugin() -> None:
    if not has_plugin():
        raise HloError("xla:gpu with no GPU needs the xla-gpu extra", hint=f"{_INSTALL}; its packages are for Linux")


def toolkit_folder(chosen: str | None = None) -> str:
    """The folder with `bin/ptxas`. XLA looks for libdevice there first."""
    candidates = [Path(chosen)] if chosen else _candidates()
    for folder in candidates:
        if os.access(folder / "bin" / "ptxas", os.X_OK):
            return str(folder)
    if chosen:
        raise HloError(f"--{DATA_DIR_FLAG}={chosen} has no bin/ptxas", hint="name the top folder of a CUDA toolkit")
    raise HloError(
        "XLA:GPU needs NVIDIA's ptxas, which was not found", hint=f"{_INSTALL}, or set CUDA_HOME to a CUDA toolkit"
    )


def _candidates() -> Iterator[Path]:
    """The wheel comes first, as its version goes with the plugin's."""
    if nvidia := importlib.util.find_spec("nvidia"):
        yield from (Path(root, name) for root in nvidia.submodule_search_locations or () for name in _WHEEL_FOLDERS)
    yield from (Path(os.environ[name]) for name in _VARIABLES if os.environ.get(name))
    yield from map(Path, _USUAL_FOLDERS)
    if ptxas := shutil.which("ptxas"):
        yield Path(ptxas).resolve().parent.parent
