"""The sharding that an instruction holds."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, ClassVar, NamedTuple, NoReturn

from hlo_tools.errors import ShapeError
from hlo_tools.sharding.forms import Maximal, NamedSharding, ShardingForm, TileAssignment, Uniform
from hlo_tools.sharding.splits import Split
from hlo_tools.sharding.tiling import Tiling

REDUCTION_OP_TYPE = "sdy::reduction_op"  # of the metadata in which a form without a mesh names its pending reduction


class ShardGroup(NamedTuple):
    """`shard_as 3` or `shard_like 3`: propagation gives the values of one group the same sharding."""

    kind: str  # "as" or "like"
    id: int


class Sharding:
    """How one array, or each leaf of a tuple, is divided among devices. Immutable and interned.

    Two shardings are the same object if they print alike. To ask whether they mean the same, compare their tilings.
    """

    __slots__ = ("elements", "form", "group", "metadata", "text")
    _interned: ClassVar[dict[str, Sharding]] = {}

    form: ShardingForm | None  # None for a tuple
    elements: tuple[Sharding, ...]  # of a tuple: one for each leaf, however the tuple is nested
    group: ShardGroup | None
    metadata: tuple[str, ...]  # each as written between its braces, like an instruction's
    text: str  # as it prints, braces included

    def __new__(
        cls, form: ShardingForm, group: ShardGroup | None = None, metadata: tuple[str, ...] = (), spelling: str = ""
    ) -> Sharding:
        """The text reader passes the `spelling` that it read, where that must print unchanged."""
        if not isinstance(form, ShardingForm):
            raise TypeError(f"a sharding is made from one of its forms, not from {form!r}")
        return cls._intern(spelling or _spelled(form, group, metadata), form, (), group, metadata)

    @classmethod
    def tuple_of(cls, elements: Iterable[Sharding]) -> Sharding:
        elements = tuple(elements)
        texts = (f"/*index={i}*/{x.text}" if i and not i % 5 else x.text for i, x in enumerate(elements))
        return cls._intern(f"{{{', '.join(texts)}}}", None, elements, None, ())

    @classmethod
    def _intern(cls, text: str, *fields: Any) -> Sharding:
        if found := cls._interned.get(text):
            return found
        self = object.__new__(cls)
        for name, value in zip(("text", "form", "elements", "group", "metadata"), (text, *fields), strict=True):
            object.__setattr__(self, name, value)
        return cls._interned.setdefault(text, self)

    @staticmethod
    @lru_cache(1 << 14)
    def of(tiling: Tiling | None) -> Sharding:
        """The sharding that GSPMD would write for a tiling. None gives `{unknown}`."""
        if tiling is None:
            return UNKNOWN
        if tiling.device is not None:
            return Sharding(Maximal(tiling.device))
        return REPLICATED if tiling.devices == 1 else Sharding(TileAssignment.of(tiling).canonical())

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("a sharding is immutable")

    def __reduce__(self) -> tuple[Any, ...]:
        if self.form is None:
            return Sharding.tuple_of, (self.elements,)
        return Sharding, (self.form, self.group, self.metadata, self.text)

    def __str__(self) -> str:
        return self.text

    def __repr__(self) -> str:
        return f"Sharding(text={self.text!r})"

    @property
    def is_tuple(self) -> bool:
        return self.form is None

    def parts(self) -> tuple[Sharding, ...]:
        """The elements of a tuple's sharding, or this one alone."""
        return self.elements if self.form is None else (self,)

    @property
    def rank(self) -> int | None:
        """That of the arrays which it fits. None if it fits any."""
        if isinstance(form := self.form, TileAssignment):
            return form.rank
        return len(form.dimensions) if isinstance(form, NamedSharding) and form.dimensions and form.mesh.axes else None

    @property
    def device_count(self) -> int | None:
        """None if it fits any number of devices."""
        if isinstance(form := self.form, TileAssignment):
            return math.prod(form.sizes)
        return form.mesh.devices if isinstance(form, NamedSharding) and self.rank else None

    @property
    def open_dimensions(self) -> tuple[int, ...]:
        """Those that propagation may split further."""
        return self.form.open_dimensions if isinstance(self.form, NamedSharding) else ()

    @property
    def has_mesh(self) -> bool:
        """Whether it, or an element of it, is written over a mesh. GSPMD reads no such sharding."""
        return any(map(_has_mesh, (part.form for part in self.parts())))

    def is_partly(self, kind: str) -> bool:
        """Whether it, or an element of it, is "manual" or "unreduced" across some of the devices, or across all."""
        return any(kind in _kinds(part.form) for part in self.parts())

    @property
    def reduction(self) -> str:
        """What is left to do across unreduced devices: "sum", "max" or "min"."""
        if isinstance(self.form, NamedSharding):
            return self.form.reduction or "sum"
        if isinstance(self.form, Uniform) and self.form.reduction:
            return self.form.reduction
        found = re.search(rf'op_type="{REDUCTION_OP_TYPE}" op_name="(\w+)"', "\n".join(self.metadata))
        return found[1].lower() if found else "sum"

    def tiling_for(self, rank: int, devices: int) -> Tiling | None:
        """What it means for an array of this rank on so many devices. None for `{unknown}`."""
        return _tiling(self, rank, devices)

    def check_devices(self, partitions: int) -> None:
        """Raise ShapeError if it lists a device twice, or one that does not exist. One partition sets no limit."""
        _check_devices(self, partitions)

    def anonymized(self) -> Sharding:
        """Without source metadata, and with its mesh axes named `axis_0`, `axis_1` and so on."""
        return _anonymized(self)

    def error(self, problem: str) -> ShapeError:
        return ShapeError(f"the sharding {self} {problem}", attribute="sharding")


