"""The rules for convolutions. `layer.py` explains the shapes."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.grad import conv2d_weight

from ebr_lightning.fisher.elementwise import by_channel
from ebr_lightning.fisher.layer import Call, Use, rule_for, widened
from ebr_lightning.fisher.linear import Affine


class Window(NamedTuple):
    """How a convolution slides. `padding` holds the zeros before and after each axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    groups: int

    @classmethod
    def of(cls, weight: Tensor, stride: Any, padding: Any, dilation: Any, groups: int) -> "Window":
        kernel = tuple(weight.shape[2:])

        def each_axis(value: Any) -> tuple[int, ...]:
            values = tuple(value) if isinstance(value, tuple | list) else (value,)
            return values * (len(kernel) // len(values))

        spans = [(size - 1) * step for size, step in zip(kernel, each_axis(dilation), strict=True)]
        if padding != "same":
            spans = [2 * side for side in each_axis(0 if padding == "valid" else padding)]
        sides = tuple((span // 2, span - span // 2) for span in spans)
        return cls(kernel, each_axis(stride), each_axis(dilation), sides, groups)

    def padded(self, images: Tensor) -> Tensor:
        """(R, *size, channels)."""
        sides = [side for pair in reversed(self.padding) for side in pair]
        return functional.pad(self._channels_last(images), [0, 0, *sides])

    def pixels(self, images: Tensor) -> Tensor:
        """(R, G, P, channels a group)."""
        return self._channels_last(images).flatten(1, -2).unflatten(-1, (self.groups, -1)).transpose(1, 2)

    def patches(self, images: Tensor, counts: tuple[int, ...]) -> Tensor:
        """The first `counts` windows along each axis, as (R, G, P, kernel x channels a group)."""
        windows = self.padded(images).contiguous().unflatten(-1, (self.groups, -1))
        for axis, (size, stride, step) in enumerate(
            zip(self.kernel, self.stride, self.dilation, strict=True)
        ):
            windows = windows.unfold(axis + 1, (size - 1) * step + 1, stride)[..., ::step]
            windows = windows.narrow(axis + 1, 0, counts[axis])
        # With the channels last, patches are copied in long runs.
        shifted = [windows[(..., *offset)] for offset in itertools.product(*map(range, self.kernel))]
        return (shifted[0] if len(shifted) == 1 else torch.cat(shifted, -1)).flatten(1, -3).transpose(1, 2)

    def as_kernels(self, matrices: Tensor) -> Tensor:
        """(n, G, channels, patch) in the layout of a weight."""
        return matrices.flatten(1, 2).unflatten(-1, (*self.kernel, -1)).movedim(-1, 2)

    def _channels_last(self, images: Tensor) -> Tensor:
        return (images if images.ndim == len(self.kernel) + 2 else images[None]).movedim(1, -1)


class Convolution(Affine):
    module_names = ("Conv1d", "Conv2d", "Conv3d")

    def input_rows(self, call: Call) -> Tensor:
        window = call.use.settings
        return window.patches(widened(call.use.input), call.shape[-len(window.kernel) :])

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        return call.use.settings.pixels(gradient)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return self.calls[0].use.settings.as_kernels(matrices.mT)

    def per_example(self, role: str, g: Tensor, part: slice = slice(None)) -> Tensor:
        call, shape = self.calls[0], self.weights[role].shape
        is_plain = len(self.calls) == 1 and len(shape) == 4 and call.rows == self.samples
        is_suited = is_plain and g.is_cpu and not torch.is_grad_enabled() and shape[1] >= 8
        if not is_suited or isinstance(call.layout, Tensor):
            return super().per_example(role, g, part)
        # With each sample as a group of channels, the convolution's own kernel does it, without patches.
        images, g, window = self._images_side_by_side[:, :, part], g[part], call.use.settings
        gradients = conv2d_weight(
            images.flatten(2)[None].movedim(-1, 1),
            (len(g) * shape[0], *shape[1:]),
            g.movedim(2, 0).reshape(1, *call.shape[-2:], -1).movedim(-1, 1),
            stride=window.stride,
            dilation=window.dilation,
            groups=len(g) * window.groups,
        )
        return gradients.unflatten(0, (len(g), -1))

    @cached_property
    def _images_side_by_side(self) -> Tensor:
        """(height, width, N, channels)."""
        use = self.calls[0].use
        return use.settings.padded(widened(use.input)).movedim(0, 2).contiguous()


class TransposedConvolution(Affine):
    """Each input pixel is spread over a patch of the output, so it is the gradient that is cut in patches."""

    module_names = ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")

    def input_rows(self, call: Call) -> Tensor:
        return call.use.settings.pixels(widened(call.use.input))

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        window = call.use.settings
        return window.patches(gradient, call.use.input.shape[-len(window.kernel) :])

    def as_weight(self, matrices: Tensor) -> Tensor:
        return self.calls[0].use.settings.as_kernels(matrices)


@rule_for(torch.conv1d, torch.conv2d, torch.conv3d)
def _convolution(
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> list[Use]:
    window = Window.of(weight, stride, padding, dilation, groups)
    return [Use(Convolution, input, weight, bias, weight.ndim - 1, window)]


@rule_for(torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d)
def _transposed_convolution(
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> list[Use]:
    window = Window.of(weight, stride, padding, dilation, groups)
    # Patches overlap, so the bias is no column of the same matrix.
    shift = by_channel(None, None, bias, weight.ndim - 1)
    return [Use(TransposedConvolution, input, weight, None, weight.ndim - 1, window), shift]
