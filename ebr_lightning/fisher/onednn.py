"""Float32 matrix products on a CPU, written as 1 x 1 convolutions so that oneDNN computes them.

PyTorch gives matrix products to MKL, which leaves AVX-512 unused on AMD processors and takes twice as long.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from ebr_lightning._core.private import reshaped_as_new

ENABLED = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"

# Below this many multiplications, setting oneDNN up costs more than it saves.
_FEWEST_PRODUCTS = 2**21
# PyTorch hands oneDNN only images with more entries than this.
_SMALL_IMAGE = 20480
# A Gram matrix is filled this many columns at a time.
_STRIP = 128
# Dilation does not change a 1 x 1 convolution, but without it PyTorch would turn that into a matrix product.
_DILATION = (2, 2)


def suits(rows: Tensor, columns: int) -> bool:
    """Whether oneDNN is the faster way to multiply `rows` by a matrix of so many columns."""
    eligible = ENABLED and bool(torch.backends.mkldnn.enabled) and rows.is_cpu and rows.dtype == torch.float32
    is_large = rows.numel() > _SMALL_IMAGE and rows.numel() * columns >= _FEWEST_PRODUCTS
    return eligible and is_large and not torch.is_autocast_enabled("cpu")


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """A stand-in for `F.linear`, with the same derivatives of every order."""
    is_dense = input.layout == weight.layout == torch.strided and not input.is_nested
    is_plain = is_dense and type(weight) is nn.Parameter and weight.shape[1:] == input.shape[-1:]
    if not (is_plain and suits(input, len(weight)) and (bias is None or bias.shape == weight.shape[:1])):
        return functional.linear(input, weight, bias)
    image = functional.conv2d(_as_image(input), weight[..., None, None], bias, dilation=_DILATION)
    return reshaped_as_new(image.movedim(1, -1).contiguous(), (*input.shape[:-1], -1))


def product(left: Tensor, right: Tensor) -> Tensor:
    """`left^T right`, for two matrices with the same number of rows."""
    if len(left) > 2 * max(left.shape[1], right.shape[1]):  # Tall matrices are read without a transpose.
        return kernel_gradient(_as_image(right), _as_image(left), (1, 1), (1, 1), _DILATION, 1)[..., 0, 0]
    image = functional.conv_transpose2d(_as_image(left.T), right[..., None, None], dilation=_DILATION)
    return image[0, :, 0].T


def add_gram_(upper: Tensor, rows: Tensor) -> None:
    """Add `rows^T rows` to the upper triangle of one matrix, in strips that skip most of the lower."""
    if len(upper) < 2 * _STRIP:
        upper += product(rows, rows)
        return
    columns = rows.T.contiguous()
    for start in range(0, len(upper), _STRIP):
        stop = start + _STRIP
        image, kernels = _as_image(columns[:stop]), columns[start:stop, :, None, None]
        upper[:stop, start:stop] += functional.conv2d(image, kernels, dilation=_DILATION)[0, :, 0].T


def kernel_gradient(
    images: Tensor, gradient: Tensor, kernel: tuple, stride: tuple, dilation: tuple, groups: int
) -> Tensor:
    """`torch.nn.grad.conv2d_weight` for channels-last images, without its copies of a dummy weight."""
    weight = images.new_empty(gradient.shape[1], *kernel, images.shape[1] // groups).movedim(-1, 1)
    only_the_weight = (False, True, False)
    return torch.ops.aten.convolution_backward(
        gradient, images, weight, None, stride, (0, 0), dilation, False, (0, 0), groups, only_the_weight
    )[1]


def _as_image(rows: Tensor) -> Tensor:
    """A channels-last image that is one pixel high, and has a pixel for each row."""
    return rows.reshape(1, 1, -1, rows.shape[-1]).contiguous().movedim(-1, 1)
