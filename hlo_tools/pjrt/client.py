"""The client, its devices and their memories. They last as long as the process."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

from hlo_tools.errors import HloError
from hlo_tools.pjrt import bytecode, records
from hlo_tools.pjrt.entries import Code, StatusError, entry, getter
from hlo_tools.pjrt.named_values import named_values, read_named_values
from hlo_tools.pjrt.native import native, new_reference
from hlo_tools.pjrt.records import FOREVER, Address, Int, Record, Span, Word
from hlo_tools.pjrt.settings import Settings
from hlo_tools.platforms.distributed import MOST_DEVICES

# JAX picks its lowering rules by this name, and allows donation, callbacks and DLPack only for names that it knows.
PLATFORM_NAME = "cpu"
MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


class Device:
    def __init__(self, client: Client, id: int, process: int, hardware_id: int) -> None:
        """`hardware_id` counts the devices of this process, and is -1 for the others."""
        self.client, self.id, self.process, self.is_addressable = client, id, process, hardware_id >= 0
        record = records.Device(id=id, process=process, is_addressable=self.is_addressable, hardware_id=hardware_id)
        self.address = record.description = FOREVER.address(record)
        record.kind, record.text = FOREVER.text(PLATFORM_NAME), FOREVER.text(f"CpuDevice(id={id})")
        record.debug_text, record.no_lent_attributes = FOREVER.text(f"cpu:{id}"), native.loan(Span())
        self.memories = {kind: self._memory(kind) for kind in MEMORY_KINDS if self.is_addressable}
        record.memories = FOREVER.array(Address, self.memories.values())
        record.default_memory = self.memories.get("device", 0)
        _devices[self.address] = self

    def _memory(self, kind: str) -> int:
        kind_id = MEMORY_KINDS.index(kind)
        record = records.Memory(id=self.id * len(MEMORY_KINDS) + kind_id, kind=FOREVER.text(kind), kind_id=kind_id)
        record.text = FOREVER.text(f"{kind.upper()}_{record.id}")
        record.devices, record.device = FOREVER.array(Address, [self.address]), self.address
        record.is_on_host = kind != "device" or self.client.settings.device_memory is None
        return FOREVER.address(record)


class Client:
    def __init__(self, settings: Settings, own_devices: int, process: int = 0, processes: int = 1) -> None:
        self.settings, self.process = settings, process
        self.processes = None
        if processes > 1:
            from hlo_tools.pjrt.processes import Processes

            self.processes = Processes(process, processes, own_devices)
        places = self.processes.places if self.processes else [(id, 0) for id in range(own_devices)]
        own = {id: number for number, id in enumerate(id for id, home in places if home == process)}
        self.devices = {id: Device(self, id, home, own.get(id, -1)) for id, home in places}
        self.own_devices = [self.devices[id] for id in own]
        version = f"hlo_tools, platform {settings.platform.name}"
        record = records.Client(name=FOREVER.text(PLATFORM_NAME), version=FOREVER.text(version), process=process)
        record.devices = FOREVER.array(Address, (x.address for x in self.devices.values()))
        record.own_devices = FOREVER.array(Address, (x.address for x in self.own_devices))
        record.memories = FOREVER.array(Address, (at for x in self.own_devices for at in x.memories.values()))
        record.fingerprint = zlib.crc32(repr((version, list(places))).encode())
        self.address = record.topology = FOREVER.address(record)
        _clients[self.address] = self
        new_reference(self)

    def device(self, id: int) -> Device:
        if id not in self.devices:
            raise HloError(f"there is no device with the id {id}")
        return self.devices[id]

    def default_assignment(self, count: int) -> list[int]:
        """Device ids, of this process alone if it has enough."""
        devices = self.own_devices if count <= len(self.own_devices) else list(self.devices.values())
        if not 0 < count <= len(devices):
            raise HloError(f"{count} devices are needed, but there are {len(devices)}")
        return [device.id for device in devices[:count]]


_clients: dict[int, Client] = {}
_devices: dict[int, Device] = {}


def client_at(address: int) -> Client:
    return _clients[address]


def device_at(address: int) -> Device:
    return _devices[address]


def device_of_memory(address: int) -> Device:
    return _devices[records.Memory.from_address(address).device]


def _create(options: Mapping[str, object]) -> Client:
    def integer(name: str, least: int) -> int:
        if not isinstance(value := options.get(name, least), int) or not least <= value <= MOST_DEVICES:
            raise HloError(f"{name} must be an integer from {least} to {MOST_DEVICES}, not {value!r}")
        return value

    return Client(Settings(), integer("cpu_device_count", 1), integer("node_id", 0), integer("num_nodes", 1))


@entry("Client_Create", options=Span, store=Address * 4, client=Address)
def _client_create(args: Record) -> None:
    args.client = _create(read_named_values(args.options)).address


@entry("Plugin_Attributes", attributes=Span)
def _plugin_attributes(args: Record) -> None:
    args.attributes = named_values(FOREVER, {"xla_version": 2, **bytecode.versions()})


@entry("Client_LookupDevice", client=Address, id=Int, device=Address)
def _lookup_device(args: Record) -> None:
    args.device = client_at(args.client).device(args.id).address


@entry("Client_LookupAddressableDevice", client=Address, hardware_id=Int, device=Address)
def _lookup_addressable_device(args: Record) -> None:
    devices = client_at(args.client).own_devices
    if args.hardware_id not in range(len(devices)):
        raise HloError(f"there is no device with the hardware id {args.hardware_id}")
    args.device = devices[args.hardware_id].address


@entry("Client_DefaultDeviceAssignment", client=Address, replicas=Int, partitions=Int, room=Word, ids=Address)
def _default_device_assignment(args: Record) -> None:
    ids = client_at(args.client).default_assignment(args.replicas * args.partitions)
    if args.room < len(ids):
        raise StatusError(Code.FAILED_PRECONDITION, f"{len(ids)} device ids do not fit in an array of {args.room}")
    (Int * len(ids)).from_address(args.ids)[:] = list(map(Int, ids))


getter("Client_PlatformName", "Client.name")
getter("Client_PlatformVersion", "Client.version")
getter("Client_ProcessIndex", "Client.process")
getter("Client_Devices", "Client.devices")
getter("Client_AddressableDevices", "Client.own_devices")
getter("Client_AddressableMemories", "Client.memories")
getter("Client_TopologyDescription", "Client.topology")
getter("TopologyDescription_PlatformName", "Client.name")
getter("TopologyDescription_PlatformVersion", "Client.version")
getter("TopologyDescription_GetDeviceDescriptions", "Client.devices")
getter("TopologyDescription_Attributes", "Client.no_attributes")
getter("TopologyDescription_Fingerprint", "Client.fingerprint")

getter("Device_GetDescription", "Device.description")
getter("Device_IsAddressable", "Device.is_addressable")
getter("Device_LocalHardwareId", "Device.hardware_id")
getter("Device_AddressableMemories", "Device.memories")
getter("Device_DefaultMemory", "Device.default_memory")
getter("Device_GetAttributes", "Device.no_lent_attributes")
getter("DeviceDescription_Id", "Device.id")
getter("DeviceDescription_ProcessIndex", "Device.process")
getter("DeviceDescription_Attributes", "Device.no_attributes")
getter("DeviceDescription_Kind", "Device.kind")
getter("DeviceDescription_DebugString", "Device.debug_text")
getter("DeviceDescription_ToString", "Device.text")

getter("Memory_Id", "Memory.id")
getter("Memory_Kind", "Memory.kind")
getter("Memory_Kind_Id", "Memory.kind_id")
getter("Memory_DebugString", "Memory.text")
getter("Memory_ToString", "Memory.text")
getter("Memory_AddressableByDevices", "Memory.devices")
