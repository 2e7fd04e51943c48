"""The primitives that `maths` is written in, for PyTorch. Each other back end supplies the same names."""

import math

import torch
from torch import Tensor, abs, exp, expm1, log1p, reciprocal, sigmoid, tanh, where

__all__ = [
    "abs",
    "at_least",
    "at_most",
    "exp",
    "expm1",
    "log1p",
    "normal_cdf",
    "reciprocal",
    "sigmoid",
    "tanh",
    "where",
]


def at_least(x: Tensor, bound: Tensor | float) -> Tensor:
    """The larger of the two. A NaN in `x` stays."""
    return x.clamp_min(bound)


def at_most(x: Tensor, bound: Tensor | float) -> Tensor:
    """The smaller of the two. A NaN in `x` stays."""
    return x.clamp_max(bound)


def normal_cdf(x: Tensor) -> Tensor:
    return torch.erf(x * math.sqrt(0.5)) * 0.5 + 0.5
