"""What the `--xla_dump_*` options write: modules between passes, and snapshots of runs."""
