"""Compiling a request, and what a client may ask about the executable's signature and devices."""

from __future__ import annotations

import hashlib
import itertools
import warnings
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

from hlo_tools._tuning import tuned_for_compiling
from hlo_tools.errors import HloError
from hlo_tools.ir.module import Module
from hlo_tools.ir.shapes import ArrayShape, Shape, TupleShape
from hlo_tools.ir.sharded_shapes import leaf_tilings, shard_shape
from hlo_tools.options import Options
from hlo_tools.passes.driver import Observer
from hlo_tools.passes.registry import Pass
from hlo_tools.pjrt import records
from hlo_tools.pjrt.client import MEMORY_KINDS, Client, Device, client_at
from hlo_tools.pjrt.entries import cancel, entry, getter
from hlo_tools.pjrt.forms import Form, form_of_leaf
from hlo_tools.pjrt.lifecycle import compilations
from hlo_tools.pjrt.native import native, new_reference, object_at
from hlo_tools.pjrt.plans import cpu_executor, device_plan, native_plan
from hlo_tools.pjrt.programs import Request
from hlo_tools.pjrt.records import Address, Int, Keeper, Record, Span, Word, read_bytes
from hlo_tools.pjrt.wire import field
from hlo_tools.platforms.distributed import Distributed
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform
from hlo_tools.sharding.sharding import Sharding

Program = records.arguments("Program", code=Span, format=Span)


class _KeepReductions(Observer):
    """Readers look for an `all-reduce`, not for the exchange and the additions that the runtime makes of it."""

    def before_pass(self, pass_: Pass, module: Module) -> bool:
        return pass_.name != "all-reduce-expander"


class LoadedExecutable:
    """Its parameters and results are the leaves of the module's, tokens among them, as one device has them."""

    def __init__(self, client: Client, request: Request, module: Module, compiled: Executable) -> None:
        self.client, self.request, self.compiled, self.name = client, request, compiled, module.name
        self.keeper = Keeper()
        self.replicas, self.partitions = request.options.replicas, request.options.partitions
        self.device_ids = request.options.device_ids or client.default_assignment(self.replicas * self.partitions)
        if len(self.device_ids) != self.replicas * self.partitions:
            counts = f"{self.replicas} replica(s) of {self.partitions} partition(s)"
            raise HloError(f"{module.name} has {counts}, but is assigned {len(self.device_ids)} device(s)")
        devices = map(client.device, self.device_ids)
        # Those of this process, by their place in the grid.
        self.devices: dict[int, Device] = {n: x for n, x in enumerate(devices) if x.is_addressable}
        # Set if the module was partitioned.
        self.partitioning = (compiled.inner if isinstance(compiled, Distributed) else compiled).partitioning
        self.parameters, self.results = self._signature(module)
        self.donated = _donated(module, self.parameters, self.results)
        kinds, count = _memory_kinds(module), len(self.parameters)
        self.parameter_kinds, self.result_kinds = kinds[:count], kinds[count:]
        self.cpu_executor = cpu_executor(compiled)
        self.plan = 0  # its address, once published

    @property
    def options(self) -> Options:
        return self.client.settings.options(self.request.options.overrides)

    @cached_property
    def optimized(self) -> Module:
        """What each device runs. Few clients ask, so the passes run again for those that do."""
        platform = self.client.settings.platform
        options = platform.for_running(self.options.without_dumps())
        with compilations.under_way(), tuned_for_compiling():
            return platform.optimize(self.request.module(with_locations=True), options, [_KeepReductions()])

    def _signature(self, module: Module) -> tuple[list[Form], list[Form]]:
        parameters, result = module.entry_layout or module.entry.signature
        shardings: Sequence[Sharding | None] = [None] * (len(parameters) + 1)
        if self.partitioning:
            shardings = [*self.partitioning.parameters, self.partitioning.result]
        *taken, given = (self._forms(*pair) for pair in zip((*parameters, result), shardings, strict=True))
        return [form for forms in taken for form in forms], given

    def _forms(self, shape: Shape, sharding: Sharding | None) -> list[Form]:
        leaves = [leaf for _, leaf in shape.leaves()]
        tilings = leaf_tilings(sharding, shape, self.partitions) if sharding and leaves else [None] * len(leaves)
        pairs = zip(leaves, tilings, strict=True)
        return [form_of_leaf(shard_shape(t, x) if t and isinstance(x, ArrayShape) else x) for x, t in pairs]

    def publish(self) -> int:
        """Make the record that the client gets. This object lives until the client has destroyed that."""
        keeper, is_portable = self.keeper, self.request.options.is_portable
        record = records.Executable(handles=1, name=keeper.text(self.name), outputs=len(self.results))
        record.replicas, record.partitions = self.replicas, self.partitions
        placed = {} if is_portable else self.devices
        record.devices = keeper.array(Address, (device.address for device in placed.values()))
        record.logical_ids = keeper.array(Int * 2, (divmod(n, self.partitions) for n in placed))
        record.assignment = native.loan(keeper.text(b"" if is_portable else self._assignment()))
        if len(self.device_ids) == len(self.devices) == 1:
            signature = self.parameters, self.donated, self.results, self.result_kinds
            if self.cpu_executor:
                self.plan = native_plan(keeper, self.cpu_executor, self.devices[0], *signature)
            elif self.compiled.device_executor and self.client.settings.device_memory:
                self.plan = device_plan(keeper, self.devices[0], *signature)
        record.plan, record.owner = self.plan, new_reference(self)
        return keeper.address(record)

    def _assignment(self) -> bytes:
        """A DeviceAssignmentProto."""
        columns = (self.device_ids[n :: self.partitions] for n in range(self.partitions))
        listed = (field(3, b"".join(field(1, id) for id in column)) for column in columns)
        return b"".join([field(1, self.replicas), field(2, self.partitions), *listed])


