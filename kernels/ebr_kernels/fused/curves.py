"""Triton's float32 primitives, and `ebr_kernels.maths` bound to them."""

from types import ModuleType
from typing import Any

import triton
import triton.language as tl

from ebr_kernels.maths import bind


@triton.jit
def where(condition: tl.tensor, x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.where(condition, x, y)


@triton.jit
def absolute(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def at_least(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    series = 1 / 2 + x * (1 / 6 + x * (1 / 24 + x * (1 / 120 + x * (1 / 720))))
    return tl.where(tl.abs(x) < 0.25, x + x * x * series, tl.exp(x) - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    # The second term puts back what rounding the sum lost.
    total = 1 + x
    return tl.log(total) + (x - (total - 1)) / total


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x)


@triton.jit
def normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    # The exponential form cancels near zero, where the Taylor series is exact to rounding.
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    return tl.where(square < 0.09, x + x * square * series, 2 * tl.sigmoid(2 * x) - 1)


@triton.jit
def hardware_tanh(x: tl.tensor) -> tl.tensor:
    # One instruction with 11 good bits, as many as a 16-bit float holds.
    return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)


def _bound(tanh: Any) -> Any:
    ops = ModuleType("ops")
    vars(ops).update(where=where, abs=absolute, at_least=at_least, at_most=at_most, exp=exp, expm1=expm1)
    vars(ops).update(log1p=log1p, sigmoid=sigmoid, normal_cdf=normal_cdf, tanh=tanh)
    # Triton looks up the names in annotations, and its interpreter looks for `tl`.
    return bind(ops, triton.jit, tl.constexpr, Tensor=tl.tensor, str=tl.constexpr, tl=tl)


maths, half_maths = _bound(tanh), _bound(hardware_tanh)


@triton.jit
def positive_part(x: tl.tensor) -> tl.tensor:
    return at_least(x, 0.0)


@triton.jit
def activate(
    z: tl.tensor, parameter: tl.tensor, NAME: tl.constexpr, HARDWARE_TANH: tl.constexpr
) -> tl.tensor:
    return half_maths.activate(z, parameter, NAME) if HARDWARE_TANH else maths.activate(z, parameter, NAME)


@triton.jit
def evidence_of(
    saved: tl.tensor, gain: tl.tensor, center: tl.tensor,
    CURVE: tl.constexpr, ACTIVATION: tl.constexpr, HARDWARE_TANH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if HARDWARE_TANH:
        evidence = half_maths.evidence_of(saved, gain, center, CURVE, ACTIVATION)
    else:
        evidence = maths.evidence_of(saved, gain, center, CURVE, ACTIVATION)
    return evidence
