"""The direct convolution, whose vectors run along the pixels. It suits channels-first images, and few features.

A task copies the part of the image that a block of pixels reads into scratch memory (`patches`). The microkernel then
multiplies it by a few rows of weights at a time, which it reads where they lie (`microkernel`, `weights`). The fusion's
other instructions run on those rows of sums while they are in the L1 cache (`kernel`).

`schedule` lists the choices, and `choose` makes them.
"""
