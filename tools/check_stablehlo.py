"""Holds `--output_format=stablehlo` against jaxlib, on a corpus in which NAME.npz holds the results of NAME.hlo.

jaxlib must parse and verify each module's StableHLO, and our own reader must read it back. Where a module for one
device has a case, XLA:CPU must give its results. One for several devices must give them on our interpreter, once read
back. Modules that are invalid, or refused by an HloError, are counted.
"""

from __future__ import annotations

import argparse
import os
import sys
from collections import Counter
from pathlib import Path
from types import ModuleType

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("JAX_PLATFORMS", "cpu")

import jax
import numpy as np
from jax.interpreters import mlir
from jaxlib import _jax
from jaxlib.cpu import _lapack

import hlo_tools
from hlo_tools.errors import UnsupportedError
from hlo_tools.options import Options
from hlo_tools.passes.stablehlo.export import stablehlo_text


def parse_with_jaxlib(text: str) -> None:
    """Raises unless MLIR's parser and StableHLO's verifier accept it."""
    with mlir.make_ir_context():
        mlir.ir.Module.parse(text)


def run_with_jaxlib(text: str, arguments: list[np.ndarray]) -> list[np.ndarray]:
    if "lapack_" in text:
        _lapack.initialize()  # JAX does this while lowering; without it a LAPACK call crashes
    device = jax.devices("cpu")[0]
    with jax.enable_x64(True):
        loaded = device.client.compile_and_load(text, _jax.DeviceList((device,)), _jax.CompileOptions())
        return [np.asarray(x) for x in loaded.execute([jax.device_put(np.array(x), device) for x in arguments])]


def outcome(path: Path, cases: ModuleType, run: bool) -> str:
    """What became of a module. It raises if the writer is at fault."""
    try:
        hlo_tools.verify(module := hlo_tools.load(path))
    except hlo_tools.HloError:
        return "are invalid"
    saved = path.with_name(path.stem.removesuffix(".opt") + ".npz")
    try:
        text = stablehlo_text(module, Options(), lambda remark: None)
    except UnsupportedError as error:
        if run and saved.exists():
            raise
        print(f"{path.name} is refused: {error.message}", flush=True)
        return "are refused"
    parse_with_jaxlib(text)
    hlo_tools.verify(read_back := hlo_tools.parse(text))
    if not run or not saved.exists():
        return "parse"
    case = cases.load(saved)
    is_for_several = case.devices or module.num_partitions > 1
    results = _interpreted(read_back, case.args, case.devices) if is_for_several else run_with_jaxlib(text, case.args)
    if reason := cases.mismatch(results, case):
        raise AssertionError(reason)
    return "give their results when read back" if is_for_several else "give their results in jaxlib"


def _interpreted(module: hlo_tools.Module, arguments: list[np.ndarray], devices: int) -> list[np.ndarray]:
    """With `devices`, the module is that of each, and every array has a leading device axis."""
    if not devices:
        return hlo_tools.compile(module, platform="interpreter").run(arguments)
    executable = hlo_tools.compile(module, platform="interpreter", partitioned=True)
    results = executable.run_devices([[x[device, ...] for x in arguments] for device in range(devices)])
    return [np.stack(parts) for parts in zip(*results, strict=True)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--tools", type=Path, required=True, help="the folder of cases.py, which reads the cases")
    parser.add_argument("--every", type=int, default=1, help="take every Nth module only")
    parser.add_argument("--parse-only", action="store_true", help="run nothing")
    options = parser.parse_args()
    sys.path.append(str(options.tools))
    import cases

    counts = Counter(fail=0)
    paths = [path for folder in options.folders for path in sorted([*folder.glob("*.hlo"), *folder.glob("*.hlo.xz")])]
    for path in paths[:: options.every]:
        try:
            counts[outcome(path, cases, not options.parse_only)] += 1
        except Exception as error:
            print(f"{path.name} FAILS: {type(error).__name__}: {str(error)[:500]}", flush=True)
            counts["fail"] += 1
    print(", ".join(f"{count} {what}" for what, count in counts.most_common()))
    return int(counts["fail"] > 0)


if __name__ == "__main__":
    sys.exit(main())
