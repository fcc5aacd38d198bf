"""XLA's enumeration of element types. Protos and its C interfaces name a type by its position here."""

PRIMITIVE_TYPES = (
    *("PRIMITIVE_TYPE_INVALID", "PRED", "S8", "S16", "S32", "S64", "U8", "U16", "U32", "U64", "F16", "F32", "F64"),
    *("TUPLE", "OPAQUE_TYPE", "C64", "BF16", "TOKEN", "C128", "F8E5M2", "F8E4M3FN", "S4", "U4", "F8E4M3B11FNUZ"),
    *("F8E5M2FNUZ", "F8E4M3FNUZ", "S2", "U2", "F8E4M3", "F8E3M4", "S1", "U1", "F4E2M1FN", "F8E8M0FNU", "BUFFER"),
    *("F6E3M2FN", "F6E2M3FN", "F8E5M3FNU"),
)
