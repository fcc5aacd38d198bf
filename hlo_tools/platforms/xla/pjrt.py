"""Compiling and running a module on a PJRT device. All the private names of jaxlib that we need are in this file."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # XLA reads it once, and would log each error that it also raises

import jax
import numpy as np
from jaxlib import _hlo, _jax, xla_client  # type: ignore[attr-defined, unused-ignore]

from hlo_tools.errors import CompilerFailure, HloError, UnsupportedError
from hlo_tools.formats.dump_nesting import REJECTED_AFTER
from hlo_tools.formats.text.shardings import read_sharding
from hlo_tools.ir.types import Array
from hlo_tools.platforms.xla.gpu_targets import GPU_BACKENDS, Backend, GpuTarget
from hlo_tools.platforms.xla.gpu_toolkit import DATA_DIR_FLAG
from hlo_tools.platforms.xla.memory import MemoryStats
from hlo_tools.runtime.distributed.devices import Grid
from hlo_tools.sharding.sharding import Sharding

_UNKNOWN_FLAG = re.compile(r"No such compile option: '(\w+)'")
_WRONG_TYPE = re.compile(r"While setting option (\w+)")
_LACKS_SOMETHING = ("UNIMPLEMENTED", "NOT_FOUND", "RESOURCE_EXHAUSTED", "UNAVAILABLE")
_LONGEST_MESSAGE = 1000  # XLA's may quote the whole module
# Autotuning needs a device. A custom call with no handler in this process becomes a no-op after the last pass.
_WITHOUT_DEVICE = {"xla_gpu_autotune_level": "0", "xla_gpu_mock_custom_calls": "true"}


class NoDevice(HloError):
    """JAX cannot start the backend."""


class PjrtExecutable:
    """An HloModuleProto or StableHLO text, compiled for the first devices of a backend. Tuples are flattened both ways.

    For a GpuTarget it cannot run, and the process must not have started JAX.
    """

    def __init__(
        self,
        program: bytes | str,
        backend: Backend,
        flags: Mapping[str, str],
        grid: Grid,
        shardy: bool,
        callbacks: Sequence[Callable[..., object]] = (),
    ) -> None:
        self._callbacks = list(callbacks)
        self._devices, self._grid, self._shardy = _devices(backend, grid.size), grid, shardy
        self.ignored_flags: list[str] = []
        self._only_compiles = isinstance(backend, GpuTarget)
        if isinstance(backend, GpuTarget):
            flags = {**flags, **_WITHOUT_DEVICE, DATA_DIR_FLAG: backend.toolkit}
        code = program.encode(errors="surrogateescape") if isinstance(program, str) else program
        if b"lapack_" in code:
            from jaxlib.cpu import _lapack

            _lapack.initialize()  # JAX does this while lowering; without it a LAPACK call crashes
        if isinstance(program, bytes):
            with _refusing("read"):
                code = _jax.mlir.hlo_to_stablehlo(program)
        with _refusing("compile"):
            self._loaded = self._compile(code, flags)

    def _compile(self, code: bytes, flags: Mapping[str, str]) -> Any:
        """XLA wants each flag's value in the flag's own type, and tells a wrong one only by refusing it, at once."""
        readings = {name: _readings(value) for name, value in flags.items()}
        client, devices = self._devices[0].client, _jax.DeviceList(self._devices)
        while True:
            options = self._options()
            options.env_option_overrides = [(name, values[0]) for name, values in readings.items()]
            try:
                if self._only_compiles:
                    return client.compile(_with_general_dots(_parsed(code)), devices, options)
                if self._callbacks:  # jaxlib takes them only beside a parsed module
                    return client.compile_and_load(_parsed(code), devices, options, self._callbacks)
                return client.compile_and_load(code, devices, options)
            except jax.errors.JaxRuntimeError as error:
                if (found := _UNKNOWN_FLAG.search(str(error))) and readings.pop(found[1], None):
                    self.ignored_flags.append(found[1])
                elif (found := _WRONG_TYPE.search(str(error))) and found[1] in readings:
                    del readings[found[1]][0]
                    if not readings[found[1]]:
                        hint = "an enum's value is spelled as in DebugOptions, and a map cannot be set"
                        raise HloError(f"XLA's option {found[1]} cannot be {flags[found[1]]!r}", hint=hint) from None
                else:
                    raise

    def _options(self) -> Any:
        options = _jax.CompileOptions()
        if self._grid.size > 1:
            build, ids = options.executable_build_options, np.array([device.id for device in self._devices])
            build.num_replicas, build.num_partitions = self._grid
            build.use_spmd_partitioning, build.use_shardy_partitioner = self._grid.partitions > 1, self._shardy
            build.device_assignment = _jax.DeviceAssignment.create(ids.reshape(self._grid))
        return options

    def shardings(self) -> tuple[list[Sharding], list[Sharding]]:
        """How XLA's partitioner has split each argument and each result."""
        arguments, results = (
            [read_sharding(str(xla_client.HloSharding.from_proto(x))) for x in protos or ()]
            for protos in (self._loaded.get_parameter_shardings(), self._loaded.get_output_shardings())
        )
        return arguments, results

    def memory(self) -> MemoryStats | None:
        try:
            stats = self._loaded.get_compiled_memory_stats()
        except jax.errors.JaxRuntimeError:  # a plugin need not count
            return None
        return MemoryStats(*(getattr(stats, f"{x}_size_in_bytes") for x in ("argument", "output", "alias", "temp")))

    def optimized_text(self) -> str:
        options = _hlo.HloPrintOptions()
        options.print_large_constants = True
        return str(self._loaded.hlo_modules()[0].to_string(options))

    def run(self, args: Sequence[Sequence[Array]]) -> list[list[Array]]:
        """From the arguments of each device to its results.

        Both ways the arrays are copied, since on a CPU a device's buffer may be NumPy's, and XLA may write to it.
        """
        with _refusing("run"), jax.enable_x64(True):
            results = self.launch(self.put(args))
            return [[np.array(parts[k], order="C") for parts in results] for k in range(len(args))]

    def timer(self, args: Sequence[Sequence[Array]]) -> Callable[[], float]:
        """A function that gives the seconds of one run, with the arguments on the device and the results left there."""
        with _refusing("run"):
            buffers = self.put(args)

        def timed_run() -> float:
            with _refusing("run"):
                start = time.perf_counter()
                for parts in self.launch(buffers):
                    for part in parts:
                        part.block_until_ready()
                return time.perf_counter() - start

        return timed_run

    def put(self, args: Sequence[Sequence[Array]]) -> list[Any]:
        """An executable looks only at each device's buffer, so the shards may pose as copies of one array."""
        with jax.enable_x64(True):
            pairs = zip(args, self._devices, strict=True)
            buffers = [[jax.device_put(np.array(x), to) for x in own] for own, to in pairs]
            if len(buffers) == 1:
                return buffers[0]
            mesh = jax.sharding.Mesh(np.array(self._devices), "devices")
            copied = jax.NamedSharding(mesh, jax.P())  # type: ignore[no-untyped-call, unused-ignore]
            joined = jax.make_array_from_single_device_arrays
            return [joined(parts[0].shape, copied, list(parts)) for parts in zip(*buffers, strict=True)]

    def launch(self, buffers: list[Any]) -> list[list[Any]]:
        """For each result, its part on each device. It does not wait for them."""
        return list(self._loaded.execute_sharded(buffers).disassemble_into_single_device_arrays())


