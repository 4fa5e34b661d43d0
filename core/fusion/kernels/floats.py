"""fp32 to and from the stored float types, by their bits. It needs no processor feature, such as F16C."""

import numpy as np
from numpy import float32, int32

from .compiler import bits_of, float_of, inlined

FP32, BF16, FP16, E4M3, E5M2 = range(5)  # as in `DTYPES`
_EXPONENT = 0x7F800000


@inlined
def magnitude(value: float32) -> int32:
    """The bits of the absolute value. They sort as the magnitudes do, with inf and NaN on top."""
    return int32(bits_of(value) & 0x7FFFFFFF)


@inlined
def decoded(code: int, width: int, mantissa: int, first_non_finite: int) -> float32:
    """The value of a float's code. `width` and `mantissa` count its bits."""
    bias = (1 << width - mantissa - 2) - 1
    unsigned = int32(code & (1 << width - 1) - 1)
    moved = int32(unsigned << 23 - mantissa)
    normal = float_of(moved + (127 - bias << 23))
    subnormal = normal + normal - float_of(128 - bias << 23)
    bits = min(bits_of(normal), bits_of(subnormal)) | (_EXPONENT if unsigned >= first_non_finite else 0)
    value: float32 = float_of(bits | int32(code << 32 - width) & -0x80000000)
    return value


@inlined
def encoded(value: float32, width: int, mantissa: int) -> int32:
    """The nearest code, ties to even, of a value within range. Adding a large power of two does the rounding."""
    least, dropped = 129 - (1 << width - mantissa - 2) << 23, 23 - mantissa
    exponent = max(int32(bits_of(value) & _EXPONENT), int32(least))
    power = int32(exponent + (dropped << 23))
    steps = int32(bits_of(np.abs(value) + float_of(power)) - power)
    return int32(steps + (int32(exponent - least) >> dropped) | bits_of(value) >> 32 - width & 1 << width - 1)


@inlined
def as_bf16(value: float32) -> int32:
    bits = bits_of(value)
    return int32(int32(bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
