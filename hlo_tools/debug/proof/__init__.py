"""Proofs that two modules give the same results for all arguments: translation validation with z3."""
