"""One small rule for each type of layer. `layer.py` explains the shapes."""

import itertools
from abc import abstractmethod
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ebr_lightning.fisher.layer import Layer, parts, rule_for, total, widened


class Affine(Layer):
    """A layer that multiplies each position's inputs by a matrix, so that K-FAC applies."""

    @staticmethod
    @abstractmethod
    def sizes(module: Any) -> tuple[int, int, int]:
        """G, I and O."""

    @abstractmethod
    def as_weight(self, matrices: Tensor) -> Tensor:
        """(n, G, I, O) as (n, *weight.shape)."""

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        return self.as_weight(a.mT @ g)

    def squares(self, role: str, g: Tensor) -> Tensor:
        if role == "bias" or g.shape[2] > 1:
            return super().squares(role, g)
        a, g = self.a.transpose(0, 2), g.transpose(0, 2)
        return self.weight_gradients(a.square(), g.square())[0]

    def trace(self, role: str, g: Tensor) -> Tensor:
        if role == "bias":
            return super().trace(role, g)
        positions, (_, inputs, outputs) = g.shape[2], self.sizes(self.module)
        if positions * (inputs + outputs) <= inputs * outputs or positions == 1:
            # |a^T g|^2 = <a a^T, g g^T>, and these T x T matrices are smaller than a gradient.
            return (self._input_overlaps * _overlaps(g)).sum()
        slices = parts(self.samples, self.parameters[role].numel())
        return total(self.per_example(role, g, part).square().sum() for part in slices)

    @cached_property
    def _input_overlaps(self) -> Tensor:
        return _overlaps(self.a)


def _overlaps(rows: Tensor) -> Tensor:
    return rows.square().sum(-1, keepdim=True) if rows.shape[2] == 1 else rows @ rows.mT


@rule_for(nn.Linear)
class Linear(Affine):
    @staticmethod
    def sizes(module: Any) -> tuple[int, int, int]:
        return 1, module.in_features, module.out_features

    @staticmethod
    def row_shape(module: Any, output_shape: torch.Size) -> torch.Size:
        return output_shape[:-1]

    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        return _last_dimension_rows(input, self.samples)

    def arrange_gradient(self, gradient: Tensor) -> Tensor:
        return _last_dimension_rows(gradient, self.samples)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices[:, 0].mT


@rule_for("transformers.pytorch_utils.Conv1D")
class TransposedLinear(Linear):
    @staticmethod
    def sizes(module: Any) -> tuple[int, int, int]:
        return 1, module.nx, module.nf

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices[:, 0]


@rule_for(nn.Conv1d, nn.Conv2d, nn.Conv3d)
class Convolution(Affine):
    """I runs over (*kernel, channels): with the channels last, patches are copied in long runs."""

    @staticmethod
    def sizes(module: Any) -> tuple[int, int, int]:
        return module.groups, module.weight[0].numel(), module.out_channels // module.groups

    @staticmethod
    def row_shape(module: Any, output_shape: torch.Size) -> torch.Size:
        return output_shape[: -len(module.kernel_size) - 1]

    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        patches = self._padded(module, input).movedim(1, -1).contiguous().unflatten(-1, (module.groups, -1))
        windows = zip(module.kernel_size, module.stride, module.dilation, strict=True)
        for axis, (size, stride, dilation) in enumerate(windows, start=1):
            patches = patches.unfold(axis, (size - 1) * dilation + 1, stride)[..., ::dilation]
        groups, inputs, _ = self.sizes(module)
        offsets = itertools.product(*map(range, module.kernel_size))
        shifted = [patches[(..., *offset)] for offset in offsets]
        rows = shifted[0] if len(shifted) == 1 else torch.cat(shifted, dim=-1)
        return rows.reshape(self.samples, -1, groups, inputs).transpose(1, 2)

    def arrange_gradient(self, gradient: Tensor) -> Tensor:
        return _channel_rows(self._batched(gradient), self.samples, self.module.groups)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return matrices.mT.flatten(1, 2).unflatten(-1, (*self.module.kernel_size, -1)).movedim(-1, 2)

    def per_example(self, role: str, g: Tensor, part: slice = slice(None)) -> Tensor:
        module, shape = self.module, self.calls[0].output_shape
        plain = role == "weight" and len(self.calls) == 1 and len(shape) == 4 and shape[0] == self.samples
        suited = g.is_cpu and not torch.is_grad_enabled() and module.weight.shape[1] >= 8
        if not (plain and suited and isinstance(module, nn.Conv2d)):
            return super().per_example(role, g, part)
        # With each sample as a group of channels, the convolution's own kernel does it, without patches.
        images, g = self._images_side_by_side[:, :, part], g[part]
        gradients = conv2d_weight(
            images.flatten(2)[None].movedim(-1, 1),
            (len(g) * module.out_channels, *module.weight.shape[1:]),
            g.movedim(2, 0).reshape(1, *shape[2:], -1).movedim(-1, 1),
            stride=module.stride,
            dilation=module.dilation,
            groups=len(g) * module.groups,
        )
        return gradients.unflatten(0, (len(g), -1))

    @cached_property
    def _images_side_by_side(self) -> Tensor:
        """(height, width, N, channels)."""
        return self._padded(self.module, widened(self.calls[0].input)).permute(2, 3, 0, 1).contiguous()

    def _padded(self, module: Any, input: Tensor) -> Tensor:
        mode = "constant" if module.padding_mode == "zeros" else module.padding_mode
        return functional.pad(self._batched(input), module._reversed_padding_repeated_twice, mode)

    def _batched(self, tensor: Tensor) -> Tensor:
        return tensor if tensor.ndim == self.module.weight.ndim else tensor.unsqueeze(0)


