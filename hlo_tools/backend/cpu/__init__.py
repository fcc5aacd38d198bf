"""Schedules and kernels for a CPU. `backend` is the way in, and `kernels` has the table of kernel shapes."""
