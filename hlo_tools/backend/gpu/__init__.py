"""Schedules and kernels for a GPU. `backend` is the way in, and `kernels` has the table of kernel shapes."""
