"""Judging the calls of a running program, one at a time. `hlo_tools.jax.watch` gets them from JAX."""
