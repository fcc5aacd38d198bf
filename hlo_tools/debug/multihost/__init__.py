"""Running a module on many devices, split between the processes of an MPI job or with mocked peers."""
