"""The rules for the norms of `torch.nn.functional`, each of which normalises, then scales and shifts."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ebr_lightning._core.private import fused_weight_norm
from ebr_lightning.fisher.elementwise import by_channel, by_feature
from ebr_lightning.fisher.layer import RULES, Use, rule_for


@rule_for(functional.layer_norm, functional.rms_norm)
def _layer_norm(_: Any, input: Tensor, shape: Any, weight: Any, eps: Any, **shift: Any) -> list[Use]:
    dims, is_centered = range(-len(shape), 0), "bias" in shift  # RMSNorm takes no bias, and keeps its mean.
    return [
        by_feature(input, weight, shift.get("bias"), len(shape), lambda x: _scaled(x, dims, eps, is_centered))
    ]


@rule_for(functional.group_norm)
def _group_norm(_: Any, input: Tensor, groups: int, weight: Any, bias: Any, eps: float) -> list[Use]:
    def normalise(x: Tensor) -> Tensor:
        return _scaled(x.reshape(len(x), groups, -1), [2], eps).view(x.shape)

    return [by_channel(input, weight, bias, input.ndim - 1, normalise)]


@rule_for(functional.batch_norm, functional.instance_norm)
def _batch_norm(_: Any, input: Tensor, running_mean: Any, running_var: Any, **given: Any) -> list[Use]:
    def normalise(x: Tensor) -> Tensor:
        positions = range(2, x.ndim)
        if given.get("use_input_stats") or given.get("training"):
            return _scaled(x, [0, *positions] if given.get("training") else positions, given["eps"])
        mean, variance = (
            each.to(x.dtype).view(-1, *[1] * len(positions)) for each in (running_mean, running_var)
        )
        return (x - mean) / (variance + given["eps"]).sqrt()

    return [by_channel(input, given["weight"], given["bias"], input.ndim - 1, normalise)]


def _scaled(x: Tensor, dims: Iterable[int], eps: float | None, is_centered: bool = True) -> Tensor:
    """`x` with a mean square of 1 over `dims`, and if `is_centered` with a mean of 0."""
    dims, eps = tuple(dims), torch.finfo(x.dtype).eps if eps is None else eps
    x = x - x.mean(dims, keepdim=True) if is_centered else x
    return x * (x.square().mean(dims, keepdim=True) + eps).rsqrt()


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    """Replaces the fused kernel, which saves the norms as constants and has a wrong second derivative."""
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


class PlainNorms(TorchFunctionMode):
    """Inside, norms are computed from elementary operations, and so have derivatives of every order.

    PyTorch's own kernels save their statistics as constants, so their third derivatives are silently wrong.
    """

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if RULES.get(func) not in (_layer_norm, _group_norm, _batch_norm):
            return (weight_norm if func is fused_weight_norm else func)(*args, **(kwargs or {}))
        (use,) = RULES[func](None, *args, **kwargs)
        output = use.settings.normalise(use.input)
        positions = [1] * (-1 - use.settings.dims[-1])  # The dimensions after those that the weight spans.
        if use.weight is not None:
            output = output * use.weight.view(*use.weight.shape, *positions)
        return output if use.bias is None else output + use.bias.view(*use.bias.shape, *positions)
