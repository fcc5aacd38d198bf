"""The plugin on a platform with memory of its own."""

import json

from tests.pjrt.children import run_program
from tests.support import needs_xla


@needs_xla
def test_buffers_stay_on_the_device_between_calls():
    report = json.loads(run_program("resident_program.py", HLO_TOOLS_PLATFORM="cuda-sim"))
    loss = 8 * (0.75**3) ** 2
    # What moves or waits in the loop; whether it is in place; whether the argument is deleted; the loss, and its copy.
    assert report == {"0": [{}, False, False, loss, 1], "1": [{}, True, True, loss, 1]}