@cache
def _devices(backend: Backend, count: int) -> tuple[Any, ...]:
    if isinstance(backend, GpuTarget):
        return _described_devices(backend, count)
    # JAX's own client has a number of devices that is fixed at its start. Under JAX_PLATFORMS=hlo it is not XLA's.
    if backend == "cpu" and (count > 1 or "hlo" in str(jax.config.values["jax_platforms"]).split(",")):
        client: Any = xla_client.make_cpu_client(num_devices=count)
        return tuple(client.local_devices())
    try:
        with _plugin_failures() as failures:
            devices = jax.local_devices(backend=backend)
    except RuntimeError as error:
        reason, hint = str(error), "xla:NAME runs on a backend of the installed JAX, such as cpu, gpu or tpu"
        if backend in GPU_BACKENDS:
            reason = "; ".join(failures) or reason
            hint = "with no GPU, hlo-opt, hlo-dump and hlo-bisect can compile for one: give --arch, such as --arch=9.0"
        raise NoDevice(f"JAX has no {backend!r} device: {reason}", hint=hint) from None
    if len(devices) < count:
        raise HloError(f"the module is for {count} devices, but JAX has {len(devices)} of {backend!r}")
    return tuple(devices[:count])


def _described_devices(target: GpuTarget, count: int) -> tuple[Any, ...]:
    from jax.experimental import topologies

    config: Any = jax.config
    config.update("jax_platforms", "cpu")  # or the plugin would look for a driver, and give up
    logging.getLogger("jax_plugins").setLevel(logging.ERROR)  # it misses its handlers, which only a run needs
    describe: Any = topologies.get_topology_desc
    try:
        with _plugin_failures() as failures:
            return tuple(describe("", "cuda", target_config=target.config, topology=f"1x1x{count}").devices)
    except (RuntimeError, ValueError) as error:
        if failures or "target_config" not in str(error):
            hint = f"try the one that goes with this jax: pip install jax-cuda13-pjrt=={jax.__version__}"
            raise HloError(f"JAX's CUDA plugin does not work: {'; '.join(failures) or error}", hint=hint) from None
        hint = "a field that this version of XLA lacks is an error"
        raise HloError(f"{target.origin}: XLA cannot read it as a GpuTargetConfigProto", hint=hint) from None


