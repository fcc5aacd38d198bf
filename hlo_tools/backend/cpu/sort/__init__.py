"""Sorting. Every algorithm finds the order of a row's positions, and then reads the operands once in that order."""
