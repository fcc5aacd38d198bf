"""Host calls: the instructions that run in Python or in a library, and not as generated code."""