def _donated(module: Module, parameters: Sequence[Form], results: Sequence[Form]) -> frozenset[int]:
    """The parameters that a run consumes: those with an alias, and each donor that a spare result fits."""
    if not (module.aliases or module.donors):
        return frozenset()
    leaves = TupleShape(module.entry.signature.parameters).leaves()
    numbers = {(index[0], index[1:]): n for n, (index, _) in enumerate(leaves)}
    donated = {numbers[alias.parameter, alias.parameter_index] for alias in module.aliases}
    spare = Counter(form.nbytes for form in results) - Counter(parameters[n].nbytes for n in donated)
    for n in sorted({numbers[donor] for donor in module.donors} - donated):
        if spare[parameters[n].nbytes]:
            spare[parameters[n].nbytes] -= 1
            donated.add(n)
    return frozenset(donated)


def _memory_kinds(module: Module) -> list[str]:
    """For each leaf of the parameters, and then of the result."""
    parameters, result = module.entry.signature
    values = [*parameters, *(result.elements if len(module.memory_kinds) > len(parameters) + 1 else [result])]
    if unknown := set(module.memory_kinds) - {"", *MEMORY_KINDS}:
        raise HloError(f"there is no memory of the kind {min(unknown)!r}", hint=f"use {', '.join(MEMORY_KINDS)}")
    named = itertools.chain(module.memory_kinds, itertools.repeat(""))
    return [kind or "device" for value, kind in zip(values, named, strict=False) for _ in value.leaves()]


def executable_at(address: int) -> LoadedExecutable:
    loaded: LoadedExecutable = object_at(records.Executable.from_address(address).owner)
    return loaded


def compile_request(client: Client, request: Request, platform: Platform | None = None) -> LoadedExecutable:
    """`platform` is the client's, unless another gives the same program sooner."""
    options = client.settings.options(request.options.overrides)
    platform = platform or client.settings.platform
    build = platform.build if request.options.replicas * request.options.partitions == 1 else platform.build_for_devices
    with compilations.under_way(), tuned_for_compiling():
        module = request.module(with_locations=options.dumps)
        compiled = build(module, client.settings.for_module(module, options))
    if options.autotune_results:
        from hlo_tools.platforms.autotune.applying import remarks_on_skipping

        for remark in remarks_on_skipping(compiled.remarks):
            warnings.warn(remark, RuntimeWarning, stacklevel=1)  # Python shows it once
    return LoadedExecutable(client, request, module, compiled)


def _request(program: int, options: Record) -> Request:
    given = Program.from_address(program)
    request = Request(read_bytes(given.format).decode(errors="replace"), read_bytes(given.code), read_bytes(options))
    with compilations.under_way():
        return request.after_transformations()