def _has_mesh(form: ShardingForm | None) -> bool:
    return isinstance(form, NamedSharding) or (isinstance(form, Maximal) and bool(form.mesh_keyword))


def _kinds(form: ShardingForm | None) -> Iterable[str]:
    if isinstance(form, NamedSharding):
        return form.axis_sets
    if isinstance(form, TileAssignment):
        return form.last_tile_dims
    return (form.kind,) if isinstance(form, Uniform) else ()


def _spelled(form: ShardingForm, group: ShardGroup | None, metadata: tuple[str, ...]) -> str:
    """As XLA prints it. The forms that came with meshes separate their metadata by a comma, and always list it."""
    text = f"{form} shard_{group.kind} {group.id}" if group else str(form)
    notes = ", ".join(f"{{{note}}}" for note in metadata)
    if metadata and (_has_mesh(form) or (isinstance(form, Uniform) and form.reduction)):
        text += f", metadata={{{notes}}}"
    elif metadata:
        text += f" metadata={notes}" if len(metadata) == 1 else f" metadata={{{notes}}}"
    return f"{{{text}}}"


REPLICATED = Sharding(Uniform("replicated"))
MANUAL = Sharding(Uniform("manual"))
UNKNOWN = Sharding(Uniform("unknown"))


@lru_cache(1 << 14)
def _tiling(sharding: Sharding, rank: int, devices: int) -> Tiling | None:
    form, whole = sharding.form, Split.whole(devices)
    if sharding.is_partly("unreduced") and sharding.reduction != "sum":
        raise sharding.error(f"leaves a {sharding.reduction} unreduced, but only sums are supported")
    match form:
        case Maximal(device):
            return Tiling.maximal(rank, devices, device)
        case Uniform("unknown"):
            return None
        case Uniform(kind):
            manual, unreduced = (Split.each(devices) if kind == x else whole for x in ("manual", "unreduced"))
            return Tiling((whole,) * rank, manual, unreduced)
        case TileAssignment():
            return _fitted(sharding, form.tiling(), rank, devices)
        case NamedSharding() if form.dimensions or form.axis_sets:
            return _fitted(sharding, form.with_rank(rank).tiling(), rank, devices)
        case NamedSharding():
            return Tiling.replicated(rank, devices)
    raise sharding.error("is that of a tuple, but the value is an array")


def _fitted(sharding: Sharding, tiling: Tiling, rank: int, devices: int) -> Tiling:
    """A tiling on one device fits any number of devices, and one that splits no dimension fits any rank."""
    if tiling.devices == 1:
        return Tiling.replicated(rank, devices)
    if tiling.devices != devices:
        raise sharding.error(f"has {tiling.devices} devices, but num_partitions={devices}")
    if tiling.rank != rank and not tiling.tiles.is_whole:
        raise sharding.error(f"splits an array of rank {tiling.rank}, but the value has rank {rank}")
    return tiling if tiling.rank == rank else tiling.with_splits((Split.whole(devices),) * rank)


@lru_cache(1 << 14)
def _check_devices(sharding: Sharding, partitions: int) -> None:
    form = sharding.form
    ids = form.devices if isinstance(form, TileAssignment) and isinstance(form.devices, tuple) else ()
    if min(ids, default=0) < 0:  # only a whole array may be on a reserved device, such as the host
        raise sharding.error(f"names device {min(ids)}, which is negative")
    for id, count in Counter([form.device] if isinstance(form, Maximal) else ids).items():
        if count > 1:
            raise sharding.error(f"names device {id} more than once")
        if partitions > 1 and id >= partitions:
            raise sharding.error(f"names device {id}, but num_partitions={partitions}")


@lru_cache(1 << 14)
def _anonymized(sharding: Sharding) -> Sharding:
    names: dict[str, str] = {}  # shared by the elements of a tuple

    def leaf(part: Sharding) -> Sharding:
        form = part.form
        assert form is not None
        if isinstance(form, NamedSharding):
            for name in form.mesh.sizes:
                names.setdefault(name, f"axis_{len(names)}")
            form = form.renamed(names)
        return Sharding(form, part.group, _reduction_note(part))

    return Sharding.tuple_of(map(leaf, sharding.elements)) if sharding.is_tuple else leaf(sharding)


def _reduction_note(sharding: Sharding) -> tuple[str, ...]:
    """The only metadata that affects the value: that which names a pending reduction other than a sum."""
    note = f'op_type="{REDUCTION_OP_TYPE}" op_name="{sharding.reduction.upper()}"'
    return (note,) if sharding.reduction != "sum" and any(note in x for x in sharding.metadata) else ()
