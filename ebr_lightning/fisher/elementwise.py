"""The rule for weights that scale or shift each feature: those of norms, gains and learned tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ebr_lightning.fisher.layer import Call, Layer, Use, rule_for, widened


class Features(NamedTuple):
    """The settings of an elementwise `Use`."""

    dims: tuple[int, ...]
    """The dimensions of the output along which the weight varies, counted from the end."""
    normalise: Callable[[Tensor], Tensor] = lambda input: input
    """Turns the input into what the weight multiplies."""


class Elementwise(Layer):
    """`normalise(input) * weight + bias`, where either parameter may be missing."""

    def input_rows(self, call: Call) -> Tensor:
        return self.gradient_rows(
            call, call.use.settings.normalise(widened(call.use.input)).expand(call.shape)
        )

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        dims = call.use.settings.dims
        features = gradient.movedim(dims, tuple(range(-len(dims), 0)))
        return features.reshape(call.rows, 1, -1, features.shape[features.ndim - len(dims) :].numel())

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        return (a * g).sum(2).reshape(len(g), *self.weights["weight"].shape)


def by_feature(input: Any, weight: Any, bias: Any, row_dims: int, *normalise: Any) -> Use:
    """The use of weights that span the last `row_dims` dimensions, as LayerNorm's do."""
    return Use(Elementwise, input, weight, bias, row_dims, Features(tuple(range(-row_dims, 0)), *normalise))


def by_channel(input: Any, weight: Any, bias: Any, row_dims: int, *normalise: Any) -> Use:
    """The use of weights that span only the first of the last `row_dims` dimensions, as BatchNorm's do."""
    return Use(Elementwise, input, weight, bias, row_dims, Features((-row_dims,), *normalise))


@rule_for(torch.mul, Tensor.mul)
def _scale(output: Tensor, input: Any, other: Any, **others: Any) -> list[Use]:
    pairs = (
        [(input, other), (other, input)] if isinstance(input, Tensor) and isinstance(other, Tensor) else []
    )
    return [use for x, weight in pairs for use in _broadcast(output, weight, input=x, weight=weight)]


@rule_for(torch.add, Tensor.add, Tensor.add_)
def _shift(output: Tensor, *terms: Any, **others: Any) -> list[Use]:
    is_plain = len(terms) == 2 and not others
    return [use for term in terms if is_plain for use in _broadcast(output, term, bias=term)]


@rule_for(Tensor.expand, Tensor.expand_as, Tensor.repeat)
def _copies(output: Tensor, token: Tensor, *sizes: Any, **others: Any) -> list[Use]:
    """A learned token that is copied for each sample acts as a bias added to zeros."""
    return _broadcast(output, token, bias=token)


def _broadcast(
    output: Tensor, operand: Any, input: Any = None, weight: Any = None, bias: Any = None
) -> list[Use]:
    """The use of `operand` if it is broadcast to fill `output`, and otherwise none."""
    if not isinstance(operand, Tensor) or operand.is_nested or output.is_nested:
        return []
    dims = tuple(dim for dim in range(-operand.ndim, 0) if operand.shape[dim] > 1)
    if operand.numel() >= output.numel() or any(operand.shape[dim] != output.shape[dim] for dim in dims):
        return []
    return [Use(Elementwise, input, weight, bias, -min(dims, default=0), Features(dims))]
