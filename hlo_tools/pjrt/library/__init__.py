"""The plugin as a shared library: the `loader` that it holds, and the linker that writes it, `elf`."""
