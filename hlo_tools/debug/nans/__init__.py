"""Tracing a NaN or an infinity in the outputs back to the instruction that produced it."""
