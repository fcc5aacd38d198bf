"""The views of `hlo-dump`, one to a file. `request` has what they all take and return."""
