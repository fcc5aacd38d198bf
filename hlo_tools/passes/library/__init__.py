"""Other compilers' library calls, such as those to cuBLAS and cuDNN, rewritten as plain HLO.

Most expansions are checked on modules from XLA:GPU, TensorFlow and JAX 0.4.23 and 0.12.1, against XLA:CPU's results for
the same program. These follow their producer's source or a documented formula alone:

- `__cublas$gemm`, SiLU, and the MX, grouped and cuDNN block-scaled products;
- int8 vectors, the gradient of layer norm, batch norm, and the amax results of attention;
- `__cusolver$cholesky`, `cusolver_geev_ffi`, and the GPU solvers from before the FFI but for QR and eigenvalues;
- `__cub$DeviceRadixSort`, `cub_scan`, `pocketfft`, the quantizing calls, and the sparse calls without `_v2`.
"""

PASS_FILES = ("expander",)  # the others hold targets, and are imported when a module may call one