@rule_for(nn.Embedding)
class Embedding(Layer):
    """A linear layer on one-hot rows, of which `a` holds the indices."""

    @staticmethod
    def row_shape(module: Any, output_shape: torch.Size) -> torch.Size:
        return output_shape[:-1]

    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        return input.reshape(self.samples, 1, -1, 1).long()

    def arrange_gradient(self, gradient: Tensor) -> Tensor:
        return _last_dimension_rows(gradient, self.samples)

    def g(self, gradients: Any) -> Tensor:
        g = super().g(gradients)
        return g if self.module.padding_idx is None else g * (self.a != self.module.padding_idx)

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        return g.new_zeros(len(g), *self.module.weight.shape).scatter_add_(1, a.expand_as(g)[:, 0], g[:, 0])

    def squares(self, role: str, g: Tensor) -> Tensor:
        indices, rows = self._touched_rows(g)
        return g.new_zeros(self.module.weight.shape).index_add_(0, indices, rows.square())

    def trace(self, role: str, g: Tensor) -> Tensor:
        return self._touched_rows(g)[1].square().sum()

    def _touched_rows(self, g: Tensor) -> tuple[Tensor, Tensor]:
        """The rows of each sample's gradient that are not zero, and their indices in the table."""
        size = self.module.num_embeddings
        offsets = size * torch.arange(self.samples, device=g.device)
        pairs, slots = (self.a.flatten(1) + offsets[:, None]).flatten().unique(return_inverse=True)
        return pairs % size, g.new_zeros(len(pairs), g.shape[-1]).index_add_(0, slots, g.flatten(0, 2))


class Normalisation(Layer):
    """A scale and a shift of each feature; `a` is the normalised input."""

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        return (a * g).sum(2).reshape(-1, *self.module.weight.shape)


@rule_for(nn.LayerNorm, nn.RMSNorm)
class FeatureNorm(Normalisation):
    @staticmethod
    def row_shape(module: Any, output_shape: torch.Size) -> torch.Size:
        return output_shape[: -len(module.normalized_shape)]

    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        normalise = functional.rms_norm if isinstance(module, nn.RMSNorm) else functional.layer_norm
        return self.arrange_gradient(normalise(input, module.normalized_shape, eps=module.eps))

    def arrange_gradient(self, gradient: Tensor) -> Tensor:
        return gradient.reshape(self.samples, 1, -1, self.module.weight.numel())


class ChannelNorm(Normalisation):
    @staticmethod
    def row_shape(module: Any, output_shape: torch.Size) -> torch.Size:
        return output_shape[:1]

    def arrange_gradient(self, gradient: Tensor) -> Tensor:
        return _channel_rows(gradient, self.samples, groups=1)


@rule_for(nn.GroupNorm)
class GroupNorm(ChannelNorm):
    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        return self.arrange_gradient(functional.group_norm(input, module.num_groups, eps=module.eps))


@rule_for(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
class BatchNorm(ChannelNorm):
    def arrange_input(self, module: Any, input: Tensor) -> Tensor:
        if module.training or module.running_mean is None:
            return self.arrange_gradient(self.by_own_statistics(module, input))
        mean, variance = module.running_mean.to(input.dtype), module.running_var.to(input.dtype)
        return self.arrange_gradient(functional.batch_norm(input, mean, variance, eps=module.eps))

    def by_own_statistics(self, module: Any, input: Tensor) -> Tensor:
        return functional.batch_norm(input, None, None, training=True, eps=module.eps)


@rule_for(nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d)
class InstanceNorm(BatchNorm):
    def by_own_statistics(self, module: Any, input: Tensor) -> Tensor:
        return functional.instance_norm(input, eps=module.eps)


def _last_dimension_rows(tensor: Tensor, samples: int) -> Tensor:
    return tensor.reshape(samples, 1, -1, tensor.shape[-1])


def _channel_rows(tensor: Tensor, samples: int, groups: int) -> Tensor:
    return tensor.movedim(1, -1).reshape(samples, -1, groups, tensor.shape[1] // groups).transpose(1, 2)
