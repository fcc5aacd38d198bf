"""From loop IR to object code: `render` writes LLVM text, `machines` compiles it, and `assembler` drives both."""

ALWAYS_INLINE = ") nounwind alwaysinline {"  # `render` writes it, and `machines` then runs the inliner
