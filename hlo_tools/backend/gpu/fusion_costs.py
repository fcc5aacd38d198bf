"""Tuning the fusion pass to a GPU's figures.

These are estimates, not tuned on hardware.
"""

from __future__ import annotations

from hlo_tools.backend.gpu.device import GpuModel
from hlo_tools.passes.fuse.estimates import CPU, MachineModel
from hlo_tools.passes.pipelines import GPU_PIPELINE

_CORE_OPERATIONS = 90e9  # in a second: 64 lanes at 1.4 GHz
_ELEMENT_BYTES = 4
_HIGHEST_MEMORY_COST = 64  # beyond it, the repeated code would cost more than any figure in a file can save
_ROWS_IN_A_KERNEL = 4  # that share a block's shared memory
_SERIAL_ITERATIONS = 16  # of a whole block, which take about as long as a launch
_SMALL_BYTES = 2**18  # a kernel that moves no more takes less time than its launch


def pipeline_for(device: GpuModel) -> tuple[str, ...]:
    figures = ",".join(f"{name}={str(value).lower()}" for name, value in _machine(device)._asdict().items())
    options = {
        "tree_reduction_rewriter": "for_gpu=true",
        "fusion": figures,
        "hlo-memory-scheduler": f"small_bytes={_SMALL_BYTES}",
    }
    return tuple(f"{spec}{{{options[spec]}}}" if spec in options else spec for spec in GPU_PIPELINE)


def _machine(device: GpuModel) -> MachineModel:
    operations_per_load = device.core_count * _CORE_OPERATIONS * _ELEMENT_BYTES / device.memory_bandwidth
    return MachineModel(
        memory_cost=min(max(round(operations_per_load), CPU.memory_cost), _HIGHEST_MEMORY_COST),
        kernel_cost=device.core_count
        * device.threads_per_core,  # a launch takes at least one operation of every thread
        row_bytes=device.shared_bytes // _ROWS_IN_A_KERNEL,
        parallel_rows=device.core_count,
        serial_work=device.threads_per_block * _SERIAL_ITERATIONS,
        copies_tiles=True,
        fills_scatters=True,
        copies_operands=False,
        fuses_attention=False,
        factorises=False,
        streams_weights=False,
        generates_ffts=False,
        rounds_to_bf16=True,
    )
