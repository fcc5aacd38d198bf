"""Finding the host's caches, cores and memory."""

import pytest

from hlo_tools.backend.llvm.host import host_target
from hlo_tools.runtime.thread_count import allowed_threads
from hlo_tools.system.linux import cache_sizes_in
from hlo_tools.system.macos import MacOS

KIB = 1024


@pytest.mark.parametrize(
    ("l1_threads", "l2_threads", "l2_size", "l2"),
    [
        ("00000001,00000001", "00000001,00000001", "2048K", 2048 * KIB),  # two threads of one core
        ("01", "0f", "2048K", 512 * KIB),  # four cores
        ("01", "01", "unknown", 0),
    ],
)
def test_linux_gives_each_core_its_share(tmp_path, l1_threads, l2_threads, l2_size, l2):
    caches = [
        ("Data", 1, "48K", l1_threads),
        ("Instruction", 1, "32K", l1_threads),
        ("Unified", 2, l2_size, l2_threads),
    ]
    for number, values in enumerate(caches):
        (tmp_path / f"index{number}").mkdir()
        for name, value in zip(("type", "level", "size", "shared_cpu_map"), values, strict=True):
            (tmp_path / f"index{number}" / name).write_text(f"{value}\n")
    assert cache_sizes_in(tmp_path) == (48 * KIB, l2)


def test_linux_may_say_nothing(tmp_path):
    assert cache_sizes_in(tmp_path / "absent") == (0, 0)


def mac_with(values):
    mac = MacOS()
    mac.sysctl = lambda name: values.get(name, 0)
    return mac


def test_macos_prefers_the_performance_cores():
    values = {"hw.l1dcachesize": 64 * KIB, "hw.l2cachesize": 4096 * KIB}
    assert mac_with(values).cache_sizes() == (64 * KIB, 4096 * KIB)
    values |= {"hw.perflevel0.l1dcachesize": 128 * KIB, "hw.perflevel0.l2cachesize": 12288 * KIB}
    values |= {"hw.perflevel0.cpusperl2": 4}
    assert mac_with(values).cache_sizes() == (128 * KIB, 3072 * KIB)


def test_the_host_has_the_cores_that_the_process_may_use():
    assert host_target().cores == allowed_threads()
