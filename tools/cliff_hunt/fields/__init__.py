"""The programs, in one file for each field. Each is written as its users would write it, and tuned for neither side."""