@contextlib.contextmanager
def _plugin_failures() -> Iterator[list[str]]:
    """JAX logs a traceback for each plugin that cannot start, as CUDA's with no GPU. This takes their messages."""
    failures: list[str] = []

    def passes(record: logging.LogRecord) -> bool:
        if record.exc_info:
            failures.append(str(record.exc_info[1]).partition("\n")[0])
        return not record.exc_info and "falling back to cpu" not in record.getMessage().lower()

    logger = logging.getLogger("jax._src.xla_bridge")
    logger.addFilter(passes)
    try:
        yield failures
    finally:
        logger.removeFilter(passes)


def _parsed(code: bytes) -> Any:
    from jax.extend.mlir import ir
    from jax.interpreters.mlir import make_ir_context

    with make_ir_context():
        return ir.Module.parse(code)


def _with_general_dots(module: Any) -> Any:
    """jaxlib imports a plain matrix product as `stablehlo.dot`, which a plugin refuses if it has an algorithm."""
    from jax.extend.mlir import ir

    dots = []

    def collect(op: Any) -> Any:
        if op.name == "stablehlo.dot" and "algorithm" in op.attributes:
            dots.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(collect)
    for dot in dots:
        with module.context, dot.location, ir.InsertionPoint(dot):
            last = ir.ShapedType(dot.operands[0].type).rank - 1
            numbers = f"#stablehlo.dot<lhs_contracting_dimensions = [{last}], rhs_contracting_dimensions = [0]>"
            attributes = {name: dot.attributes[name] for name in dot.attributes}
            attributes["dot_dimension_numbers"] = ir.Attribute.parse(numbers)
            general = ir.Operation.create("stablehlo.dot_general", [dot.result.type], list(dot.operands), attributes)
        dot.result.replace_all_uses_with(general.result)
        dot.erase()
    return module


def _readings(text: str) -> list[bool | int | float | str]:
    """Each value that the text of a flag may stand for, the likeliest first."""
    readings: list[bool | int | float | str] = []
    if text.lower() in ("true", "false", "1", "0"):
        readings.append(text.lower() in ("true", "1"))
    for number in (int, float):
        with contextlib.suppress(ValueError):
            readings.append(number(text))
    return [*readings, text]


@contextlib.contextmanager
def _refusing(verb: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, ValueError) as error:
        text = str(error).strip()
        rejection = REJECTED_AFTER.search(text)
        ending = f"\n{rejection[0]}" if rejection and rejection.end() > _LONGEST_MESSAGE else ""
        message = f"XLA cannot {verb} the module: {text[:_LONGEST_MESSAGE]}{ending}"
        if verb != "compile" or text.startswith(_LACKS_SOMETHING):
            raise UnsupportedError(message) from None
        is_internal = rejection[1] != "pipeline-start" if rejection else "RET_CHECK" in text
        raise CompilerFailure(message, is_internal) from None
