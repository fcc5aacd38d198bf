"""Watching an unedited JAX program from inside.

`launch` starts the program with `startup/sitecustomize.py` on its path, which calls `watcher.start` as JAX is imported.
`dispatch` then hands every call to the watcher, which writes to a `ledger` that the command reads at the end.
"""
