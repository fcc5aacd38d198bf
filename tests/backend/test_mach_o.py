"""Code for macOS, linked by LLVM's JIT linker, as it is there. Linux on AArch64 can also run it."""

import ctypes
import sys

import pytest

from hlo_tools.backend.llvm import machines
from hlo_tools.backend.llvm.host import host_target, target_for
from hlo_tools.errors import InternalError
from hlo_tools.options import Options
from hlo_tools.pjrt import native as entries
from hlo_tools.pjrt import table
from hlo_tools.platforms.cpu import platform_for
from hlo_tools.runtime.cpu import linker, native
from hlo_tools.runtime.ffi import api
from tests.backend.test_instruction_sets import SHAPES, assert_agrees, module_of

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="on macOS every other test links Mach-O")

HOST = host_target()
CAN_RUN = HOST.triple.startswith("aarch64")
MAC = target_for("arm64-apple-darwin23.0.0", HOST.cpu if CAN_RUN else "apple-m1", frozenset({"neon"}))

# All that the code may ask of the system. macOS has each in libSystem, as Linux does in its C library.
LIBSYSTEM = """
    aligned_alloc bzero calloc clock_gettime free madvise malloc memcmp memcpy memmove memset posix_memalign
    pthread_cond_broadcast pthread_cond_init pthread_cond_wait pthread_create pthread_detach pthread_mutex_init
    pthread_mutex_lock pthread_mutex_unlock pthread_self sched_yield sleep strdup usleep
""".split()  # noqa: SIM905


def pjrt_source():
    return entries.plain_text(f"{entries.written_text()}\n{table.generated_text()}")


def addresses(library, names):
    return {name: ctypes.cast(library[name], ctypes.c_void_p).value for name in names}


class MachOLibrary(linker.Library):
    """Mach-O puts `_` before each name, which LLVM does by itself only on macOS. So nothing else here is found."""

    def __init__(self, objects, exports, imports=None):
        objects, imports = list(objects), addresses(ctypes.CDLL(None), LIBSYSTEM) | (imports or {})
        assert {code[:8] for code in objects} == {bytes.fromhex("cffaedfe0c000001")}  # 64-bit Mach-O, for arm64
        super().__init__(objects, [f"_{x}" for x in exports], {f"_{x}": at for x, at in imports.items()})

    def address(self, name):
        return super().address(f"_{name}")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_kernel_shape_links(shape, monkeypatch):
    monkeypatch.setattr(linker, "Library", MachOLibrary)
    platform, module = platform_for(MAC), module_of(shape)
    if CAN_RUN:
        return assert_agrees(module, platform=platform)
    code = platform.compile.program(module, Options(), lambda x: platform.optimize(x, Options())).code
    library = linker.link(code)
    assert code.names and all(map(library.address, code.names))


@pytest.mark.parametrize(
    ("source", "entry"),
    [(lambda: native.source(MAC.triple), "pool_create"), (api.source, "call_step"), (pjrt_source, "error_create")],
    ids=["runtime", "ffi", "pjrt"],
)
def test_the_runtime_links(source, entry):
    text = source()
    python = addresses(ctypes.pythonapi, entries._PYTHON_FUNCTION.findall(text))
    assert MachOLibrary([machines.object_code(text, MAC, level=0)], [entry], python).address(entry)


def test_a_function_of_linux_does_not_link():
    text = "declare i32 @sched_getcpu()  define i32 @f() { %core = call i32 @sched_getcpu()  ret i32 %core }"
    with pytest.raises(InternalError, match="does not link"):
        MachOLibrary([machines.object_code(text, MAC)], ["f"])
