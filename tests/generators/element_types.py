"""The element types that can have arrays here. The oldest ml_dtypes lacks the newest."""

import ml_dtypes

from hlo_tools.ir.types import ELEMENT_TYPES

TYPES = [type for type in ELEMENT_TYPES.values() if type.in_numpy or hasattr(ml_dtypes, type.numpy_name)]
