"""Running a program on an NVIDIA GPU, or on the simulator of one."""
