"""The rules for products with a matrix, to which K-FAC applies. `layer.py` explains the shapes."""

from abc import abstractmethod
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn import functional

from ebr_lightning.fisher.layer import Call, Layer, Use, rule_for, widened
from ebr_lightning.fisher.matrices import product


class Affine(Layer):
    """A layer that multiplies each position's inputs by a matrix."""

    @abstractmethod
    def as_weight(self, matrices: Tensor) -> Tensor:
        """Rearranges (n, G, O, I) as (n, *weight.shape)."""

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        return self.as_weight(g.mT @ a)

    def squares(self, role: str, g: Tensor, summed: bool) -> Tensor:
        _, groups, positions, outputs = g.shape
        inputs = self.weights[role].shape.numel() // (groups * outputs)
        if positions == 1:
            return self.from_squares(role, g.square(), summed)
        if role == "weight" and summed and positions * (inputs + outputs) <= inputs * outputs:
            # |g^T a|^2 = <a a^T, g g^T>, and these T x T matrices are smaller than a gradient.
            return (self._input_overlaps * (g @ g.mT)).sum()
        return super().squares(role, g, summed)

    def from_squares(self, role: str, squared: Tensor, summed: bool) -> Tensor:
        if role == "bias":
            return super().from_squares(role, squared, summed)
        if summed:
            return (self.a.square().sum(-1) * squared.sum(-1)).sum()
        # Each gradient is the outer product of g and a, so its square is that of their squares.
        by_group = (each[:, :, 0].transpose(0, 1) for each in (squared, self.a.square()))
        return self.as_weight(product(*by_group)[None])[0]

    @cached_property
    def _input_overlaps(self) -> Tensor:
        return self.a @ self.a.mT


class Linear(Affine):
    """`F.linear`, whose weight has a row for each output."""

    module_names: ClassVar[tuple[str, ...]] = ("Linear",)

    def input_rows(self, call: Call) -> Tensor:
        return self.gradient_rows(call, widened(call.use.input))

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        return gradient.reshape(call.rows, 1, 1, -1)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices[:, 0]


class Product(Linear):
    """`x @ weight`, as in Hugging Face's `Conv1D`, whose weight has a column for each output."""

    module_names = ("Conv1D",)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices[:, 0].mT


@rule_for(functional.linear)
def _linear(output: Tensor, input: Tensor, weight: Tensor, bias: Any = None, rule: Any = Linear) -> list[Use]:
    is_dense = input.layout == torch.strided and not input.is_nested
    fits = weight.ndim == 2 and (bias is None or bias.shape == output.shape[-1:])
    return [Use(rule, input, weight, bias, row_dims=1)] if is_dense and fits else []


@rule_for(torch.matmul, Tensor.matmul, torch.mm, Tensor.mm)
def _product(output: Tensor, input: Tensor, other: Any = None, **others: Any) -> list[Use]:
    return [] if others else _linear(output, input, other, None, Product)


@rule_for(torch.addmm)
def _product_and_sum(output: Tensor, *operands: Any, **others: Any) -> list[Use]:
    return [] if others or len(operands) != 3 else _linear(output, *operands[1:], operands[0], Product)


class Embedding(Layer):
    """A linear layer on one-hot rows. `a` holds only the index of each row's one."""

    module_names = ("Embedding",)

    def input_rows(self, call: Call) -> Tensor:
        return call.use.input.reshape(-1, 1, 1, 1).long()

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        rows, padding = gradient.reshape(call.rows, 1, 1, -1), call.use.settings["padding_idx"]
        return rows if padding is None else rows * (self.input_rows(call) != padding)

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        gradients = g.new_zeros(len(g), *self.weights["weight"].shape)
        return gradients.scatter_add_(1, a.expand_as(g)[:, 0], g[:, 0])

    def squares(self, role: str, g: Tensor, summed: bool) -> Tensor:
        # Only the rows that a sample looked up have a gradient, so the lookups are summed for each (sample,
        # row) pair that occurs, and no table is formed for each sample.
        shape = self.weights[role].shape
        offsets = shape[0] * torch.arange(self.samples, device=g.device)
        pairs, slots = (self.a.flatten(1) + offsets[:, None]).flatten().unique(return_inverse=True)
        squares = g.new_zeros(len(pairs), shape[1]).index_add_(0, slots, g.flatten(0, 2)).square()
        return squares.sum() if summed else g.new_zeros(shape).index_add_(0, pairs % shape[0], squares)


@rule_for(functional.embedding)
def _embedding(output: Tensor, input: Tensor, weight: Tensor, **options: Any) -> list[Use]:
    padding = options["padding_idx"]
    options["padding_idx"] = None if padding is None else padding % len(weight)
    return [] if options["scale_grad_by_freq"] else [Use(Embedding, input, weight, None, 1, options)]
