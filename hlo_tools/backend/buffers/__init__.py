"""Buffer assignment: a place in memory for every value."""
