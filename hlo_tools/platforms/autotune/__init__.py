"""The file that `hlo-tune` writes, and how a compilation uses it."""
