"""A survey of short JAX programs from many fields, timed on the `cpu` platform beside XLA."""
