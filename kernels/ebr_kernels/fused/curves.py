"""Elementwise float32 maths: the activations, the evidence curves, and their derivatives."""

import triton
import triton.language as tl

SQRT_HALF = tl.constexpr(0.7071067811865476)
NORMAL_PEAK = tl.constexpr(0.3989422804014327)  # 1 / sqrt(2 pi)
GELU_LINEAR = tl.constexpr(1.5957691216057308)  # 2 sqrt(2 / pi)
GELU_CUBIC = tl.constexpr(0.07135481627260025)  # 0.044715 GELU_LINEAR


@triton.jit
def positive_part(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def tanh(x: tl.tensor, HARDWARE_TANH: tl.constexpr) -> tl.tensor:
    if HARDWARE_TANH:
        # One instruction with 11 good bits, as many as a 16-bit float holds.
        result = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1)
    else:
        # The exponential form cancels near zero, where the Taylor series is exact to rounding.
        square = x * x
        series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
        result = tl.where(square < 0.09, x + x * square * series, 2 * tl.sigmoid(2 * x) - 1)
    return result


@triton.jit
def activate(
    z: tl.tensor, negative_slope: tl.tensor, NAME: tl.constexpr, HARDWARE_TANH: tl.constexpr
) -> tl.tensor:
    if NAME == "tanh":
        y = tanh(z, HARDWARE_TANH)
    elif NAME == "sigmoid":
        y = tl.sigmoid(z)
    elif NAME == "relu":
        y = positive_part(z)
    elif NAME == "leaky_relu":
        y = tl.where(z > 0, z, z * negative_slope)
    else:
        y = z * gate(z, NAME)
    return y


@triton.jit
def gate(z: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """GELU and SiLU are `z * gate(z)`."""
    if NAME == "gelu":
        value = 0.5 + 0.5 * tl.erf(z * SQRT_HALF)
    elif NAME == "gelu_tanh":
        value = tl.sigmoid(z * (z * z * GELU_CUBIC + GELU_LINEAR))
    else:
        value = tl.sigmoid(z)
    return value


@triton.jit
def through_activation(
    grad: tl.tensor, saved: tl.tensor, negative_slope: tl.tensor, NAME: tl.constexpr
) -> tl.tensor:
    """`grad` times the derivative. `saved` is the output for tanh and sigmoid, else the input."""
    if NAME == "tanh":
        grad *= 1 - saved * saved
    elif NAME == "sigmoid":
        grad *= saved * (1 - saved)
    elif NAME == "relu":
        grad = tl.where(saved <= 0, 0.0, grad)
    elif NAME == "leaky_relu":
        grad = tl.where(saved > 0, grad, grad * negative_slope)
    else:
        value = gate(saved, NAME)
        if NAME == "gelu":
            gate_slope = tl.exp(-0.5 * saved * saved) * NORMAL_PEAK
        elif NAME == "gelu_tanh":
            gate_slope = value * (1 - value) * (3 * saved * saved * GELU_CUBIC + GELU_LINEAR)
        else:
            gate_slope = value * (1 - value)
        grad *= value + saved * gate_slope
    return grad


@triton.jit
def evidence_of(
    saved: tl.tensor,
    gain: tl.tensor,
    center: tl.tensor,
    CURVE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    HARDWARE_TANH: tl.constexpr,
) -> tl.tensor:
    if ACTIVATION == "tanh":
        evidence = saved
    elif ACTIVATION == "sigmoid":
        evidence = 2 * saved - 1
    elif ACTIVATION != "none":
        evidence = tanh(saved, HARDWARE_TANH)
    else:
        evidence = (saved - center) * gain
        if CURVE == "tanh":
            evidence = tanh(evidence, HARDWARE_TANH)
        elif CURVE == "softsign":
            evidence /= 1 + tl.abs(evidence)
        elif CURVE == "clamp":
            evidence = tl.clamp(evidence, -1.0, 1.0, propagate_nan=tl.PropagateNan.ALL)
    return evidence


@triton.jit
def through_curve(grad: tl.tensor, evidence: tl.tensor, CURVE: tl.constexpr) -> tl.tensor:
    if CURVE == "tanh":
        grad *= 1 - evidence * evidence
    elif CURVE == "softsign":
        grad *= (1 - tl.abs(evidence)) * (1 - tl.abs(evidence))
    elif CURVE == "clamp":
        grad = tl.where(tl.abs(evidence) >= 1, 0.0, grad)
    return grad
