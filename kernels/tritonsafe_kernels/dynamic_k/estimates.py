"""Estimates of the parts of a cost, inside a kernel.

They choose which pairs torch is to measure, and never reach a result. They have only correctly
rounded arithmetic, so their errors are the same on any device. A test holds those to the slack.
"""

import triton
import triton.language as tl

from tritonsafe_kernels.rounding import divide, larger, multiply, smaller

LN_2, LOG2_E = tl.constexpr(0.6931471805599453), tl.constexpr(1.4426950408889634)
LN_10 = tl.constexpr(2.302585092994046)

#: The bits of the square root of a half.
ROOT_OF_HALF = tl.constexpr(0x3F3504F3)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    """Of a normal number. It gives about -88 for 0."""
    bits = x.to(tl.int32, bitcast=True)
    exponent = (bits - ROOT_OF_HALF) >> 23
    near_one = (bits - (exponent << 23)).to(tl.float32, bitcast=True)
    t = divide(near_one - 1.0, near_one + 1.0)
    square = multiply(t, t)
    series = multiply(multiply(multiply(square, 2 / 7) + 0.4, square) + 2 / 3, square) + 2.0
    return multiply(t, series) + multiply(exponent.to(tl.float32), LN_2)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """It goes no further than 2^-126 and 2^126."""
    power = smaller(larger(multiply(x, LOG2_E), -126.0), 126.0)
    shifted = power + 12582912.0  # the nearest whole number is now in the lowest bits
    t = multiply(power - (shifted - 12582912.0), LN_2)
    series = multiply(multiply(multiply(t, 1 / 120) + 1 / 24, t) + 1 / 6, t) + 0.5
    scale = (shifted.to(tl.int32, bitcast=True) + 127) << 23
    return multiply(
        multiply(multiply(series, t) + 1.0, t) + 1.0, scale.to(tl.float32, bitcast=True)
    )


@triton.jit
def _surprise(chance: tl.tensor) -> tl.tensor:
    """torch stops at 100. It is NaN for a subnormal or a negative number."""
    return tl.where(chance == 0, 100.0, tl.where(chance > 1.2e-38, -log(chance), float("nan")))


@triton.jit
def class_terms(score: tl.tensor, iou: tl.tensor, SOFT: tl.constexpr) -> tl.tensor:
    """A class's cost if it is not the box's, its cost if it is, and the size of what makes that."""
    if SOFT:
        small = exp(-tl.abs(score))
        chance = divide(tl.where(score < 0, small, 1.0), small + 1.0)
        softplus = larger(score, 0.0) + log(small + 1.0) + multiply(score, 0.0)  # which keeps NaN
        absent, gap = multiply(softplus, multiply(chance, chance)), iou - chance
        entropy = softplus - multiply(score, iou)
        present, size = multiply(entropy, multiply(gap, gap)), softplus + tl.abs(entropy)
    else:
        absent, present = _surprise(1.0 - score), _surprise(score)
        absent, size = absent + multiply(present, 0.0), present
    return absent, present, size


@triton.jit
def distance_cost(
    across: tl.tensor, down: tl.tensor, stride: tl.tensor, radius: tl.tensor
) -> tl.tensor:
    distance = exp(multiply(log(multiply(across, across) + multiply(down, down)), 0.5))
    return exp(multiply(divide(distance, stride) - radius, LN_10))
