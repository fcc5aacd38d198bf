"""Test-case reduction: cutting a module that shows a fault down to a few instructions that still show it.

`delta_debugging` tries transformations, and keeps those after which the fault remains. They are in `removal`,
`inlining`, `callees` and `shrinking`, and each works through an `editor`. `reproducer` saves the result.
`isolate` extracts one named instruction, with no search.
"""
