"""What a platform compiles a module to, and the checks on the arguments of a run."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import numpy.typing as npt

from hlo_tools.errors import HloError, UnsupportedError
from hlo_tools.ir.module import Module, Partitioning
from hlo_tools.ir.shapes import UNBOUNDED, ArrayShape
from hlo_tools.ir.types import Array, type_of
from hlo_tools.runtime.distributed.devices import Device, Grid, run_together
from hlo_tools.runtime.feeds import Feeds

if TYPE_CHECKING:
    from hlo_tools._pickling import Recipe
    from hlo_tools.runtime.distributed.transport import Transport
    from hlo_tools.runtime.host_driven import HostDrivenExecutor


class Executable(abc.ABC):
    """A compiled module. `run`, `run_devices` and `temp_bytes` are public.

    A platform supplies `_execute`, and for several devices `_execute_on` or `_execute_devices`.
    """

    temp_bytes: int = 0  # on each device
    remarks: tuple[str, ...] = ()  # what a user should know about how the module was compiled
    partitioning: Partitioning | None = None  # if the platform has made a program for each device of a global one
    device_executor: HostDrivenExecutor | None = None  # if it can also run on buffers that stay on a device
    recipe: Recipe | None = None  # what a pickle holds

    def __init__(self, module: Module) -> None:
        self._name = module.name
        self._leaves = [(p.name, leaf) for p in module.entry.parameters for leaf in p.shape.arrays()]
        self._expected = Parameters(module.name, self._leaves)

    def run(self, args: Sequence[npt.ArrayLike], *, donate: bool = False, feeds: Feeds | None = None) -> list[Array]:
        """Run on the array leaves of the parameters, and give those of the result. Both go depth first.

        Arguments are written to only with `donate=True`, after which their contents are unspecified.
        `feeds` supplies the module's infeeds and collects its outfeeds.

        A sharded module takes and gives global arrays. Replicas, and the devices of a module that is already per
        device, all get the same arguments, and the results are those of the first.
        """
        arrays = self._expected.conform(args)
        return self._execute(_safe_to_overwrite(arrays) if donate else arrays, donate, feeds)

    def run_devices(
        self, args: Sequence[Sequence[npt.ArrayLike]], *, feeds: Sequence[Feeds] | None = None
    ) -> list[list[Array]]:
        """Run with one list of arguments for each device, and give a list of results for each.

        Device ids are replica-major. For a sharded module that is not yet per device, a list is for a whole replica.
        """
        queues = feeds_by_device(args, feeds)
        return [self.run(own, feeds=queue) for own, queue in zip(args, queues, strict=True)]

    def __copy__(self) -> Self:
        """Copies share their code, which never changes, and which any number of threads may run."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __deepcopy__(self, memo: object) -> Self:
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.recipe is None:
            raise HloError(f"this executable of {self._name} cannot be pickled, as hlo_tools.compile did not make it")
        return self.recipe.reduce(self)

    @abc.abstractmethod
    def _execute(self, args: list[Array], donate: bool, feeds: Feeds | None) -> list[Array]:
        """Run on checked arguments: aligned, C-contiguous and, if donated, writable and apart from one another."""

    def _execute_devices(
        self, grid: Grid, args: Mapping[int, list[Array]], feeds: Mapping[int, Feeds], transport: Transport | None
    ) -> list[list[Array]]:
        """Run the devices whose ids `args` has. `transport` reaches the rest of the grid."""
        return run_together(grid, list(args), lambda x: self._execute_on(x, args[x.id], feeds[x.id]), transport)

    def _execute_on(self, device: Device, args: list[Array], feeds: Feeds) -> list[Array]:
        """Run as one of several devices, on that device's thread."""
        raise UnsupportedError(f"{self._name} needs {device.grid.size} devices, but this platform has one")


def feeds_by_device(args: object, feeds: Sequence[Feeds] | None) -> Sequence[Feeds]:
    """Check that `run_devices` got a list for each device, and give the feeds of each."""
    if not isinstance(args, (list, tuple)) or not args:
        raise HloError(f"run_devices takes a list with a list of arrays for each device, but got {_described(args)}")
    if feeds is None:
        return [Feeds() for _ in args]
    if not isinstance(feeds, (list, tuple)) or len(feeds) != len(args):
        raise HloError(f"run_devices takes a list of {len(args)} Feeds, but got {_described(feeds)}")
    return feeds


class Parameters:
    """The arrays that a run takes, each with the name of its parameter."""

    def __init__(self, module_name: str, leaves: list[tuple[str, ArrayShape]]) -> None:
        self._name, self.leaves = module_name, leaves
        self._forms = [(leaf.dims, leaf.type.dtype) for _, leaf in leaves]

    def conform(self, args: Sequence[npt.ArrayLike], device: int | None = None) -> list[Array]:
        """As aligned, C-contiguous arrays."""
        if not isinstance(args, (list, tuple)) or len(args) != len(self._forms):
            raise HloError(
                f"{self._name} takes a list of {len(self._forms)} array(s){_on(device)}, but got {_described(args)}",
                hint="give one array for each array leaf of the parameters, depth first, with tokens left out",
            )
        arrays: list[Array] = list(args)
        for position, (dims, dtype) in enumerate(self._forms):
            arg = arrays[position]
            if type(arg) is np.ndarray and arg.shape == dims and arg.dtype == dtype:
                flags = arg.flags
                if flags.c_contiguous and flags.aligned:
                    continue
            arrays[position] = self._convert(position, arg, device)
        return arrays

    def _convert(self, position: int, arg: npt.ArrayLike, device: int | None) -> Array:
        """The slow path: any array-like of the right type and sizes, as a plain array."""
        name, leaf = self.leaves[position]
        wanted = f"argument {position} (%{name}){_on(device)} must be {leaf}"
        try:
            array = np.asarray(arg)
        except (TypeError, ValueError) as error:
            raise HloError(f"{wanted}, but is not an array: {error}") from None
        found = type_of(array.dtype)
        if found is not leaf.type or not _fits(array.shape, leaf):
            hint = None if found is leaf.type else f"arguments are never cast; give an array of {leaf.type.numpy_name}"
            sizes = ",".join(map(str, array.shape))
            raise HloError(f"{wanted}, but is {found or array.dtype}[{sizes}]", hint=hint)
        return np.require(array, leaf.type.dtype, ["C", "A"])


def _on(device: int | None) -> str:
    return "" if device is None else f" on device {device}"


def _described(given: object) -> str:
    return str(len(given)) if isinstance(given, (list, tuple)) else f"a value of type {type(given).__name__}"


def _fits(sizes: tuple[int, ...], shape: ArrayShape) -> bool:
    return len(sizes) == shape.rank and all(
        size == dim or dim == UNBOUNDED or (shape.is_dynamic(d) and size < dim)
        for d, (size, dim) in enumerate(zip(sizes, shape.dims, strict=True))
    )


def _safe_to_overwrite(arrays: list[Array]) -> list[Array]:
    """Copy each array that is read-only or overlaps another, as when one array is given twice."""
    arrays = [x if x.flags.writeable else x.copy() for x in arrays]
    owners = [x if x.base is None else x.base for x in arrays]
    if len({id(x) for x in owners if type(x) is np.ndarray and x.flags.owndata}) == len(arrays):
        return arrays  # the usual case, and far quicker to tell than addresses are
    end = 0
    for start, position in sorted((x.ctypes.data, position) for position, x in enumerate(arrays)):
        if start < end:
            arrays[position] = arrays[position].copy()
        else:
            end = start + arrays[position].nbytes
    return arrays
