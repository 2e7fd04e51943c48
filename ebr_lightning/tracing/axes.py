"""Which axis of a pre-activation holds the neurons."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def neuron_axis(z: Tensor, source: nn.Module, output: Tensor | None) -> int:
    """Follows the neurons from the `output` of `source` to `z`. It is None if `z` is inside `source`."""
    if z.ndim <= 2:
        return z.ndim - 1
    if output is None or output is z or output.ndim < 2 or output.is_nested:
        return _output_axis(source, z.shape)
    shape, strides = output.shape, output.stride()
    axis = _output_axis(source, shape)
    same_rank = z.ndim == len(shape)
    if same_rank and z.shape == shape and z.stride() == strides:
        return axis
    # A transposed view keeps the neurons' stride, which tells them from another axis of the same size.
    same_size = [dim for dim in range(1, z.ndim) if z.shape[dim] == shape[axis]]
    if same_rank and sorted(z.stride()) == sorted(strides):
        same_size = [dim for dim in same_size if z.stride(dim) == strides[axis]] or same_size
    if same_rank and (axis in same_size or not same_size):
        return axis  # perhaps a chunk or a concatenation of the neurons
    usual = 1 if z.ndim > 3 else 2
    return usual if usual in same_size or not same_size else same_size[0]


def _output_axis(source: nn.Module, shape: Sequence[int]) -> int:
    last = len(shape) - 1
    if isinstance(source, _ConvNd):
        return max(last - len(source.kernel_size), 0)
    if isinstance(source, _NormBase | nn.GroupNorm):
        return 1
    if isinstance(source, nn.Linear):
        return last
    # Channels-first layer norms and custom convolutions show in their weight's shape.
    weight = source._parameters.get("weight")
    if weight is None or weight.ndim == 0 or shape[1] != weight.shape[0]:
        return last
    is_image = len(shape) > 3 and (weight.ndim > 2 or getattr(source, "data_format", "") == "channels_first")
    return 1 if is_image or shape[last] not in weight.shape else last
