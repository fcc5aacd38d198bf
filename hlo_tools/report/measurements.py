"""Benchmarks, profiles and ablations, as tables and as JSON."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import Any

from rich.console import RenderableType

from hlo_tools.debug.measuring.ablation import Ablation
from hlo_tools.debug.measuring.benchmark import Benchmark
from hlo_tools.debug.measuring.measurements import Measurements
from hlo_tools.debug.measuring.profile import KernelTime, Profile
from hlo_tools.debug.measuring.traffic import KernelTraffic
from hlo_tools.ir.sources import SourceLine
from hlo_tools.report.tables import plain, size_text, table

_KERNELS_SHOWN = 30
_SHAPE_WIDTH = 40
_MEMORY_FLOOR = 10**6  # added to both sides of a ratio, since many modules need no temporaries at all


def measurement_tables(named: Sequence[tuple[str, Measurements]]) -> Iterator[RenderableType]:
    for name, measured in named:
        if measured.profile:
            yield from _profile_tables(name, measured.profile)
        if measured.traffic is not None:
            yield from _traffic_tables(name, measured.traffic)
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
    if measured.traffic is not None:
        found["profile"] = {"kernels": [_traffic_json(x) for x in measured.traffic]}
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
    shape, source = _shape_text(x.shape), _source_text(x.source)
    rates = [f"{rate / 1e9:.1f}" if rate else "" for rate in (x.rate(x.cost.flops), x.rate(x.cost.bytes))]
    name = f"%{x.name} and {len(x.merged_with)} more" if x.merged_with else f"%{x.name}"
    return [name, shape, f"{x.calls:,}", _time_text(x.seconds), f"{x.seconds / total:.1%}", *rates, source]


def _kernel_json(x: KernelTime) -> dict[str, Any]:
    return {key: getattr(x, key) for key in ("name", "opcode", "shape", "calls", "seconds")} | {
        "flops": x.cost.flops,
        "transcendentals": x.cost.transcendentals,
        "bytes": x.cost.bytes,
        "flops_per_second": x.rate(x.cost.flops),
        "bytes_per_second": x.rate(x.cost.bytes),
        "source": x.source and str(x.source),
        **({"merged_with": x.merged_with} if x.merged_with else {}),
    }


def _traffic_tables(name: str, kernels: list[KernelTraffic]) -> Iterator[RenderableType]:
    fetched, used = sum(x.traffic.bytes_fetched for x in kernels), sum(x.traffic.bytes_used for x in kernels)
    summary = f"{size_text(fetched)} in sectors, and use {used / fetched:.1%} of it" if fetched else "no memory"
    yield plain(f"{name}: the kernels of a run access {summary}", "bold")
    rows = [_traffic_row(x) for x in kernels[:_KERNELS_SHOWN]]
    if rest := kernels[_KERNELS_SHOWN:]:
        rows.append([f"{len(rest)} more", "", "", f"{sum(x.traffic.launches for x in rest):,}"])
    counts = ("Launches", "Requests", "Load sectors", "Used", "Store sectors", "Used", "Wavefronts", "Bank conflicts")
    if rows:
        yield table(("Fusion", "Kernel", "Result", *counts, "Source"), rows, numeric=counts)


def _traffic_row(x: KernelTraffic) -> list[str]:
    traffic, others = x.traffic, f" and {len(x.fusions) - 1} more" if x.fusions[1:] else ""
    in_global, in_shared = (traffic.global_loads, traffic.global_stores), (traffic.shared_loads, traffic.shared_stores)
    row = [f"%{x.fusions[0]}{others}", x.kernel, _shape_text(x.shape), f"{traffic.launches:,}"]
    row.append(f"{sum(part.requests for part in in_global):,}")
    for part in in_global:
        row += [f"{part.sectors:,}", f"{part.bytes_used / part.bytes_fetched:.1%}" if part.sectors else ""]
    row += [f"{sum(part.wavefronts for part in in_shared):,}", f"{sum(part.bank_conflicts for part in in_shared):,}"]
    return [*row, _source_text(x.source)]


def _traffic_json(x: KernelTraffic) -> dict[str, Any]:
    names = {"name": x.kernel, "fusions": x.fusions, "shape": x.shape, "source": x.source and str(x.source)}
    return names | dataclasses.asdict(x.traffic)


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


def _shape_text(shape: str) -> str:
    return shape if len(shape) <= _SHAPE_WIDTH else f"{shape[: _SHAPE_WIDTH - 3]}..."


def _source_text(source: SourceLine | None) -> str:
    return f"{PurePath(source.file).name}:{source.line}" if source else ""


def _time_text(seconds: float) -> str:
    return f"{seconds * 1e3:.3f} ms" if seconds >= 1e-4 else f"{seconds * 1e6:.2f} us"


def _ratio_text(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio >= 0.1 else f"{ratio:.2g}"
