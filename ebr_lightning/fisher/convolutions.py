"""The rules for convolutions. `layer.py` explains the shapes."""

import itertools
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ebr_lightning.fisher.elementwise import by_channel
from ebr_lightning.fisher.layer import Call, Use, rule_for, widened
from ebr_lightning.fisher.linear import Affine
from ebr_lightning.fisher.matrices import product
from ebr_lightning.fisher.onednn import kernel_gradient

# The shortcuts below read a pixel's channels as one run of memory, which pays only with at least this many.
_FEW_CHANNELS = 8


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
        """The images with their padding, as (R, *size, channels)."""
        sides = [side for pair in reversed(self.padding) for side in pair]
        return functional.pad(self._channels_last(images), [0, 0, *sides])

    def pixels(self, images: Tensor) -> Tensor:
        """The images as (R, G, P, channels in a group)."""
        return self._channels_last(images).flatten(1, -2).unflatten(-1, (self.groups, -1)).transpose(1, 2)

    def patches(self, padded: Tensor, counts: tuple[int, ...]) -> Tensor:
        """The first `counts` windows along each axis, as (R, G, P, kernel size x channels in a group)."""
        windows, axes = padded.contiguous().unflatten(-1, (self.groups, -1)), len(self.kernel)
        for axis, (size, stride, step) in enumerate(
            zip(self.kernel, self.stride, self.dilation, strict=True)
        ):
            windows = windows.unfold(axis + 1, (size - 1) * step + 1, stride)[..., ::step]
            windows = windows.narrow(axis + 1, 0, counts[axis])
        if windows.shape[axes + 2] >= _FEW_CHANNELS:
            rows = windows.movedim(axes + 2, -1).flatten(axes + 2)  # Copied in runs along the channels.
        else:
            rows = torch.cat([windows[(..., *at)] for at in itertools.product(*map(range, self.kernel))], -1)
        return rows.flatten(1, -3).transpose(1, 2)

    def as_kernels(self, matrices: Tensor) -> Tensor:
        """Rearranges (n, G, channels, patch) as (n, *weight.shape)."""
        return matrices.flatten(1, 2).unflatten(-1, (*self.kernel, -1)).movedim(-1, 2)

    def _channels_last(self, images: Tensor) -> Tensor:
        return (images if images.ndim == len(self.kernel) + 2 else images[None]).movedim(1, -1)


class Convolution(Affine):
    """A linear layer on the patches of its input."""

    module_names = ("Conv1d", "Conv2d", "Conv3d")

    def input_rows(self, call: Call) -> Tensor:
        window = call.use.settings
        return window.patches(window.padded(widened(call.use.input)), call.shape[-len(window.kernel) :])

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        return call.use.settings.pixels(gradient)

    def as_weight(self, matrices: Tensor) -> Tensor:
        return self.calls[0].use.settings.as_kernels(matrices)

    def weight_gradients(self, a: Tensor, g: Tensor) -> Tensor:
        return self.as_weight((a.mT @ g).mT)  # Several times quicker than `g^T a` for a small patch.

    def input_moments(self) -> tuple[Tensor, Tensor, int] | None:
        """K-FAC's sums of `a a^T` and of `a`, and their count, computed without cutting whole patches.

        A patch is a stack of bands, each one pixel high, so `a a^T` has a block for each pair of bands. Pairs
        with the same gap between them sum the same products, apart from a few lines at the top and bottom of
        the image, so that common middle is computed once. Returns None where this would not be faster.
        """
        call, window = self.calls[0], self.calls[0].use.settings
        (height, *others), size = call.shape[-len(window.kernel) :], window.kernel[0]
        is_plain = len(self.calls) == window.groups == window.stride[0] == window.dilation[0] == 1
        if not (is_plain and others and 1 < size < height and call.use.weight.shape[1] >= _FEW_CHANNELS):
            return None
        lines = window.padded(widened(call.use.input)).transpose(0, 1)
        bands = window._replace(kernel=(1, *window.kernel[1:])).patches(lines, (call.rows, *others))[:, 0]

        def products(start: int, stop: int, gap: int) -> Tensor:
            """The sum over lines `start` to `stop` of each band times the one `gap` lines below it."""
            return product(*(bands[start + shift : stop + shift].flatten(0, 1)[None] for shift in (0, gap)))

        blocks = {}
        for gap in range(size):
            last = size - 1 - gap
            middle = products(last, height, gap)
            for top in range(last + 1):
                block = middle + products(top, last, gap) + products(height, height + top, gap)
                blocks[top + gap, top], blocks[top, top + gap] = block.mT, block
        gram = torch.cat([torch.cat([blocks[i, j] for j in range(size)], 2) for i in range(size)], 1)
        return gram, bands.sum(1).unfold(0, height, 1).sum(-1).reshape(1, -1), height * bands.shape[1]

    def per_example(self, role: str, g: Tensor, part: slice = slice(None)) -> Tensor:
        call, shape = self.calls[0], self.weights[role].shape
        is_plain = len(self.calls) == 1 and len(shape) == 4 and call.rows == self.samples
        is_suited = is_plain and g.is_cpu and not torch.is_grad_enabled() and shape[1] >= _FEW_CHANNELS
        if not is_suited or isinstance(call.layout, Tensor):
            return super().per_example(role, g, part)
        # Treating each sample as a group of channels makes the weight gradient of one grouped convolution
        # hold every sample's gradient. That needs no patches.
        images, g, window = self._images_side_by_side[:, :, part], g[part], call.use.settings
        gradients = kernel_gradient(
            images.flatten(2)[None].movedim(-1, 1),
            g.movedim(2, 0).reshape(1, *call.shape[-2:], -1).movedim(-1, 1),
            window.kernel,
            window.stride,
            window.dilation,
            groups=len(g) * window.groups,
        )
        return gradients.unflatten(0, (len(g), -1))

    @cached_property
    def _images_side_by_side(self) -> Tensor:
        """The padded inputs, as (height, width, N, channels)."""
        use = self.calls[0].use
        return use.settings.padded(widened(use.input)).movedim(0, 2).contiguous()


class TransposedConvolution(Affine):
    """Each input pixel is spread over a patch of the output, so it is the gradient that is cut in patches."""

    module_names = ("ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d")

    def input_rows(self, call: Call) -> Tensor:
        return call.use.settings.pixels(widened(call.use.input))

    def gradient_rows(self, call: Call, gradient: Tensor) -> Tensor:
        window = call.use.settings
        return window.patches(window.padded(gradient), call.use.input.shape[-len(window.kernel) :])

    def as_weight(self, matrices: Tensor) -> Tensor:
        return self.calls[0].use.settings.as_kernels(matrices.mT)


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
    # The patches overlap, so the bias cannot be a column of the weight's matrix, and is a layer of its own.
    shift = by_channel(None, None, bias, weight.ndim - 1)
    return [Use(TransposedConvolution, input, weight, None, weight.ndim - 1, window), shift]
