"""The table of functions that a client is given, and its extensions."""

from __future__ import annotations

import threading
from collections.abc import Sequence

# Importing these registers their entries.
from hlo_tools.pjrt import execution, reports, serialization, shardings, transfers  # noqa: F401
from hlo_tools.pjrt.entries import Code, StatusError, dispatch, entry, generated_text, getter
from hlo_tools.pjrt.native import exported_names, native, new_reference, written_text
from hlo_tools.pjrt.records import FOREVER, Address, Record

_VERSION = 0, 112

# The slots of the table, in order. A word with a colon is the subject of the names that follow it.
_SLOTS = """
    Error: Destroy Message GetCode
    Plugin: Initialize Attributes
    Event: Destroy IsReady Error Await OnReady
    Client: Create Destroy PlatformName ProcessIndex PlatformVersion Devices AddressableDevices LookupDevice
        LookupAddressableDevice AddressableMemories Compile DefaultDeviceAssignment BufferFromHostBuffer
    DeviceDescription: Id ProcessIndex Attributes Kind DebugString ToString
    Device: GetDescription IsAddressable LocalHardwareId AddressableMemories DefaultMemory MemoryStats
    Memory: Id Kind DebugString ToString AddressableByDevices
    Executable: Destroy Name NumReplicas NumPartitions NumOutputs SizeOfGeneratedCodeInBytes GetCostAnalysis
        OutputMemoryKinds OptimizedProgram Serialize
    LoadedExecutable: Destroy GetExecutable AddressableDevices Delete IsDeleted Execute
    Executable: DeserializeAndLoad
    LoadedExecutable: Fingerprint
    Buffer: Destroy ElementType Dimensions UnpaddedDimensions DynamicDimensionIndices GetMemoryLayout
        OnDeviceSizeInBytes Device Memory Delete IsDeleted CopyToDevice ToHostBuffer IsOnCpu ReadyEvent UnsafePointer
        IncreaseExternalReferenceCount DecreaseExternalReferenceCount OpaqueDeviceMemoryDataPointer
    CopyToDeviceStream: Destroy AddChunk TotalBytes GranuleSize CurrentBytes
    TopologyDescription: Create Destroy PlatformName PlatformVersion GetDeviceDescriptions Serialize Attributes
    : Compile
    Executable: OutputElementTypes OutputDimensions  Buffer: CopyToMemory  Client: CreateViewOfDeviceBuffer
    Executable: Fingerprint  Client: TopologyDescription  Executable: GetCompiledMemoryStats  Memory: Kind_Id
    ExecuteContext: Create Destroy  Buffer: CopyRawToHost
    AsyncHostToDeviceTransferManager: Destroy TransferData  Client: CreateBuffersForAsyncHostToDevice
    AsyncHostToDeviceTransferManager: RetrieveBuffer Device BufferCount BufferSize SetBufferError AddMetadata
    Client: DmaMap DmaUnmap CreateUninitializedBuffer UpdateGlobalProcessInfo  TopologyDescription: Deserialize
    Client: CreateAliasBuffer FulfillAliasBuffer  LoadedExecutable: GetDeviceAssignment  Client: CreateErrorBuffer
    AsyncHostToDeviceTransferManager: TransferLiteral  Buffer: CopyRawToHostFuture
    Device: PoisonExecution CreateAsyncTrackingEvent  AsyncTrackingEvent: Destroy  Executable: GetCompileOptions
    Buffer: DonateWithControlDependency  Event: Create Set  Device: GetAttributes  Client: Load
    LoadedExecutable: AddressableDeviceLogicalIds  Buffer: Bitcast  Error: ForEachPayload
    TopologyDescription: Fingerprint  Executable: ParameterMemoryKinds  Device: ClearMemoryStats
    TopologyDescription: MakeCanonicalShapeForMemorySpace GetMemorySpaceKindIds
"""
# The slots of each extension, by the number of its type.
_EXTENSIONS = {
    4: "Layouts: Destroy Serialize Default OfBuffer Default OfResults OfParameters",
    5: "FFI: RegisterType AddUserData RegisterHandler",
    19: "Shardings: OfParameters OfResults",
}

# Slots that another function fills.
_SHARED = {
    "Client_Destroy": "do_nothing",
    "Client_UpdateGlobalProcessInfo": "do_nothing",
    "Error_ForEachPayload": "do_nothing",
    "Event_Error": "Event_Await",
    "Layouts_Destroy": "do_nothing",
    "LoadedExecutable_Destroy": "Executable_Destroy",
    "LoadedExecutable_Fingerprint": "Executable_Fingerprint",
    "Plugin_Initialize": "do_nothing",
    "TopologyDescription_Destroy": "do_nothing",
}

getter("Error_Message", "Error.message")
getter("Error_GetCode", "Error.code")


@entry("unimplemented")
def _unimplemented(args: Record) -> None:
    raise StatusError(Code.UNIMPLEMENTED, "hlo_tools does not implement this function of the PJRT C API")


_building = threading.Lock()
_built: list[int] = []


def api_address() -> int:
    """The address of the PJRT_Api, which lasts as long as the process."""
    with _building:
        if not _built:
            _built.append(_build())
    return _built[0]


def _build() -> int:
    text = f"{written_text()}\n{generated_text()}"
    native.load(text)
    native.globals.dispatch = new_reference(dispatch)
    defined, extensions = set(exported_names(text)), 0
    for type, slots in _EXTENSIONS.items():
        extensions = _sized([type, extensions, *_functions(slots, defined)])
    major, minor = _VERSION
    return _sized([extensions, 24, 0, major | minor << 32, *_functions(_SLOTS, defined)])  # the version has 24 bytes


def _sized(words: Sequence[int]) -> int:
    """The address of a record that starts with its size."""
    return int(FOREVER.array(Address, [8 * (len(words) + 1), *words]).address)


def _functions(slots: str, defined: set[str]) -> list[int]:
    """For each slot, the native function of its name, or else the one that calls the Python entry."""
    addresses, prefix = [], ""
    for word in slots.split():
        if word.endswith(":"):
            prefix = word.replace(":", "_").lstrip("_")
            continue
        name = _SHARED.get(prefix + word, prefix + word)
        addresses.append(
            native.address(next(x for x in (name, f"python.{name}", "python.unimplemented") if x in defined))
        )
    return addresses
