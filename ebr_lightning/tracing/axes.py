"""Which axis of a pre-activation holds the neurons."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd

NORMS = (_NormBase, nn.GroupNorm, nn.LayerNorm, nn.RMSNorm)


def output_axis(source: nn.Module, shape: Sequence[int]) -> int:
    """The neuron axis of a module's own output."""
    last = len(shape) - 1
    if last == 1 or isinstance(source, nn.Linear):
        return last
    if isinstance(source, _ConvNd):
        return max(last - len(source.kernel_size), 0)
    if isinstance(source, _NormBase | nn.GroupNorm):
        return 1
    # Channels-first layer norms and custom convolutions show in their weight's shape.
    weight = source._parameters.get("weight")
    if weight is None or weight.ndim == 0 or shape[1] != weight.shape[0]:
        return last
    is_image = last > 2 and (weight.ndim > 2 or getattr(source, "data_format", "") == "channels_first")
    return 1 if is_image or shape[last] not in weight.shape else last


def derived_axis(z: Tensor, source: nn.Module, output: Tensor, previous: nn.Module) -> int | None:
    """The neuron axis of a `z` that came some way after `source` gave `output`. None if it has no neurons.

    `previous` ran before `source`, which may only have conditioned it, as a time embedding does.
    """
    axis = output_axis(source, output.shape)
    width = output.shape[axis]
    dims = range(1, z.ndim)
    if z.ndim == output.ndim:
        # A transposed view keeps the neurons' stride, which tells them from another axis of the same size.
        if sorted(z.stride()) == sorted(output.stride()):
            kept = [dim for dim in dims if z.stride(dim) == output.stride(axis) and z.shape[dim] > 1]
            if kept and z.shape[kept[0]] in (width, *(width // parts for parts in range(2, 7))):
                return kept[0]
        if z.shape[axis] == width:
            return axis
    elif output.ndim == 2 and isinstance(previous, _ConvNd) and z.ndim == len(previous.kernel_size) + 2:
        return 1

    # Ties go to where such a layer usually has its neurons: last for a Linear on tokens, first for an image.
    pick = -1 if axis == output.ndim - 1 and (output.ndim > 2 or z.ndim == 3) else 0
    same_width = [dim for dim in dims if z.shape[dim] == width]
    if same_width:
        return same_width[pick]
    positions = [size for dim, size in enumerate(output.shape) if dim not in (0, axis)]
    others = [dim for dim in dims if z.shape[dim] not in positions]
    if z.ndim == output.ndim and (axis in others or not others):
        return axis if others or not width % z.shape[axis] else None  # a part of the neurons, or more of them
    if len(dims) - len(others) > len(positions) or z.shape[0] == width != output.shape[0]:
        return None  # positions against positions, as in attention scores
    return others[pick] if others else None
