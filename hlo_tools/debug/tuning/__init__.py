"""Searching for the schedules and passes with which a module runs quickest. Start at `search.py`."""
