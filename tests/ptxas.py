"""NVIDIA's assembler as a judge of PTX."""

from __future__ import annotations

import shutil

import pytest

from hlo_tools.backend.gpu.kernel import GridKernel
from hlo_tools.backend.gpu.nvptx import nvptx_text
from hlo_tools.backend.gpu.ptx import ptx
from tools import check_ptx

needs_ptxas = pytest.mark.skipif(shutil.which("ptxas") is None, reason="ptxas is not on the PATH")


def assemble(text: str, arch: str = "sm_80") -> None:
    check_ptx.assemble(text, arch)


def ptx_of(kernel: GridKernel) -> str:
    return ptx(nvptx_text({f"launch{n}": launch for n, launch in enumerate(kernel.launches)}), kernel.device)


def assert_assembles(kernel: GridKernel) -> None:
    check_ptx.assemble_exact(ptx_of(kernel), kernel.device.arch)
