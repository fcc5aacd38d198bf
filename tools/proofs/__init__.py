"""Holding our rules, some wrong ones and XLA's passes to the prover."""
