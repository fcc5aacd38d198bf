"""Math functions of f32 and f64 vectors, written out in loop IR. docs/math.md gives the methods and their errors."""
