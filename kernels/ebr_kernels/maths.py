"""The elementwise maths, once: activations, evidence curves, the penalty of a neuron, and their derivatives.

As written, these functions run on PyTorch tensors. `bind` makes copies that run on another back end's
primitives. Triton compiles their source, so they keep to its subset of Python: branches test only the
arguments in capitals, each function returns once, and a named constant stands to the right of its operator.
"""

from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from torch import Tensor

from ebr_kernels import primitives as ops

SOFTMIN_SHARPNESS = 0.95  # the paper weighs each slack v by exp(-SOFTMIN_SHARPNESS * v / threshold)
NORMAL_PEAK = 0.3989422804014327  # 1 / sqrt(2 pi)
GELU_LINEAR = 1.5957691216057308  # 2 sqrt(2 / pi)
GELU_CUBIC = 0.07135481627260025  # 0.044715 GELU_LINEAR
SELU_SCALE = 1.0507009873554805
SELU_FLOOR = 1.7580993408473766  # the scale times alpha
SOFTPLUS_LINEAR_FROM = 20.0


def activate(z: Tensor, parameter: float, NAME: str) -> Tensor:
    """The activation's output. NAME and `parameter` are the fields of `Activation`."""
    if NAME == "tanh":
        y = ops.tanh(z)
    elif NAME == "sigmoid":
        y = ops.sigmoid(z)
    elif NAME == "relu":
        y = ops.at_least(z, 0.0)
    elif NAME == "leaky_relu":
        y = ops.where(z > 0, z, z * parameter)
    elif NAME == "relu6":
        y = clamp(z, 0.0, 6.0)
    elif NAME == "hardtanh":
        y = clamp(z, -1.0, 1.0)
    elif NAME == "hardsigmoid":
        y = gate(z, "hardswish")
    elif NAME == "softsign":
        y = squash(z, "softsign")
    elif NAME == "elu":
        y = ops.where(z > 0, z, ops.expm1(ops.at_most(z, 0.0)) * parameter)
    elif NAME == "celu":
        y = ops.where(z > 0, z, ops.expm1(ops.at_most(z, 0.0) * (1 / parameter)) * parameter)
    elif NAME == "selu":
        y = ops.where(z > 0, z * SELU_SCALE, ops.expm1(ops.at_most(z, 0.0)) * SELU_FLOOR)
    elif NAME == "softplus":
        curved = ops.log1p(ops.exp(ops.at_most(z * parameter, SOFTPLUS_LINEAR_FROM))) * (1 / parameter)
        y = ops.where(z * parameter > SOFTPLUS_LINEAR_FROM, z, curved)
    else:
        y = z * gate(z, NAME)
    return y


def gate(z: Tensor, NAME: str) -> Tensor:
    """GELU, SiLU, Mish and Hardswish are `z * gate(z)`."""
    if NAME == "gelu":
        value = ops.normal_cdf(z)
    elif NAME == "gelu_tanh":
        value = ops.sigmoid(z * (z * z * GELU_CUBIC + GELU_LINEAR))
    elif NAME == "mish":  # tanh(softplus(z)), from one exponential
        growth = ops.exp(ops.at_most(z, SOFTPLUS_LINEAR_FROM))
        value = growth * (growth + 2) * ops.reciprocal(growth * (growth + 2) + 2)
    elif NAME == "hardswish":
        value = clamp(z + 3, 0.0, 6.0) * (1 / 6)
    else:
        value = ops.sigmoid(z)
    return value


def through_activation(grad: Tensor, saved: Tensor, parameter: float, NAME: str) -> Tensor:
    """`grad` times the derivative. `saved` is the output for tanh and sigmoid, else the input."""
    if NAME == "tanh":
        grad = through_squash(grad, saved, "tanh")
    elif NAME == "sigmoid":
        grad = grad * (saved * (1 - saved))
    elif NAME == "relu":
        grad = ops.where(saved <= 0, 0.0, grad)
    elif NAME == "leaky_relu":
        grad = ops.where(saved > 0, grad, grad * parameter)
    elif NAME == "relu6":
        grad = ops.where((saved <= 0) | (saved >= 6), 0.0, grad)
    elif NAME == "hardtanh":
        grad = through_squash(grad, saved, "clamp")
    elif NAME == "hardsigmoid":
        grad = ops.where(ops.abs(saved) >= 3, 0.0, grad * (1 / 6))
    elif NAME == "hardswish":
        grad = ops.where(saved <= -3, 0.0, ops.where(saved >= 3, grad, grad * (saved * (1 / 3) + 0.5)))
    elif NAME == "softsign":
        grad = through_squash(grad, squash(saved, "softsign"), "softsign")
    elif NAME == "elu":
        grad = grad * ops.where(saved > 0, 1.0, ops.exp(ops.at_most(saved, 0.0)) * parameter)
    elif NAME == "celu":
        grad = grad * ops.exp(ops.at_most(saved, 0.0) * (1 / parameter))
    elif NAME == "selu":
        grad = grad * ops.where(saved > 0, SELU_SCALE, ops.exp(ops.at_most(saved, 0.0)) * SELU_FLOOR)
    elif NAME == "softplus":
        grad = grad * ops.sigmoid(saved * parameter)
    else:
        value = gate(saved, NAME)
        grad = grad * (value + saved * gate_slope(saved, value, NAME))
    return grad


