"""Other compilers' library calls, such as those to cuBLAS and cuDNN, rewritten as plain HLO."""

PASS_FILES = ("expander",)  # the others hold targets, and are imported when a module may call one
