"""The primitives of `ebr_kernels.maths` in Triton, good to the rounding of float32."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


# Triton's interpreter swaps the built-ins inside `tl` while a kernel runs, so they cannot be aliased.
@triton.jit
def where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, y)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def rough_exp(x: tl.tensor) -> tl.tensor:
    # Rounding the product costs up to |x| units in the last place, as it does in `tl.exp` on a GPU.
    return tl.exp2(x * LOG2_E)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    # Whole powers of two are split off first, so that `rough_exp` sees only a small rest. log(2) is
    # subtracted in two parts, the first of which has so few bits that its product is exact.
    twos = tl.floor(at_least(x * LOG2_E, -200.0))
    return tl.exp2(twos) * rough_exp(x - twos * 0.693359375 + twos * 2.1219444e-4)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + rough_exp(-x))


@triton.jit
def at_least(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where the Taylor series is exact to rounding.
    series = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))
    return tl.where(tl.abs(x) < 0.25, x + x * x * series, rough_exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The second term puts back what rounding the sum lost. It is tiny, so a rough division will do.
    total = 1 + x
    return tl.log(total) + (x - (total - 1)) * tl.rsqrt(total * total)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 0.09, x + x * square * series, 2 * sigmoid(2 * x) - 1)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    # A minimax fit to log2 of the tail beyond |x|. It falls without end, and is off by at most 1e-7.
    size = tl.abs(x)
    high = -2.507164e-4 + size * (-1.3685988e-4 + size * (2.8601715e-5 + size * -1.9062585e-6))
    fit = -1.1511077 + size * (-0.45918226 + size * (-0.05258541 + size * (7.2034677e-3 + size * high)))
    tail = tl.exp2(size * fit - 1)
    return tl.where(x < 0, tail, 1 - tail)
