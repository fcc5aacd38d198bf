"""Pickled executables. A pickle holds the module and its options, so that any machine can compile it again.

On the cpu platform it also holds the machine code, which is used only where compiling would give that very code.
"""

from __future__ import annotations

import hashlib
import pickle
from typing import NamedTuple

from hlo_tools import _sources
from hlo_tools._forks import delaying_forks
from hlo_tools.errors import HloError
from hlo_tools.ir.snapshot import Snapshot, module_from
from hlo_tools.options import Options
from hlo_tools.platforms import registry
from hlo_tools.platforms.executable import Executable
from hlo_tools.platforms.platform import Platform
from hlo_tools.plugins.loading import discover


class Recipe(NamedTuple):
    """What `hlo_tools.compile` was given."""

    name: str  # of the platform
    platform: Platform
    snapshot: Snapshot  # the caller may go on to edit the module
    options: Options

    @delaying_forks()
    def reduce(self, executable: Executable) -> tuple[object, ...]:
        """For `__reduce__`. The payload stays bytes until its version has been checked."""
        identity, program = "", b""
        if (executor := getattr(executable, "executor", None)) and (identity := _identity(self.platform, self.options)):
            from hlo_tools.runtime.cpu.serialization import program_bytes

            program = program_bytes(executor.program)
        payload = pickle.dumps((self.name, self.snapshot.to_bytes(), self.options.without_dumps(), identity, program))
        return restore, (_sources.digest(), hashlib.sha256(payload).digest(), payload)


def platform_named(name: str) -> Platform:
    discover()
    return registry.find(name)


def restore(version: str | None, checksum: bytes, payload: bytes) -> Executable:
    """Pickles name this function, so it keeps its place and its parameters."""
    with delaying_forks():
        if version and _sources.digest() not in (version, None):
            raise HloError("another version of hlo_tools pickled this executable", hint="compile its module again")
        if checksum != hashlib.sha256(payload).digest():
            raise HloError("this pickled executable is damaged")
        name, snapshot, options, identity, program = pickle.loads(payload)
        module = module_from(snapshot)
        recipe = Recipe(name, platform_named(name), Snapshot(module), options)
        executable = _builder(recipe, identity, program).build(module, options)
    executable.recipe = recipe
    return executable


def _builder(recipe: Recipe, identity: str, program: bytes) -> Platform:
    if not identity or identity != _identity(recipe.platform, recipe.options):
        return recipe.platform
    from hlo_tools.platforms.cpu import replaying
    from hlo_tools.runtime.cpu.serialization import read_program

    return replaying(read_program(program))


def _identity(platform: Platform, options: Options) -> str:
    """Equal where compiling gives the same program. Empty if none may be stored."""
    if platform.name != "cpu" or not _sources.digest():
        return ""
    from hlo_tools.platforms import cpu, program_cache

    return program_cache.compiler_identity(options) if cpu.may_store(platform, options) else ""
