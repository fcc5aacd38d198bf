"""Running a program on an NVIDIA GPU, or on the simulator of one.

Start at `gpu_executor`. `graph_plan` and `dependencies` decide the CUDA graphs, and `graph` builds them. Below are
`modules` (loaded PTX), `gpu` (memory and the stream) and `driver_api`. `simulator` runs the same kernels on the host.
"""
