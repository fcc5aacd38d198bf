"""Random dots and convolutions. Small integers make every sum exact, in any order."""

import math

import numpy as np

TYPES = [("f32", "f32")] * 4 + [("f64", "f64"), ("bf16", "bf16"), ("f16", "f32"), ("s8", "s32"), ("f8e4m3fn", "bf16")]
TYPES += [("s8", "s32"), ("u8", "u32"), ("s32", "s32"), ("c64", "c64")]


def listed(values):
    return ",".join(map(str, values))


def module_text(types, lhs, rhs, result, operation, epilogue=False):
    narrow, wide = types
    out = f"{wide}[{listed(result)}]"
    lines = [f"x = {narrow}[{listed(lhs)}] parameter(0)", f"y = {narrow}[{listed(rhs)}] parameter(1)"]
    if epilogue:
        lines += [
            f"bias = {wide}[{result[-1]}] parameter(2)",
            f"product = {out} {operation}",
            f"spread = {out} broadcast(bias), dimensions={{{len(result) - 1}}}",
            f"sum = {out} add(product, spread)",
            f"flat = {wide}[{math.prod(result)}] reshape(sum)",
            f"ROOT both = ({out}, {wide}[{math.prod(result)}]) tuple(product, flat)",
        ]
    else:
        lines.append(f"ROOT product = {out} {operation}")
    return "\n".join(["HloModule m", "ENTRY main {", *lines, "}"])


def arguments(module):
    rng = np.random.default_rng(0)

    def values(array):
        real, imaginary = rng.integers(-3, 4, (2, *array.dims))
        return np.asarray(real + 1j * imaginary if array.type.is_complex else real).astype(array.type.dtype)

    return [values(p.array) for p in module.entry.parameters]


def shuffled(rng, items):
    return rng.sample(items, len(items))


def random_dot(rng):
    def sizes(name, least, choices):
        return {f"{name}{n}": rng.choice(choices) for n in range(rng.randint(least, 2))}

    size = sizes("g", 0, [1, 2, 3])
    for name in "mnk":
        size |= sizes(name, 1, [1, 2, 3, 7, 8, 13, 16, 33])
    lhs, rhs = (shuffled(rng, [name for name in size if name[0] in roles]) for roles in ("gmk", "gnk"))
    batch, depth = ([name for name in size if name[0] == role] for role in "gk")
    result = [*batch, *(name for name in lhs + rhs if name[0] in "mn")]
    attributes = [
        f"{side}_{kind}_dims={{{listed(map(names.index, chosen))}}}"
        for side, names in (("lhs", lhs), ("rhs", rhs))
        for kind, chosen in (("batch", batch), ("contracting", depth))
    ]
    dims = ([size[name] for name in names] for names in (lhs, rhs, result))
    return module_text(rng.choice(TYPES), *dims, ", ".join(["dot(x, y)", *attributes]), rng.random() < 0.5)


def random_window(rng, is_gradient):
    """The image's size, the result's, and the fields of the window."""
    while True:
        size, taps, low, high = rng.randint(2, 19), rng.randint(1, 4), rng.randint(-1, 3), rng.randint(-1, 3)
        stride, spread, gap = (rng.choice([1, 1, 2, 3]) for _ in range(3))
        if is_gradient:
            stride, spread, gap = 1, rng.randint(1, 3), 1
        if (room := (size - 1) * spread + low + high - (taps - 1) * gap) >= 0:
            return size, room // stride + 1, taps, stride, f"{low}_{high}", spread, gap, rng.randint(0, 1)


def random_convolution(rng, is_gradient=False):
    spatial = "01"[: rng.randint(1, 2)]
    image, result, *fields = zip(*(random_window(rng, is_gradient) for _ in spatial), strict=True)
    feature_groups, batch_groups = (1, 1) if is_gradient else rng.choice([(1, 1), (1, 1), (2, 1), (3, 1), (1, 2)])
    batch, inputs = rng.randint(1, 3), rng.choice([2, 3, 8, 17])
    outputs = rng.choice([2, 5, 16, 27]) * feature_groups * batch_groups
    parts = (
        {"b": batch * batch_groups, "f": inputs * feature_groups, **dict(zip(spatial, image, strict=True))},
        {"i": inputs, "o": outputs, **dict(zip(spatial, fields[0], strict=True))},
        {"b": batch, "f": outputs, **dict(zip(spatial, result, strict=True))},
    )
    labels = ["".join(shuffled(rng, list(part))) for part in parts]
    names = ("size", "stride", "pad", "lhs_dilate", "rhs_dilate", "rhs_reversal")
    window = " ".join(f"{name}={'x'.join(map(str, field))}" for name, field in zip(names, fields, strict=True))
    operation = (
        f"convolution(x, y), window={{{window}}}, dim_labels={labels[0]}_{labels[1]}->{labels[2]}, "
        f"feature_group_count={feature_groups}, batch_group_count={batch_groups}"
    )
    dims = ([part[name] for name in order] for part, order in zip(parts, labels, strict=True))
    return module_text(rng.choice(TYPES), *dims, operation, rng.random() < 0.5)


def matmul(m, k, n, epilogue=False, types=("f32", "f32")):
    operation = "dot(x, y), lhs_contracting_dims={1}, rhs_contracting_dims={0}"
    return module_text(types, [m, k], [k, n], [m, n], operation, epilogue)
