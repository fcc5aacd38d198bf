"""JAX imports this file in every process, so it does nothing unless JAX_PLATFORMS names `hlo`."""

import jax


def initialize() -> None:
    if "hlo" in (jax.config.jax_platforms or "").split(","):
        from hlo_tools.pjrt.registration import register

        register()