def gate_slope(z: Tensor, value: Tensor, NAME: str) -> Tensor:
    """The derivative of `gate` at `z`, where its value is `value`."""
    if NAME == "gelu":
        slope = ops.exp(z * z * -0.5) * NORMAL_PEAK
    elif NAME == "gelu_tanh":
        slope = value * (1 - value) * (3 * z * z * GELU_CUBIC + GELU_LINEAR)
    elif NAME == "mish":
        growth = ops.exp(ops.at_most(z, SOFTPLUS_LINEAR_FROM))
        share = ops.reciprocal(growth * (growth + 2) + 2)  # 1 - value**2 would cancel for large z
        slope = ops.where(z > SOFTPLUS_LINEAR_FROM, 0.0, 4 * (growth * share) * ((growth + 1) * share))
    else:
        slope = value * (1 - value)
    return slope


def clamp(x: Tensor, low: float, high: float) -> Tensor:
    return ops.at_most(ops.at_least(x, low), high)


def squash(x: Tensor, CURVE: str) -> Tensor:
    if CURVE == "tanh":
        x = ops.tanh(x)
    elif CURVE == "softsign":
        x = x / (1 + ops.abs(x))
    elif CURVE == "clamp":
        x = clamp(x, -1.0, 1.0)
    return x


def through_squash(grad: Tensor, evidence: Tensor, CURVE: str) -> Tensor:
    """`grad` times the derivative of `squash`, at the point where its output is `evidence`."""
    if CURVE == "tanh":
        grad = grad * (1 - evidence * evidence)
    elif CURVE == "softsign":
        grad = grad * ((1 - ops.abs(evidence)) * (1 - ops.abs(evidence)))
    elif CURVE == "clamp":
        grad = ops.where(ops.abs(evidence) >= 1, 0.0, grad)
    return grad


def evidence_of(saved: Tensor, gain: float, center: float, CURVE: str, ACTIVATION: str) -> Tensor:
    """Each element's signed evidence.

    `saved` is as in `through_activation`. ACTIVATION is "none" if the pass computes no activation.
    """
    if ACTIVATION == "tanh":
        evidence = saved
    elif ACTIVATION == "sigmoid":
        evidence = 2 * saved - 1
    elif ACTIVATION == "none" or ACTIVATION == "hardsigmoid":
        evidence = squash((saved - center) * gain, CURVE)
    else:
        evidence = squash(saved, CURVE)
    return evidence


def row_gradient(
    evidence: Tensor, if_positive: Tensor, if_negative: Tensor, push: Tensor, CURVE: str
) -> Tensor:
    """The penalty's gradient for one row, from its neuron's slope on each side and its revival."""
    slope = ops.where(evidence > 0, if_positive, ops.where(evidence < 0, if_negative, 0.0))
    return through_squash(slope, evidence, CURVE) + push


def neuron_penalty(
    positive: Tensor, negative: Tensor, rows: Tensor,
    strength: Tensor, threshold: Tensor, fraction: Tensor, softmin: Tensor, revive: Tensor, two_sided: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Takes a neuron's three sums and the fields of its `Rule`.

    Returns its penalty, its shortfall, 1 if it has rows, the penalty's slopes in the positive and in the
    negative sum, and the revival that is added to each row's gradient.
    """
    seen = ops.where(rows > 0, 1.0, 0.0)
    rows = ops.at_least(rows, 1.0)
    required = threshold + fraction * rows
    # In units of the threshold, slack is at least -1, so the exponential cannot overflow.
    slack_p, slack_q = positive / required - 1, (negative / required - 1) * two_sided
    short_p, short_q = ops.at_least(-slack_p, 0.0), ops.at_least(-slack_q, 0.0)
    worst = ops.at_least(short_p, short_q)

    # The reward is the minimum of both slacks and 0, as a weighted mean. Softmin gives the 0 a weight of 1.
    weight_p = minimum_weight(slack_p, worst, softmin)
    weight_q = minimum_weight(slack_q, worst, softmin) * two_sided
    weights = weight_p + weight_q + ops.where(worst > 0, softmin, 1.0)
    reward = (weight_p * slack_p + weight_q * slack_q) / weights
    slope_p = weight_p / weights * (1 - softmin * SOFTMIN_SHARPNESS * (slack_p - reward))
    slope_q = weight_q / weights * (1 - softmin * SOFTMIN_SHARPNESS * (slack_q - reward))
    push = (short_p - short_q) * revive * required / rows

    factor = -strength * seen / rows
    return factor * required * reward, worst * seen, seen, factor * slope_p, factor * slope_q, factor * push


def minimum_weight(slack: Tensor, worst: Tensor, softmin: Tensor) -> Tensor:
    """A slack's weight in the mean. For the hard minimum, that is 1 for the lowest and 0 for the others."""
    return ops.where(softmin > 0, ops.exp(-slack * SOFTMIN_SHARPNESS), ops.where(slack == -worst, 1.0, 0.0))


def bind(
    primitives: Any, function: Callable = lambda f: f, constant: Callable = float, **names: object
) -> Any:
    """A copy of this module that runs on other `primitives`.

    `function` wraps each function, as `triton.jit` does, and `constant` each number. `names` become globals.
    """
    bound = ModuleType(f"{__name__}.bound")
    scope = vars(bound)
    scope.update(names, ops=primitives)
    for name, value in globals().items():
        if isinstance(value, float):
            scope[name] = constant(value)
        elif isinstance(value, FunctionType) and value is not bind:
            scope[name] = function(FunctionType(value.__code__, scope))
    return bound
