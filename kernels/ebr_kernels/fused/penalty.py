"""Turns the sums of all layers into the penalty, the shortfall and the gradient, in one program."""

import triton.language as tl

from ebr_kernels import maths


def penalty_from_sums(
    sums_ptr: tl.tensor, rules_ptr: tl.tensor, scale_ptr: tl.tensor,
    value_ptr: tl.tensor, shortfall_ptr: tl.tensor, gradient_ptr: tl.tensor,
    neurons: tl.int32, scale: tl.float32, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`sums` and `gradient` are [3, neurons] and `rules` is [6, neurons], all contiguous."""
    if scale_ptr is not None:
        scale = tl.load(scale_ptr)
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
        positive = tl.load(sums_ptr + at, exists, other=0.0)
        negative = tl.load(sums_ptr + neurons + at, exists, other=0.0)
        value, shortfall, seen, slope_p, slope_q, push = maths.neuron_penalty(
            positive, negative, rows, strength * scale, threshold, fraction, softmin, revive, two_sided
        )
        tl.store(gradient_ptr + at, slope_p, exists)
        tl.store(gradient_ptr + neurons + at, slope_q, exists)
        tl.store(gradient_ptr + 2 * neurons + at, push, exists)
        total += value
        total_shortfall += shortfall
        total_seen += seen
    tl.store(value_ptr, tl.sum(total))
    tl.store(shortfall_ptr, tl.sum(total_shortfall) / tl.maximum(tl.sum(total_seen), 1.0))
