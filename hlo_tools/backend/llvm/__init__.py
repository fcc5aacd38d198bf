"""From loop IR to object code: `render` writes LLVM text, `machines` compiles it, and `assembler` drives both."""
