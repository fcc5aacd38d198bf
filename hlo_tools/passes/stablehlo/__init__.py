"""Bringing a module within what StableHLO can express, for `formats/stablehlo_writer`."""

PASS_FILES = ()  # it runs passes, and registers none
