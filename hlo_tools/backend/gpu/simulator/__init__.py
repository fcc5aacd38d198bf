"""Compiling GPU kernels for the simulator: host code that checks each memory access, and its thread scheduler."""
