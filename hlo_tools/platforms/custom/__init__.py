"""Plug-in platforms. One compiles modules of the operations that it lists, and one renders the loop IR."""
