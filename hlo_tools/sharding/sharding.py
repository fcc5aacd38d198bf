"""How a value is split over devices, as written. `Sharding.tilings` says what that means."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache

from hlo_tools.ir.attribute_text import counted
from hlo_tools.ir.shapes import TOKEN, ArrayShape, BufferShape, Shape, TupleShape
from hlo_tools.ir.strings import inner_groups
from hlo_tools.ir.tiling_text import check_devices, extent, read_tiling, sharding_error, tiling_text
from hlo_tools.sharding.forms import named_sharding, shard_group
from hlo_tools.sharding.tiling import Tiling


@dataclass(frozen=True)
class Sharding:
    """A sharding as HLO text spells it, braces included."""

    text: str

    def __str__(self) -> str:
        return self.text

    @staticmethod
    def of(tiling: Tiling | None) -> Sharding:
        """Of one array, spelled as XLA would."""
        return Sharding("{unknown}" if tiling is None else tiling_text(tiling))

    @staticmethod
    def of_leaves(tilings: Sequence[Tiling | None], shape: Shape) -> Sharding:
        """From one tiling for each of `shape.leaves()`."""
        if not isinstance(shape, TupleShape):
            return Sharding.of(tilings[0])
        return Sharding.tuple_of([Sharding.of(tiling) for tiling in tilings] or [REPLICATED])

    @staticmethod
    def tuple_of(parts: Iterable[Sharding]) -> Sharding:
        return Sharding(f"{{{counted(part.text for part in parts)}}}")

    @property
    def is_tuple(self) -> bool:
        return self.text.startswith(("{{", "{}"))

    def parts(self) -> tuple[Sharding, ...]:
        """The shardings that a tuple's sharding lists, or this one alone."""
        return _parts(self.text) if self.is_tuple else (self,)

    def tiling(self, shape: Shape, devices: int) -> Tiling | None:
        """For a value that is no tuple. None for `{unknown}`. A token counts as a scalar."""
        if shape is TOKEN:  # that of an outfeed, for one, describes the operands instead
            tiling = read_tiling(text := self.parts()[-1].text, extent(text)[0] or 0, devices)
            return tiling and (
                Tiling.maximal(0, devices, tiling.device) if tiling.device is not None else tiling.unsplit(0)
            )
        array = shape.array if isinstance(shape, BufferShape) else shape
        return read_tiling(self.text, array.rank if isinstance(array, ArrayShape) else 0, devices)

    def tilings(self, shape: Shape, devices: int) -> tuple[Tiling | None, ...]:
        """One for each of `shape.leaves()`."""
        if not isinstance(shape, TupleShape):
            return (self.tiling(shape, devices),)
        return tuple(part.tiling(leaf, devices) for part, leaf in self._by_leaf(shape))

    @property
    def group(self) -> tuple[str, int] | None:
        """From `shard_as 3` or `shard_like 3`: "as" or "like", and the number of the group."""
        return None if self.is_tuple else shard_group(self.text)

    @property
    def open_dimensions(self) -> list[int]:
        """Those that the named form marks with `?`, which propagation may split further."""
        return named.open_dimensions if "?" in self.text and (named := named_sharding(self.text)) else []

    def check(self, shape: Shape, partitions: int) -> None:
        """Raise ShapeError unless it suits `shape`. One partition, the default, leaves the count of devices open."""
        if shape is not TOKEN:
            for part, leaf in self._by_leaf(shape):
                if leaf is not TOKEN:
                    _check_leaf(part.text, leaf.array if isinstance(leaf, BufferShape) else leaf, partitions)

    def _by_leaf(self, shape: Shape) -> list[tuple[Sharding, Shape]]:
        leaves = [leaf for _, leaf in shape.leaves()]
        if not self.is_tuple:
            return [(self, leaf) for leaf in leaves]
        if not isinstance(shape, TupleShape):
            raise sharding_error(self.text, f"is that of a tuple, but the result is {shape}")
        if len(parts := self.parts()) != len(leaves) and (leaves or len(parts) > 1):  # an empty tuple may have one
            raise sharding_error(self.text, f"has {len(parts)} parts, but {shape} needs {len(leaves)}")
        return list(zip(parts, leaves, strict=False))


REPLICATED = Sharding("{replicated}")


@lru_cache(256)
def _parts(text: str) -> tuple[Sharding, ...]:
    return tuple(map(Sharding, inner_groups(text)))


def _check_leaf(text: str, shape: Shape, partitions: int) -> None:
    check_devices(text, partitions)
    rank, devices = extent(text)
    if rank is None:
        return
    if not isinstance(shape, ArrayShape) or rank != shape.rank:
        raise sharding_error(text, f"splits an array of rank {rank}, but the value is {shape}")
    if partitions not in (1, devices):
        raise sharding_error(text, f"has {devices} devices, but num_partitions={partitions}")
