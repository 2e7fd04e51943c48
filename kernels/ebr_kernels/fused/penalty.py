"""Turns the sums of all layers into the penalty, the shortfall and the gradient, in one program."""

import triton.language as tl

from ebr_kernels.fused.curves import positive_part
from ebr_kernels.fused.tiles import kernel
from ebr_kernels.spec import SOFTMIN_SHARPNESS

SHARPNESS = tl.constexpr(SOFTMIN_SHARPNESS)


@kernel
def penalty_from_sums(
    sums_ptr: tl.tensor, rules_ptr: tl.tensor,
    value_ptr: tl.tensor, shortfall_ptr: tl.tensor, gradient_ptr: tl.tensor,
    neurons: tl.int32, scale: tl.float32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` and `gradient` are [3, neurons] and `rules` is [6, neurons], all contiguous."""
    total = tl.zeros((BLOCK,), tl.float32)
    total_shortfall = tl.zeros((BLOCK,), tl.float32)
    total_seen = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, neurons, BLOCK):
        at = start + tl.arange(0, BLOCK)
        exists = at < neurons
        strength = tl.load(rules_ptr + at, exists, other=0.0)
        threshold = tl.load(rules_ptr + neurons + at, exists, other=1.0)
        fraction = tl.load(rules_ptr + 2 * neurons + at, exists, other=0.0)
        softmin = tl.load(rules_ptr + 3 * neurons + at, exists, other=0.0)
        revive = tl.load(rules_ptr + 4 * neurons + at, exists, other=0.0)
        two_sided = tl.load(rules_ptr + 5 * neurons + at, exists, other=0.0)
        rows = tl.load(sums_ptr + 2 * neurons + at, exists, other=0.0)
        seen = tl.where(rows > 0, 1.0, 0.0)
        rows = tl.maximum(rows, 1.0)

        required = threshold + fraction * rows
        slack_p = tl.load(sums_ptr + at, exists, other=0.0) / required - 1
        slack_q = (tl.load(sums_ptr + neurons + at, exists, other=0.0) / required - 1) * two_sided
        short_p, short_q = positive_part(-slack_p), positive_part(-slack_q)
        worst = tl.maximum(short_p, short_q, propagate_nan=tl.PropagateNan.ALL)

        weight_p = tl.where(softmin > 0, tl.exp(-slack_p * SHARPNESS), tl.where(slack_p == -worst, 1.0, 0.0))
        weight_q = tl.where(softmin > 0, tl.exp(-slack_q * SHARPNESS), tl.where(slack_q == -worst, 1.0, 0.0))
        weight_q *= two_sided
        weights = weight_p + weight_q + tl.where(worst > 0, softmin, 1.0)
        reward = (weight_p * slack_p + weight_q * slack_q) / weights

        factor = -scale * strength * seen / rows
        slope_p = weight_p / weights * (1 - softmin * SHARPNESS * (slack_p - reward))
        slope_q = weight_q / weights * (1 - softmin * SHARPNESS * (slack_q - reward))
        push = (short_p - short_q) * revive * required / rows
        tl.store(gradient_ptr + at, factor * slope_p, exists)
        tl.store(gradient_ptr + neurons + at, factor * slope_q, exists)
        tl.store(gradient_ptr + 2 * neurons + at, factor * push, exists)
        total += factor * required * reward
        total_shortfall += worst * seen
        total_seen += seen
    tl.store(value_ptr, tl.sum(total))
    tl.store(shortfall_ptr, tl.sum(total_shortfall) / tl.maximum(tl.sum(total_seen), 1.0))
