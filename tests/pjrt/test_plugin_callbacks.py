"""What the plugin calls back: Python functions, FFI handlers and JAX's partition rules."""

from tests.pjrt.children import check_program
from tests.support import needs_xla


@needs_xla
def test_callbacks_and_handlers(ffi_library):
    check_program("callbacks_program.py", ffi_library, JAX_NUM_CPU_DEVICES="2")
