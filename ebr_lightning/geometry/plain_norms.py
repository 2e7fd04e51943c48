"""Normalisation from elementary operations.

PyTorch's own kernels save their statistics as constants, so their third derivatives are silently wrong.
"""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ebr_lightning._core.private import fused_weight_norm
from ebr_lightning.fisher.unfused import weight_norm


class PlainNorms(TorchFunctionMode):
    """Inside, the norms of `torch.nn.functional` have derivatives of every order."""

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        if func not in _NORMS:
            return (weight_norm if func is fused_weight_norm else func)(*args, **(kwargs or {}))
        bound = inspect.signature(func).bind(*args, **(kwargs or {}))
        bound.apply_defaults()
        given = bound.arguments
        if not given.get("training", given.get("use_input_stats", True)):  # Running statistics are constants.
            spread = (_by_channel(given["running_var"], given["input"]) + given["eps"]).sqrt()
            y = (given["input"] - _by_channel(given["running_mean"], given["input"])) / spread
        else:
            y = _NORMS[func](given["input"], given)
        scale, shift = (
            each if each is None or "normalized_shape" in given else _by_channel(each, y)
            for each in (given["weight"], given.get("bias"))
        )
        y = y if scale is None else y * scale
        return y if shift is None else y + shift


def _by_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.ndim - 2))


def _normalised(x: Tensor, dims: Iterable[int], eps: float | None, center: bool = True) -> Tensor:
    dims = tuple(dims)
    x = x - x.mean(dims, keepdim=True) if center else x
    return (
        x * (x.square().mean(dims, keepdim=True) + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    )


def _last(given: dict[str, Any]) -> range:
    return range(-len(given["normalized_shape"]), 0)


_NORMS: dict[Callable[..., Tensor], Callable[[Tensor, dict[str, Any]], Tensor]] = {
    functional.layer_norm: lambda x, given: _normalised(x, _last(given), given["eps"]),
    functional.rms_norm: lambda x, given: _normalised(x, _last(given), given["eps"], center=False),
    functional.batch_norm: lambda x, given: _normalised(x, [0, *range(2, x.ndim)], given["eps"]),
    functional.instance_norm: lambda x, given: _normalised(x, range(2, x.ndim), given["eps"]),
    functional.group_norm: lambda x, given: _normalised(
        x.reshape(len(x), given["num_groups"], -1), [2], given["eps"]
    ).view_as(x),
}
