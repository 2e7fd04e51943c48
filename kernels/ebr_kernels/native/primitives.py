"""The primitives of `ebr_kernels.maths` on float32 vectors, each good to a few units in the last place.

The coefficients are minimax fits of the relative error, from the lowest power up.
"""

import math
from collections.abc import Sequence

from ebr_kernels.native.vectors import DOUBLE, FLOAT, INT, LANES, Value, where

# tanh(x) / x, as a ratio of polynomials in x^2, for |x| up to 9. From about there, tanh rounds to 1.
_TANH_ABOVE = 1, 0.133839801, 0.00349899568, 2.06612549e-05, 1.34198119e-08
_TANH_BELOW = 1, 0.46717301, 0.0258902051, 0.000329103757, 7.80472533e-07
# A closer fit of the same ratio, to be evaluated in float64, for |x| up to 9.1.
_PRECISE_ABOVE = (
    1, 0.145530150906144, 0.00505618462000021, 6.10921255383355e-05,
    2.71332058123238e-07, 3.69686694157871e-10, 6.85137881489787e-14,
)  # fmt: skip
_PRECISE_BELOW = (
    1, 0.478863484239131, 0.031344012700635, 0.000628885761187299,
    4.63582365296833e-06, 1.18979108197944e-08, 7.28203002797614e-12,
)  # fmt: skip
# (expm1(r) - r) / r^2, for |r| up to log(2) / 2.
_EXPM1 = 0.49999997, 0.166665435, 0.0416672006, 0.00836652145, 0.00138825283
# normal_cdf(-x) exp(x^2 / 2) / t, in t = 1 / (1 + x / 4), for x from 0.
_NORMAL_TAIL = 0.0985498726, 0.114577919, 0.0163195115, 0.296813667, -0.282818377, 0.349960178, -0.0934027657

_LOG_2_HEAD = 355 / 512  # This is log(2) to so few bits that its multiples are exact.
# Adding this to a float32 rounds it to a whole number, which lands in the low bits with the exponent's bias.
_ROUNDER = 1.5 * 2**23 + 127
_SQRT_HALF_BITS = 0x3F3504F3


def abs(x: Value) -> Value:
    return x.call(f"llvm.fabs.v{LANES}f32", x.ir.type, x.ir)


def at_least(x: Value, bound: Value | float) -> Value:
    return where(x < bound, bound, x)


def at_most(x: Value, bound: Value | float) -> Value:
    return where(x > bound, bound, x)


def reciprocal(x: Value) -> Value:
    return 1 / x


def tanh(x: Value) -> Value:
    square = at_most(x * x, 81.0)
    return at_least(
        at_most(x * _polynomial(square, _TANH_ABOVE) / _polynomial(square, _TANH_BELOW), 1.0), -1.0
    )


def precise_tanh(x: Value) -> Value:
    """Correctly rounded for almost all `x`, as PyTorch's is. Near 1, `1 - tanh(x)^2` magnifies any error."""
    x = at_least(at_most(x, 9.1), -9.1).cast("fpext", DOUBLE)
    return (x * _polynomial(x * x, _PRECISE_ABOVE) / _polynomial(x * x, _PRECISE_BELOW)).cast(
        "fptrunc", FLOAT
    )


def exp(x: Value) -> Value:
    power, rest = _exp_parts(x)
    return power * (rest + 1)


def expm1(x: Value) -> Value:
    power, rest = _exp_parts(x)
    return power * rest + (power - 1)


def sigmoid(x: Value) -> Value:
    return 1 / (1 + exp(-x))


def log1p(x: Value) -> Value:
    """For finite `x` above -1."""
    total = 1 + x
    bits = total.cast("bitcast", INT)
    exponent = (bits - _SQRT_HALF_BITS) >> 23
    mantissa = (bits - (exponent << 23)).cast("bitcast", FLOAT)
    ratio = (mantissa - 1) / (mantissa + 1)
    log_mantissa = ratio * _polynomial(ratio * ratio, [2 / odd for odd in (1, 3, 5, 7, 9)])  # 2 atanh(ratio)
    lost_in_total = (x - (total - 1)) / total
    return exponent.cast("sitofp", FLOAT) * math.log(2) + (log_mantissa + lost_in_total)


def normal_cdf(x: Value) -> Value:
    t = 1 / (abs(x) * 0.25 + 1)
    tail = t * _polynomial(t, _NORMAL_TAIL) * exp(x * x * -0.5)
    return where(x > 0, 1 - tail, tail)


def _exp_parts(x: Value) -> tuple[Value, Value]:
    """A power of two and a rest, with `exp(x) = power * (1 + rest)`. The power may be 0 or infinite."""
    x = at_most(at_least(x, -88.0), 89.0)
    shifted = x * math.log2(math.e) + _ROUNDER
    whole = shifted - _ROUNDER
    r = x - whole * _LOG_2_HEAD - whole * (math.log(2) - _LOG_2_HEAD)
    return (shifted.cast("bitcast", INT) << 23).cast("bitcast", FLOAT), r * r * _polynomial(r, _EXPM1) + r


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    result = x.like(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = result * x + coefficient
    return result