@entry("Client_Compile", after_interrupt=cancel, client=Address, program=Address, options=Span, executable=Address)
def _compile(args: Record) -> None:
    args.executable = compile_request(client_at(args.client), _request(args.program, args.options)).publish()


@entry(
    "Compile",
    after_interrupt=cancel,
    topology=Address,
    program=Address,
    options=Span,
    client=Address,
    executable=Address,
)
def _compile_for_topology(args: Record) -> None:
    args.executable = compile_request(client_at(args.topology), _request(args.program, args.options)).publish()


@entry("Client_Load", client=Address, executable=Address, options=Span, loaded=Address)
def _load(args: Record) -> None:
    """Whatever is compiled is loaded already, so the client only gets another handle."""
    handle = records.Handle(handle=args.executable)
    native.LoadedExecutable_GetExecutable(handle)
    args.loaded = handle.answer


@entry("Executable_Fingerprint", executable=Address, text=Span)
def _fingerprint(args: Record) -> None:
    loaded = executable_at(args.executable)
    parts = loaded.request.code, loaded.request.options_bytes, loaded.request.transformed
    args.text = loaded.keeper.text(hashlib.sha256(b"".join(parts)).hexdigest())


@entry("Executable_GetCompileOptions", executable=Address, options=records.Loan)
def _compile_options(args: Record) -> None:
    loaded = executable_at(args.executable)
    args.options = native.loan(loaded.keeper.text(loaded.request.options_bytes))


@entry("Executable_OutputElementTypes", executable=Address, types=Span)
def _output_types(args: Record) -> None:
    loaded = executable_at(args.executable)
    args.types = loaded.keeper.array(Int, (form.type for form in loaded.results))


@entry("Executable_OutputDimensions", executable=Address, count=Word, dims=Address, ranks=Address)
def _output_dimensions(args: Record) -> None:
    loaded = executable_at(args.executable)
    args.count = len(loaded.results)
    args.dims = loaded.keeper.array(Word, (size for form in loaded.results for size in form.dims)).address
    args.ranks = loaded.keeper.array(Word, (len(form.dims) for form in loaded.results)).address


Strings = records.arguments("Strings", executable=Address, count=Word, addresses=Address, lengths=Address)


def answer_strings(args: Record, strings: Sequence[str | bytes]) -> None:
    """Fill in the arguments of an entry that gives a string for each parameter or result."""
    keeper = executable_at(args.executable).keeper
    spans = {text: keeper.text(text) for text in set(strings)}
    args.count, args.addresses = len(strings), keeper.array(Address, (spans[x].address for x in strings)).address
    args.lengths = keeper.array(Word, (spans[x].count for x in strings)).address


@entry("Executable_ParameterMemoryKinds", Strings)
def _parameter_memory_kinds(args: Record) -> None:
    answer_strings(args, executable_at(args.executable).parameter_kinds)


@entry("Executable_OutputMemoryKinds", Strings)
def _output_memory_kinds(args: Record) -> None:
    answer_strings(args, executable_at(args.executable).result_kinds)


@entry("Layouts_OfParameters", executable=Address, count=Word, layouts=Address)
def _parameter_layouts(args: Record) -> None:
    loaded = executable_at(args.executable)
    args.count = len(loaded.parameters)
    args.layouts = loaded.keeper.array(Address, (form.layout for form in loaded.parameters)).address


@entry("Layouts_OfResults", executable=Address, count=Word, layouts=Address)
def _result_layouts(args: Record) -> None:
    loaded = executable_at(args.executable)
    args.count = len(loaded.results)
    args.layouts = loaded.keeper.array(Address, (form.layout for form in loaded.results)).address


getter("Executable_Name", "Executable.name")
getter("Executable_NumReplicas", "Executable.replicas")
getter("Executable_NumPartitions", "Executable.partitions")
getter("Executable_NumOutputs", "Executable.outputs")
getter("LoadedExecutable_AddressableDevices", "Executable.devices")
getter("LoadedExecutable_AddressableDeviceLogicalIds", "Executable.logical_ids")
getter("LoadedExecutable_GetDeviceAssignment", "Executable.assignment")
getter("LoadedExecutable_IsDeleted", "Executable.is_deleted")
