"""The ways to generate each device's fake arguments. The help of a command lists them, so this needs no NumPy."""

import enum


class ArgumentMode(enum.StrEnum):
    RANDOM = "use_random_inputs"
    SHARED = "use_shared_random_inputs"
    NORMAL = "use_random_normal_inputs"
    DEVICE_ID = "use_device_id_as_input"
    ZEROS = "use_zeros_as_input"
    UNINITIALIZED = "uninitialized"
