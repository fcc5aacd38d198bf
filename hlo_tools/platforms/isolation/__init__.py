"""Running a compiler in a child process, so that its crash or hang can be reported."""
