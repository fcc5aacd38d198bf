"""Benchmarks, profiles and ablations, as tables and as JSON."""

from __future__ import annotations

import statistics
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from rich.console import RenderableType

from hlo_tools.debug.measuring.ablation import Ablation
from hlo_tools.debug.measuring.benchmark import Benchmark
from hlo_tools.debug.measuring.measurements import Measurements
from hlo_tools.debug.measuring.profile import KernelTime, Profile
from hlo_tools.report.tables import plain, size_text, table

_KERNELS_SHOWN = 30
_SHAPE_WIDTH = 40
_MEMORY_FLOOR = 10**6  # added to both sides of a ratio, since many modules need no temporaries at all


def measurement_tables(named: Sequence[tuple[str, Measurements]]) -> Iterator[RenderableType]:
    for name, measured in named:
        if measured.profile:
            yield from _profile_tables(name, measured.profile)
        if measured.ablation:
            yield from _ablation_tables(name, measured.ablation)
    if benchmarks := [(name, measured.benchmarks) for name, measured in named if measured.benchmarks]:
        yield _benchmark_table(benchmarks)


def measurements_json(measured: Measurements) -> dict[str, Any]:
    found: dict[str, Any] = {}
    if benchmarks := measured.benchmarks:
        found["benchmark"] = {key: x._asdict() for key, x in zip(("test", "reference"), benchmarks, strict=False)}
        if len(benchmarks) == 2:
            found["benchmark"]["ratios"] = _ratios(*benchmarks)
    if profile := measured.profile:
        found["profile"] = profile._asdict() | {"kernels": [_kernel_json(x) for x in profile.kernels]}
    if ablation := measured.ablation:
        omissions = [x._asdict() | {"slowdown": x.slowdown} for x in ablation.omissions]
        found["ablation"] = ablation._asdict() | {"omissions": omissions}
    return found


def _ratios(test: Benchmark, reference: Benchmark) -> dict[str, float]:
    return {
        "run": test.run_seconds / reference.run_seconds,
        "compile": test.compile_seconds / reference.compile_seconds,
        "memory": (test.temp_bytes + _MEMORY_FLOOR) / (reference.temp_bytes + _MEMORY_FLOOR),
    }


def _benchmark_table(named: list[tuple[str, list[Benchmark]]]) -> RenderableType:
    rows: list[Sequence[str]] = []
    all_ratios, label = [], ""
    for name, sides in named:
        for side, shown in zip(sides, (name, ""), strict=False):
            times = _time_text(side.run_seconds), f"{side.compile_seconds:.3f} s"
            rows.append((shown, side.platform, *times, size_text(side.temp_bytes)))
        if len(sides) == 2:
            label = " / ".join(side.platform for side in sides)
            all_ratios.append(list(_ratios(*sides).values()))
            rows.append(("", label, *map(_ratio_text, all_ratios[-1])))
    if len(all_ratios) > 1:
        means = map(statistics.geometric_mean, zip(*all_ratios, strict=True))
        rows.append((f"Geometric mean of {len(all_ratios)}", label, *map(_ratio_text, means)))
    headings = ("Module", "Platform", "Run", "Compile", "Memory")
    return table(headings, rows, numeric=headings[2:])


def _profile_tables(name: str, profile: Profile) -> Iterator[RenderableType]:
    total = sum(kernel.seconds for kernel in profile.kernels)
    summary = f"a run takes {_time_text(profile.run_seconds)}, and its kernels {_time_text(total)}"
    yield plain(f"{name}: {summary} (medians of {profile.runs} runs)", "bold")
    if not total:
        return
    rows = [_kernel_row(kernel, total) for kernel in profile.kernels[:_KERNELS_SHOWN]]
    if rest := profile.kernels[_KERNELS_SHOWN:]:
        seconds, calls = sum(x.seconds for x in rest), sum(x.calls for x in rest)
        rows.append([f"{len(rest)} more", "", f"{calls:,}", _time_text(seconds), f"{seconds / total:.1%}"])
    headings = ("Kernel", "Result", "Calls", "Time", "Share", "GFLOP/s", "GB/s", "Source")
    yield table(headings, rows, numeric=headings[2:-1])


def _kernel_row(x: KernelTime, total: float) -> list[str]:
    shape = x.shape if len(x.shape) <= _SHAPE_WIDTH else f"{x.shape[: _SHAPE_WIDTH - 3]}..."
    rates = [f"{rate / 1e9:.1f}" if rate else "" for rate in (x.rate(x.cost.flops), x.rate(x.cost.bytes))]
    source = f"{PurePath(x.source.file).name}:{x.source.line}" if x.source else ""
    return [f"%{x.name}", shape, f"{x.calls:,}", _time_text(x.seconds), f"{x.seconds / total:.1%}", *rates, source]


def _kernel_json(x: KernelTime) -> dict[str, Any]:
    return {key: getattr(x, key) for key in ("name", "opcode", "shape", "calls", "seconds")} | {
        "flops": x.cost.flops,
        "transcendentals": x.cost.transcendentals,
        "bytes": x.cost.bytes,
        "flops_per_second": x.rate(x.cost.flops),
        "bytes_per_second": x.rate(x.cost.bytes),
        "source": x.source and str(x.source),
    }


def _ablation_tables(name: str, ablation: Ablation) -> Iterator[RenderableType]:
    yield plain(f"{name}: each optional pass left out. With all, memory is {size_text(ablation.temp_bytes)}.", "bold")
    rows = [
        (x.name, *map(_time_text, (x.run_seconds, x.baseline_seconds)), f"{x.slowdown:.2f}", size_text(x.temp_bytes))
        for x in ablation.omissions
    ]
    headings = ("Without", "Run", "With all", "Slowdown", "Memory")
    if rows:
        yield table(headings, rows, numeric=headings[1:])
    if ablation.idle:
        yield plain(f"These change nothing here: {', '.join(ablation.idle)}")


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.2f} us"


def _ratio_text(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"
