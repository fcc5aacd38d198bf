"""Buffer assignment: `assignment` gives each value a buffer, and `arena` gives each temporary an offset."""
