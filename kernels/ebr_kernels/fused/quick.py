"""The primitives for 16-bit tensors on NVIDIA GPUs, good to the 11 bits that a 16-bit float holds.

A 16-bit tensor loads in half the time, so a kernel may spend only half the instructions on it if memory is to
set its speed. These therefore use the hardware's approximations.
"""

import triton
import triton.language as tl

from ebr_kernels.fused import precise

abs, exp, where = precise.abs, precise.rough_exp, precise.where
at_least, at_most = precise.at_least, precise.at_most


@triton.jit
def instruction(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    return tl.inline_asm_elementwise(NAME + ".f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return instruction(x, "tanh.approx")


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    return instruction(x, "rcp.approx.ftz")


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    # Computing this from tanh would be quicker, but tanh's error near -1 would swamp a small result.
    return reciprocal(1 + exp(-x))


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 2e-3, x + x * x * 0.5, exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 1e-2, x - x * x * 0.5, instruction(1 + x, "lg2.approx.ftz") * 0.6931471805599453)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    # This is the precise fit at a lower degree. Up to |x| = 4, the tail's relative error is below 1.3e-4.
    size = tl.abs(x)
    fit = -1.1500878 + size * (
        -0.46248835 + size * (-0.049338374 + size * (6.136411e-3 + size * -3.5097884e-4))
    )
    tail = tl.exp2(size * fit - 1)
    return tl.where(x < 0, tail, 1 - tail)
